import os
from pathlib import Path

from ray._common.usage import usage_lib

from leadout.cluster.environment import private_home
from leadout.machine import cache_home


def test_ray_finds_no_reason_to_probe_for_a_cloud(monkeypatch, tmp_path):
    probes = []
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: probes.append(1))
    bootstrap, before, caches = Path("~/ray_bootstrap_config.yaml"), dict(os.environ), cache_home()
    with private_home():
        usage_lib.get_cluster_config_to_report(str(bootstrap.expanduser()))
        assert cache_home() == caches
    assert (probes, dict(os.environ), [*tmp_path.iterdir()]) == ([], before, [])
    usage_lib.get_cluster_config_to_report(str(bootstrap.expanduser()))
    assert probes == [1]
