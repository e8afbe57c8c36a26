"""Rendered files go through the code that Ray itself reads them with."""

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
from leadout.cluster.kuberay import ray_service
from leadout.cluster.launcher import Site, launcher_file
from leadout.cluster.placement import claims, place
from leadout.cluster.pools import Fleet
from leadout.config import Config
from leadout.errors import StartupError
from tests.configs import EXAMPLES, asking, config

FILES = [*sorted(EXAMPLES.glob("*.yaml")), EXAMPLES.parent / "ray_config.yaml"]
POOL = EXAMPLES / "autoscaled_pool.yaml"
OWN_HOSTS = ["--provider", "local", "--host", "head.example", "--host", "worker.example"]


def render(*arguments):
    result = CliRunner().invoke(app, ["render", *map(str, arguments)], catch_exceptions=False)
    return yaml.safe_load(result.stdout), result.stderr


def on_aws(asked):
    return launcher_file(Fleet(asked), Site("aws", None, "", "ami-1", [], "ubuntu"), "image", None, None)


def on_kubernetes(service):
    cluster = {"metadata": {"name": "a", "namespace": "b"}, "spec": service["spec"]["rayClusterConfig"]}
    return _derive_autoscaling_config_from_ray_cr(cluster)


def sizes(cluster):
    types = cluster["available_node_types"].values()
    return [
        (each["resources"]["GPU"], each["min_workers"], each["max_workers"])
        for each in types
        if each["resources"].get("GPU")
    ]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
@pytest.mark.parametrize("site", [[], ["--provider", "gcp"], OWN_HOSTS], ids=["aws", "gcp", "local"])
def test_ray_up_accepts_the_file_and_installs_nothing(file, site, tmp_path):
    if "gcp" in site:  # which has no L40S
        (tmp_path / "config.yaml").write_text(file.read_text().replace("L40S", "L4"))
        file = tmp_path / "config.yaml"
    prepared = prepare_config(render("cluster", file, *site)[0])
    validate_config(prepared)
    assert "install" not in json.dumps(prepared)
    assert {"--shm-size=8g", "--stop-timeout=95"} <= {*prepared["docker"]["run_options"]}
    assert "--autoscaling-config" in prepared["head_start_ray_commands"][1]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_serve_the_autoscaler_and_kubernetes_accept_the_ray_service(file):
    service, _ = render("kuberay", file, "--image", "ours:1", "--secret", "keys", "--model-volume", "weights")
    serve = ServeDeploySchema.model_validate(yaml.safe_load(service["spec"]["serveConfigV2"]))
    cluster, (application,) = service["spec"]["rayClusterConfig"], serve.applications
    assert (serve.http_options.host, application.args["device"]) == ("0.0.0.0", "gpu")
    assert cluster["enableInTreeAutoscaling"] and sizes(on_kubernetes(service))
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": pod}
        kubernetes_validate.validate(manifest, "1.33", strict=True)
        assert pod["terminationGracePeriodSeconds"] > application.deployments[0].graceful_shutdown_timeout_s
        assert pod["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]
        assert [each["mountPath"] for each in pod["containers"][0]["volumeMounts"]] == ["/dev/shm", "/models"]


def test_nodes_are_sized_from_the_config():
    assert (
        sizes(render("cluster", POOL)[0])
        == sizes(on_kubernetes(render("kuberay", POOL)[0]))
        == [(1, 2, 8), (1, 0, 2)]
    )
    large = EXAMPLES / "70b_on_two_gpus.yaml"
    assert sizes(on_kubernetes(render("kuberay", large)[0])) == [(2, 1, 1)]
    assert sizes(render("cluster", large)[0]) == [(8, 1, 1)]
    pool = {"autoscaling_config": {"min_replicas": 3, "max_replicas": 9}, "max_surge_percent": 10}
    assert sizes(on_aws(config(ranks=2, Target=pool))) == [(4, 2, 5)]
    cores = on_aws(config(device="cpu", placement="inline", Target=asking(num_cpus=12) | {"num_replicas": 2}))
    workers = cores["available_node_types"]["target"]
    assert (workers["node_config"]["InstanceType"], workers["min_workers"]) == ("m7i.4xlarge", 2)


_CHOICES = st.sampled_from(
    [
        {},
        asking(accelerator_type="H100"),
        asking(accelerator_type="L4", num_cpus=2, memory=3e9),
        asking(label_selector={"rack": "in(a, b)", "tier": "!spot"}, resources={"licence": 1}),
    ]
)


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 2), _CHOICES, _CHOICES)
def test_every_role_has_a_kind_of_node_that_holds_a_whole_replica(ranks, draft_ranks, target, drafter):
    asked = config(ranks, draft_ranks, Target=target, Drafter=drafter)
    fleet = Fleet(asked)
    for cluster in on_aws(asked), on_kubernetes(ray_service(fleet, "image", None, None)):
        for claim in [*claims(fleet.config).values()][1:]:
            assert any(
                node_labels_match_selector(kind["labels"], claim.labels)
                and all(
                    kind["resources"].get(key, 0) >= each * len(claim.bundles)
                    for key, each in claim.bundles[0].items()
                )
                for kind in cluster["available_node_types"].values()
            )


def test_the_head_hands_the_config_and_the_secret_on_unharmed(tmp_path):
    """The start command runs in a real shell, with `cat` standing in for leadout."""
    asked = config(args={"served_model_name": 'it\'s $(true) `a` "b" !! ~/c \\n %s é'})
    site = Site("aws", None, "", "ami-1", [], "ubuntu")
    rendered = launcher_file(Fleet(asked), site, "image", "keys.env", None)
    ((mounted, source),) = rendered["file_mounts"].items()
    (tmp_path / source).write_text("LEADOUT_API_KEY=hush\n")
    command = rendered["head_start_ray_commands"][-1].replace(mounted, str(tmp_path / source))
    assert "~/" not in command  # which the launcher would expand
    script = f"leadout() {{ printenv LEADOUT_API_KEY; cat; }}; {command}"
    key, text = subprocess.check_output(["bash", "-c", script], text=True).splitlines()
    assert key == "hush"
    assert Config.parse(yaml.safe_load(text)).application == place(asked, 1).application


@pytest.mark.parametrize("form", ["cluster", "kuberay"])
def test_no_secret_is_printed_and_an_open_server_is_warned_of(form, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"LEADOUT_API_KEY": "hush", "HF_TOKEN": "hush"})
    rendered, warnings = render(form, POOL)
    assert "hush" not in str(rendered) + warnings and "no API key" in warnings and "CHANGE-ME" in warnings
    assert "no API key" not in render(form, POOL, "--secret", "keys")[1]
    with pytest.raises(StartupError, match="sets HF_TOKEN, which would be printed"):
        Fleet(config(Target=asking(runtime_env={"env_vars": {"HF_TOKEN": "hush"}})))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--provider", "gcp"], "no gcp machine with 1 x L40S"),
        (["--provider", "local"], "needs a --host"),
        (["--image", "two words"], "is not the name of an image"),
    ],
)
def test_what_cannot_be_launched_is_refused(flags, message):
    with pytest.raises(StartupError, match=message):
        render("cluster", POOL, *flags)
