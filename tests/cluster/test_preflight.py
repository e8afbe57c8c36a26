"""The checks that run before any replica starts."""

import pytest
import torch

from leadout.cluster import preflight
from leadout.cluster.api_keys import warn_if_open
from leadout.config import Config
from leadout.engine.resolved_config import ResolvedConfig


@pytest.mark.parametrize(
    ("args", "options", "gpus", "measured"),
    [
        ({}, {}, None, "cuda"),
        ({}, {}, 0, "cpu"),
        ({"device": "cpu"}, {}, None, "cpu"),
        ({}, {"num_gpus": 0}, None, "cpu"),
    ],
)
def test_a_gpu_is_measured_only_if_the_replicas_will_use_it(
    monkeypatch, target, args, options, gpus, measured
):
    devices = []
    monkeypatch.setattr(preflight, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(
        preflight, "cache_size_on_one_machine", lambda *given, **_: devices.append(given[-1].type)
    )
    config = Config.parse({"model": target, **args})
    config.deployments["Target"]["ray_actor_options"] = options
    preflight.fit_caches_to_machine(ResolvedConfig.resolve(config.settings), config, gpus)
    assert devices == [measured]


@pytest.mark.parametrize(
    ("host", "keys", "warned"), [("0.0.0.0", [], True), ("0.0.0.0", ["k"], False), ("127.0.0.1", [], False)]
)
def test_listening_beyond_loopback_with_no_key_gets_a_warning(capsys, host, keys, warned):
    warn_if_open(host, keys)
    assert ("no API key" in capsys.readouterr().err) == warned
