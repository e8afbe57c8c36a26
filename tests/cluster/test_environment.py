import os
from pathlib import Path

import pytest
from ray._common.usage import usage_lib

from leadout.cluster.environment import private_home
from leadout.cluster.placement import gpu_shares, place
from leadout.engine.settings import EngineSettings, SpeculativeSettings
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


@pytest.mark.parametrize(
    ("placement", "gpus", "targets", "shares"),
    [
        ("auto", 0, 1, (0, 0)),
        ("auto", 1, 1, (0.6, 0.1)),
        ("auto", 2, 1, (1, 1)),
        ("auto", 2, 2, (0.6, 0.1)),
        ("shared", 8, 1, (0.6, 0.1)),
        ("dedicated", 1, 1, (1, 1)),
        ("inline", 2, 1, (1, 0)),
    ],
)
def test_placement(placement, gpus, targets, shares):
    settings = EngineSettings(
        "big", speculative_config=SpeculativeSettings(model="small", placement=placement)
    )
    assert gpu_shares(place(settings, gpus, targets), gpus) == shares
