"""Several models and other applications in one config, and several Routers, as far as no Ray is needed."""

import kubernetes_validate
import pytest
import torch
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from leadout.cli import app
from leadout.cluster import preflight
from leadout.cluster.capacity import Cluster
from leadout.cluster.resources import HEAD_RESOURCE, replica_resources
from leadout.cluster.rollout import RunningApplication
from leadout.config import Config, SystemConfig
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import StartupError
from tests.configs import make_config, make_node

WEB = {"name": "web", "route_prefix": "/web", "import_path": "web:app"}
TWO_ROUTERS = [{"name": "Router", "num_replicas": 2}]


def model(name, /, **keys):
    args = {"model": f"org/{name}", "speculative_config": {"method": "draft_model", "model": "org/small"}}
    return {"name": name, "route_prefix": f"/{name}", "import_path": "leadout:build_app", "args": args} | keys


def system_of(*applications):
    return SystemConfig.parse({"applications": list(applications)})


@pytest.fixture
def run(tmp_path):
    """Return a function that runs a command on a file with these applications."""

    def invoke(command, applications, flags=""):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"applications": applications}))
        words = [*command.split(), str(tmp_path / "config.yaml"), *flags.split()]
        return CliRunner().invoke(app, words, catch_exceptions=False)

    return invoke


@pytest.mark.parametrize(
    ("applications", "message"),
    [
        ([model("a"), model("a", route_prefix="/b")], "Two applications are named a"),
        ([model("a", name=None), model("b", name=None)], "Two applications are named leadout"),
        ([model("a"), WEB | {"name": "a"}], "Two applications are named a"),
        ([model("a"), model("b", route_prefix="/a")], "a and b both have the route prefix /a"),
        (
            [model("a", route_prefix="/"), {"import_path": "web:app"}],
            "a and default both have the route prefix /",
        ),
        ([model("a", route_prefix="/"), model("v1")], "/v1 of v1 would take requests that are for a"),
        ([model("a"), model("b", args={"modle": "x"})], "In the application b: args: modle is not known"),
        ([model("a"), WEB | {"route_prefx": "/"}], "In the application web: .*Did you mean route_prefix"),
        ([model("a"), "web:app"], "In the application 2: It must hold keys and values"),
        ([WEB, WEB], "at least one with `import_path: leadout:build_app`"),
    ],
)
def test_a_mistake_among_several_applications_is_named(applications, message):
    with pytest.raises(StartupError, match=message):
        system_of(*applications)


def test_a_flag_reaches_a_lone_model_and_is_refused_for_several():
    system = SystemConfig.parse({"applications": [WEB, model("a")]}, {"max_num_seqs": 3}, {"port": 9})
    assert (system.models[0].settings.max_num_seqs, system.tree["http_options"]["port"]) == (3, 9)
    assert system.other_applications == [WEB]
    with pytest.raises(StartupError, match="2 models, so --max-num-seqs is ambiguous"):
        SystemConfig.parse({"applications": [model("a"), model("b")]}, {"max_num_seqs": 3})


@pytest.mark.parametrize(
    ("gpus", "placements"), [(2, ["inline", "inline"]), (3, ["dedicated", "inline"]), (4, ["dedicated"] * 2)]
)
def test_a_drafter_gets_only_a_gpu_that_no_other_model_needs(gpus, placements):
    placed = Cluster([make_node(gpus)]).place_system(system_of(model("a"), model("b")))
    assert [config.settings.speculative_config.placement for config in placed.models] == placements


def test_models_that_fit_only_one_at_a_time_are_refused(run):
    with pytest.raises(StartupError, match="need 1 GPUs, and there are 0 left for a beside the other models"):
        Cluster([make_node(1)]).place_system(system_of(model("a"), model("b")))
    with pytest.raises(StartupError, match="beside the other models"):
        run("check", [model("a"), model("b")], "--no-models --num-gpus 1")


def test_models_on_a_cpu_share_out_the_memory(target, monkeypatch):
    reserved = []
    config = Config.parse({"model": target})
    resolved = ResolvedConfig.resolve(config.settings)
    weight_bytes = resolved.target.rank_cache_spec.weight_bytes
    monkeypatch.setattr(preflight, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(preflight, "available_memory", lambda: 3 * weight_bytes + 900)
    monkeypatch.setattr(
        preflight, "cache_size_on_one_machine", lambda *_, **keys: reserved.extend(keys.values())
    )
    preflight.fit_models_to_machine([(resolved, config)] * 3)
    preflight.fit_models_to_machine([(resolved, config)])
    assert reserved == [2 * weight_bytes + 600] * 3 + [0]


def test_check_describes_every_application(run):
    lines = run("check", [model("a"), WEB, model("b")], "--no-models --num-gpus 3").stdout.splitlines()
    assert [line for line in lines if line.startswith(("[", "GPUs"))] == [
        "[a] org/a, at /a",
        "GPUs: 2 at first, 2 at most",
        "[b] org/b, at /b",
        "GPUs: 1 at first, 1 at most",
        "[web] web:app, at /web. It was not imported.",
        "GPUs of all the models: 3 at first",
    ]


def test_both_cluster_files_have_nodes_for_every_application(run):
    applications = [model("a"), model("b"), WEB]
    launcher = prepare_config(yaml.safe_load(run("render cluster", applications).stdout))
    validate_config(launcher)
    assert list(launcher["available_node_types"]) == ["head", "a-target", "b-target", "other"]

    service, monitor = yaml.safe_load_all(run("render kuberay", applications, "--pod-monitor").stdout)
    serve = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"]))
    assert [application.route_prefix for application in serve.applications] == ["/a", "/b", "/web"]
    groups = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    pods = {group["groupName"]: group["replicas"] for group in groups}
    assert pods == {"a-target": 1, "b-target": 1, "other": 0}
    assert [endpoint["path"] for endpoint in monitor["spec"]["podMetricsEndpoints"]] == [
        "/a/metrics",
        "/b/metrics",
    ]


def test_with_two_routers_and_redis_no_pod_is_the_only_way_in(run):
    flags = "--redis-address redis:6379 --redis-secret redis --api-key-secret keys --image ours:1"
    result = run("render kuberay", [model("a", deployments=TWO_ROUTERS)], flags)
    assert result.stderr == ""
    service, budget = yaml.safe_load_all(result.stdout)
    cluster = service["spec"]["rayClusterConfig"]
    assert service["spec"]["excludeHeadPodFromServeSvc"]
    assert cluster["gcsFaultToleranceOptions"] == {
        "redisAddress": "redis:6379",
        "redisPassword": {"valueFrom": {"secretKeyRef": {"name": "redis", "key": "password"}}},
    }

    tree = yaml.safe_load(service["spec"]["serveConfigV2"])
    assert tree["proxy_location"] == "EveryNode"
    router = replica_resources(Config.parse(tree))["Router"].rank_bundle
    autoscaler = _derive_autoscaling_config_from_ray_cr(
        {"metadata": {"name": "a", "namespace": "b"}, "spec": cluster}
    )
    routers_per_pod = {
        name: min(node_type["resources"].get(resource, 0) // amount for resource, amount in router.items())
        for name, node_type in autoscaler["available_node_types"].items()
    }
    assert routers_per_pod == {"headgroup": 0, "target": 0, "router": 1}

    router_group = cluster["workerGroupSpecs"][-1]
    kubernetes_validate.validate(budget, "1.33", strict=True)
    assert (router_group["replicas"], budget["spec"]["minAvailable"]) == (2, 1)
    assert budget["spec"]["selector"]["matchLabels"] == router_group["template"]["metadata"]["labels"]
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        pod = group["template"] | {"apiVersion": "v1", "kind": "Pod"}
        kubernetes_validate.validate(
            pod | {"metadata": pod.get("metadata", {}) | {"name": "a"}}, "1.33", strict=True
        )
        (container,) = pod["spec"]["containers"]
        assert {"name": "LEADOUT_API_KEY_FILE", "value": "/etc/leadout-keys/keys.yaml"} in container["env"]
        assert {"name": "api-keys", "mountPath": "/etc/leadout-keys"} in container["volumeMounts"]
        assert {"name": "serve", "containerPort": 8000} in container["ports"]


def test_a_head_that_cannot_be_lost_is_warned_of_and_a_password_is_never_printed(run):
    assert (
        "give the Router 2 replicas or more and pass --redis-address"
        in run("render kuberay", [model("a")]).stderr
    )
    with pytest.raises(StartupError, match="takes HOST:PORT") as refusal:
        run("render kuberay", [model("a")], "--redis-address redis://:hush@redis:6379")
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize(("routers", "nodes", "per_node"), [(1, 3, None), (2, 1, None), (2, 3, 1), (5, 2, 3)])
def test_several_routers_spread_over_several_nodes(routers, nodes, per_node):
    placed = Cluster([make_node(0)] * nodes).place(make_config(Router={"num_replicas": routers}))
    assert placed.deployments["Router"].get("max_replicas_per_node") == per_node
    assert placed.tree["proxy_location"] == ("EveryNode" if per_node else "HeadOnly")
    assert (HEAD_RESOURCE in replica_resources(placed)["Router"].rank_bundle) == (per_node is None)


def test_spread_routers_restart_only_when_more_of_them_would_not_fit():
    def restarts(routers, nodes):
        old = Cluster([make_node(0)] * 3).place(make_config(Router={"num_replicas": 2}))
        counts = {name: old.initial_replicas(name) for name in old.deployments}
        running = RunningApplication(old.application, counts, Cluster([make_node(0)] * nodes))
        return running.restarts(running.place(make_config(Router={"num_replicas": routers})))

    assert restarts(2, nodes=1) == restarts(3, nodes=3) == []
    assert restarts(4, nodes=3) == ["Router"]
