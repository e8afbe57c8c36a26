"""`leadout render`. Its files go through the code that Ray itself reads them with."""

import json
import os
import subprocess

import kubernetes_validate
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from ray._raylet import node_labels_match_selector
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema
from typer.testing import CliRunner

from leadout.cli import app
from leadout.cluster.kuberay import KubeRayOptions, PodSize, ray_service
from leadout.cluster.node_pools import ClusterPlan
from leadout.cluster.placement import place
from leadout.cluster.ray_up import LauncherOptions, ray_up_file
from leadout.cluster.resources import replica_resources
from leadout.config import Config, SystemConfig
from leadout.errors import StartupError
from tests.configs import EXAMPLES, actor_options, make_config

FILES = [*sorted(EXAMPLES.glob("*.yaml")), EXAMPLES.parent / "ray_config.yaml"]
POOL = EXAMPLES / "autoscaled_pool.yaml"
ONE_GPU = EXAMPLES / "one_gpu.yaml"
TWO_GPUS = EXAMPLES / "70b_on_two_gpus.yaml"
OWN_HOSTS = ["--provider", "local", "--host", "head.example", "--host", "worker.example"]


def run_render(*arguments):
    words = [str(argument) for argument in arguments]
    return CliRunner().invoke(app, ["render", *words], catch_exceptions=False)


def render(*arguments):
    """Return the first document that `leadout render` prints."""
    return next(yaml.safe_load_all(run_render(*arguments).stdout))


def plan_of(config, grace_period_s=None):
    return ClusterPlan(SystemConfig([config]), grace_period_s)


def aws_file(config, secret=None):
    return ray_up_file(plan_of(config), LauncherOptions("aws", "image", "ami-1", secret=secret))


def kuberay_service(config, grace_period_s=None):
    options = KubeRayOptions("image", head_size=PodSize(4, 24), worker_size=PodSize(4, 24))
    return ray_service(plan_of(config, grace_period_s), options)


def autoscaler_config(service):
    """Return the node types that Ray's autoscaler derives from a RayService."""
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": service["spec"]["rayClusterConfig"]}
    return _derive_autoscaling_config_from_ray_cr(cluster)


def gpu_node_types(cluster):
    """Return the GPUs of each node type that has any, with the least and the most nodes of that type."""
    return [
        (node_type["resources"]["GPU"], node_type["min_workers"], node_type["max_workers"])
        for node_type in cluster["available_node_types"].values()
        if node_type["resources"].get("GPU")
    ]


def worker_groups(service):
    return service["spec"]["rayClusterConfig"]["workerGroupSpecs"]


def pod_specs(service):
    """Return the pod spec of the head, and then that of each worker group."""
    groups = [service["spec"]["rayClusterConfig"]["headGroupSpec"], *worker_groups(service)]
    return [group["template"]["spec"] for group in groups]


def container_limits(service):
    return [pod["containers"][0]["resources"]["limits"] for pod in pod_specs(service)]


def validate_pod(spec):
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": spec}
    kubernetes_validate.validate(manifest, "1.33", strict=True)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
@pytest.mark.parametrize("provider", [[], ["--provider", "gcp"], OWN_HOSTS], ids=["aws", "gcp", "local"])
def test_ray_up_accepts_the_file_and_installs_nothing(file, provider, tmp_path):
    if "gcp" in provider:  # which has no L40S
        (tmp_path / "config.yaml").write_text(file.read_text().replace("L40S", "L4"))
        file = tmp_path / "config.yaml"
    prepared = prepare_config(render("cluster", file, *provider))
    validate_config(prepared)
    assert "install" not in json.dumps(prepared)
    assert {"--shm-size=8g", "--stop-timeout=95"} <= set(prepared["docker"]["run_options"])
    assert "--autoscaling-config" in prepared["head_start_ray_commands"][1]


def test_on_gcp_every_disk_type_is_a_url_in_the_chosen_zone():
    cluster = render("cluster", ONE_GPU, "--provider", "gcp", "--region", "europe-west4-b")
    assert cluster["provider"]["region"] == "europe-west4"
    node_configs = [node_type["node_config"] for node_type in cluster["available_node_types"].values()]
    disk_types = [node["disks"][0]["initializeParams"]["diskType"] for node in node_configs]
    assert disk_types == ["zones/europe-west4-b/diskTypes/pd-balanced"] * 2


def test_on_aws_an_idle_node_is_terminated_with_its_disk():
    assert prepare_config(render("cluster", ONE_GPU))["provider"]["cache_stopped_nodes"] is False


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_serve_the_autoscaler_and_kubernetes_accept_the_ray_service(file):
    service = render("kuberay", file, "--image", "ours:1", "--secret", "keys", "--model-volume", "weights")
    serve = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"]))
    (application,) = serve.applications
    assert serve.http_options.host == "0.0.0.0"
    assert application.args["device"] == "gpu"
    assert service["spec"]["rayClusterConfig"]["enableInTreeAutoscaling"]
    assert gpu_node_types(autoscaler_config(service))
    for pod in pod_specs(service):
        validate_pod(pod)
        (container,) = pod["containers"]
        assert pod["terminationGracePeriodSeconds"] > application.deployments[0].graceful_shutdown_timeout_s
        assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
        assert [mount["mountPath"] for mount in container["volumeMounts"]] == ["/dev/shm", "/models"]


def test_cloud_nodes_are_sized_from_the_config():
    assert gpu_node_types(render("cluster", POOL)) == [(1, 2, 8), (1, 0, 2)]
    assert gpu_node_types(render("cluster", TWO_GPUS)) == [(8, 1, 1)]

    target = {"autoscaling_config": {"min_replicas": 3, "max_replicas": 9}, "max_surge_percent": 10}
    assert gpu_node_types(aws_file(make_config(ranks=2, Target=target))) == [(4, 2, 5)]

    target = actor_options(num_cpus=12) | {"num_replicas": 2}
    cluster = aws_file(make_config(device="cpu", placement="inline", Target=target))
    workers = cluster["available_node_types"]["target"]
    assert workers["node_config"]["InstanceType"] == "m7i.4xlarge"
    assert workers["min_workers"] == 2


@pytest.mark.parametrize(("file", "gpus_and_pods"), [(POOL, [(1, 2), (1, 0)]), (TWO_GPUS, [(2, 1)])])
def test_a_pod_holds_one_replica_and_the_first_replicas_have_theirs_from_the_start(file, gpus_and_pods):
    service = render("kuberay", file)
    gpus = [node_type[0] for node_type in gpu_node_types(autoscaler_config(service))]
    pods = [group["replicas"] for group in worker_groups(service) if group["groupName"] != "router"]
    assert list(zip(gpus, pods, strict=True)) == gpus_and_pods


def test_a_running_kuberay_cluster_already_has_room_for_any_later_replica_bounds():
    """KubeRay keeps the bounds of the first RayService, and builds a new cluster if anything else differs."""

    def cluster_for(min_replicas, max_replicas):
        target = {"autoscaling_config": {"min_replicas": min_replicas, "max_replicas": max_replicas}}
        service = kuberay_service(make_config(Target=target))
        (group,) = worker_groups(service)
        del group["replicas"]
        assert group["minReplicas"] <= min_replicas <= max_replicas <= group["maxReplicas"]
        return service["spec"]["rayClusterConfig"]

    assert cluster_for(2, 2) == cluster_for(0, 1) == cluster_for(8, 200)


def test_with_a_fixed_grace_period_a_new_drain_limit_leaves_the_kuberay_cluster_alone():
    def cluster_for(drain_limit_s, grace_period_s):
        config = make_config(Target={"graceful_shutdown_timeout_s": drain_limit_s})
        return kuberay_service(config, grace_period_s)["spec"]["rayClusterConfig"]

    assert cluster_for(60, None) != cluster_for(300, None)
    assert cluster_for(60, 400) == cluster_for(300, 400)
    with pytest.raises(StartupError, match="--grace-period is 100, but a drain limit of 305 s needs 335"):
        cluster_for(300, 100)


def test_a_one_gpu_worker_fits_a_machine_with_32_gib_and_sizes_are_options():
    _, worker = container_limits(render("kuberay", ONE_GPU))
    assert worker == {"cpu": "4", "memory": "24Gi", "nvidia.com/gpu": "1"}

    flags = ["--head-cpus", 2, "--head-memory", 8, "--worker-cpus", 6, "--worker-memory", 50]
    assert container_limits(render("kuberay", TWO_GPUS, *flags)) == [
        {"cpu": "2", "memory": "8Gi"},
        {"cpu": "12", "memory": "100Gi", "nvidia.com/gpu": "2"},
    ]

    _, worker = container_limits(kuberay_service(make_config(Target=actor_options(memory=40 * 2**30))))
    assert worker["memory"] == "48Gi"


def test_the_namespace_pull_secrets_and_service_account_reach_every_pod():
    flags = ["--namespace", "llm", "--service-account", "reader"]
    flags += ["--image-pull-secret", "first", "--image-pull-secret", "second"]
    service = render("kuberay", POOL, *flags)
    assert service["metadata"] == {"name": "leadout", "namespace": "llm"}
    for pod in pod_specs(service):
        validate_pod(pod)
        assert pod["serviceAccountName"] == "reader"
        assert pod["imagePullSecrets"] == [{"name": "first"}, {"name": "second"}]


def test_the_pod_monitor_scrapes_the_http_port_of_the_head_alone():
    output = run_render("kuberay", POOL, "--pod-monitor", "--namespace", "llm").stdout
    service, *_, monitor = yaml.safe_load_all(output)
    head = service["spec"]["rayClusterConfig"]["headGroupSpec"]["template"]
    ports = {port["name"]: port["containerPort"] for port in head["spec"]["containers"][0]["ports"]}
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert monitor["metadata"]["namespace"] == "llm"
    assert monitor["spec"]["selector"]["matchLabels"] == head["metadata"]["labels"]
    for group in worker_groups(service):
        assert group["template"].get("metadata", {}).get("labels") != head["metadata"]["labels"]
    assert ports[endpoint["port"]] == 8000
    assert endpoint["path"] == "/metrics"


def test_a_model_and_flags_can_be_rendered_without_a_file():
    service = render("kuberay", "Qwen/Qwen3-32B", "--tensor-parallel-size", 2)
    assert container_limits(service)[1]["nvidia.com/gpu"] == "2"


NODE_CHOICES = st.sampled_from(
    [
        {},
        actor_options(accelerator_type="H100"),
        actor_options(accelerator_type="L4", num_cpus=2, memory=3e9),
        actor_options(label_selector={"rack": "in(a, b)", "tier": "!spot"}, resources={"licence": 1}),
    ]
)


def holds_replica(node_type, replica):
    if not node_labels_match_selector(node_type["labels"], replica.label_selector):
        return False
    return all(
        node_type["resources"].get(resource, 0) >= amount * replica.num_ranks
        for resource, amount in replica.rank_bundle.items()
    )


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 2), NODE_CHOICES, NODE_CHOICES)
def test_every_deployment_has_a_node_type_that_holds_a_whole_replica(ranks, draft_ranks, target, drafter):
    config = make_config(ranks, draft_ranks, Target=target, Drafter=drafter)
    resources = replica_resources(plan_of(config).system.models[0])
    for cluster in aws_file(config), autoscaler_config(kuberay_service(config)):
        node_types = cluster["available_node_types"].values()
        for name in resources.keys() - {"Router"}:
            assert any(holds_replica(node_type, resources[name]) for node_type in node_types)


def test_the_head_passes_the_config_and_the_secret_on_unharmed(tmp_path):
    """The start command runs in a real shell, with `cat` standing in for leadout."""
    config = make_config(args={"served_model_name": 'it\'s $(true) `a` "b" !! ~/c \\n %s é'})
    rendered = aws_file(config, secret="keys.env")
    ((mounted_path, local_name),) = rendered["file_mounts"].items()
    (tmp_path / local_name).write_text("LEADOUT_API_KEY=hush\n")
    command = rendered["head_start_ray_commands"][-1].replace(mounted_path, str(tmp_path / local_name))
    assert "~/" not in command  # which the launcher would expand

    script = f"leadout() {{ printenv LEADOUT_API_KEY; cat; }}; {command}"
    key, text = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    assert key == "hush"
    assert Config.parse(yaml.safe_load(text)).application == place(config, 1).application


@pytest.mark.parametrize("form", ["cluster", "kuberay"])
def test_no_secret_is_printed_and_an_open_server_is_warned_of(form, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"LEADOUT_API_KEY": "hush", "HF_TOKEN": "hush"})
    result = run_render(form, POOL)
    assert "hush" not in result.stdout + result.stderr
    assert "no API key" in result.stderr
    assert "CHANGE-ME" in result.stderr
    assert "no API key" not in run_render(form, POOL, "--secret", "keys").stderr
    with pytest.raises(StartupError, match="sets HF_TOKEN, which would be printed"):
        plan_of(make_config(Target=actor_options(runtime_env={"env_vars": {"HF_TOKEN": "hush"}})))


@pytest.mark.parametrize(
    ("form", "flags", "message"),
    [
        ("cluster", ["--provider", "gcp"], "no gcp machine with 1 x L40S"),
        ("cluster", ["--provider", "gcp", "--region", "us-central1"], "takes a zone"),
        ("cluster", ["--provider", "local"], "needs a --host"),
        ("cluster", ["--image", "two words"], "is not the name of an image"),
        ("kuberay", ["--namespace", "My_Team"], "is not a Kubernetes name"),
    ],
)
def test_what_cannot_be_launched_is_refused(form, flags, message):
    with pytest.raises(StartupError, match=message):
        run_render(form, POOL, *flags)
