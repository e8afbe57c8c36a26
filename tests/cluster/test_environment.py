import os
import tempfile
from pathlib import Path

import pytest
from ray._common.usage import usage_lib

from leadout.cluster.environment import follow_signpost, private_home, signpost
from leadout.errors import LeadoutError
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


def test_apply_finds_only_a_living_server_on_its_port(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with private_home():
        token = os.environ.pop("RAY_AUTH_TOKEN_PATH")
        with signpost(8001, "127.0.0.1:1"):
            assert (follow_signpost(8001), os.environ["RAY_AUTH_TOKEN_PATH"]) == ("127.0.0.1:1", token)
            with pytest.raises(LeadoutError, match="Give --port 8001 or --address"):
                follow_signpost(8000)
        with pytest.raises(LeadoutError, match="Give --address"):
            follow_signpost(8001)
