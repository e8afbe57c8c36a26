"""The environment of an embedded Ray: its private home, its temporary folder and the discovery file."""

import json
import os
import stat
import tempfile
from pathlib import Path

import pytest
from ray._common.usage import usage_lib
from ray._common.utils import get_default_ray_temp_dir

from leadout.cluster.discovery import discovery_file, find_local_server
from leadout.cluster.environment import prepare_environment, private_home, ray_temp_folder
from leadout.errors import LeadoutError, StartupError
from leadout.machine import cache_home


@pytest.fixture
def environment(monkeypatch):
    """Return a copy of the environment, which stands in for the real one until the test ends."""
    variables = dict(os.environ)
    variables.pop("RAY_TMPDIR", None)
    monkeypatch.setattr(os, "environ", variables)
    return variables


def test_ray_finds_no_reason_to_probe_for_a_cloud(monkeypatch, tmp_path):
    probes = []
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: probes.append(1))
    bootstrap_file = Path("~/ray_bootstrap_config.yaml")
    original_environment = dict(os.environ)
    original_cache_home = cache_home()

    with private_home():
        usage_lib.get_cluster_config_to_report(str(bootstrap_file.expanduser()))
        assert cache_home() == original_cache_home
    assert probes == []
    assert dict(os.environ) == original_environment
    assert list(tmp_path.iterdir()) == []

    usage_lib.get_cluster_config_to_report(str(bootstrap_file.expanduser()))
    assert probes == [1]


def test_compiled_gpu_kernels_outlive_the_private_home(environment, tmp_path):
    environment["HOME"] = str(tmp_path)
    environment.pop("TRITON_HOME", None)
    with private_home():
        assert environment["TRITON_HOME"] == str(tmp_path)


def test_apply_finds_only_a_living_server_on_its_port(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with private_home():
        token_path = os.environ.pop("RAY_AUTH_TOKEN_PATH")
        assert stat.S_IMODE(Path(token_path).stat().st_mode) == 0o600
        with discovery_file(8001, "127.0.0.1:1"):
            assert find_local_server(8001) == "127.0.0.1:1"
            assert os.environ["RAY_AUTH_TOKEN_PATH"] == token_path
            with pytest.raises(LeadoutError, match="Give --port 8001 or --address"):
                find_local_server(8000)
        with pytest.raises(LeadoutError, match="Give --address"):
            find_local_server(8001)


def test_the_discovery_file_keeps_its_released_name_and_keys(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with private_home(), discovery_file(8001, "127.0.0.1:1"):
        (path,) = tmp_path.glob("leadout-*/server-1.json")
        assert json.loads(path.read_text()) == {"port": 8001, "address": "127.0.0.1:1"}


def test_ray_leaves_a_tmpdir_that_is_too_long_for_its_sockets(environment, tmp_path):
    environment["TMPDIR"] = str(tmp_path / ("x" * 76))
    prepare_environment(embedded=True)
    assert get_default_ray_temp_dir() == str(ray_temp_folder()) == "/tmp/ray"


def test_ray_keeps_a_tmpdir_that_suits_it(environment):
    with tempfile.TemporaryDirectory(dir="/tmp") as short_folder:
        environment["TMPDIR"] = short_folder
        prepare_environment(embedded=True)
        assert get_default_ray_temp_dir() == str(ray_temp_folder()) == f"{short_folder}/ray"


@pytest.mark.parametrize(
    ("folder", "cause"), [("/tmp/" + "x" * 76, "too long"), ("/dev/null", "not writable")]
)
def test_an_unusable_ray_tmpdir_is_named(environment, folder, cause):
    environment["RAY_TMPDIR"] = folder
    with pytest.raises(StartupError, match=f"{cause}. Set RAY_TMPDIR"):
        prepare_environment(embedded=True)


def test_a_machine_with_no_temporary_folder_is_told_to_set_one(environment, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", None)
    monkeypatch.setattr(tempfile, "_candidate_tempdir_list", lambda: ["/no/such/folder"])
    with pytest.raises(StartupError, match="Set TMPDIR"):
        prepare_environment(embedded=True)
