import pytest
import torch

from leadout.cluster import preflight
from leadout.cluster.application import warn_if_open
from leadout.config import Config
from leadout.engine.resolved_config import ResolvedConfig


@pytest.mark.parametrize(
    ("args", "options", "gpus", "weighed"),
    [
        ({}, {}, None, "cuda"),
        ({}, {}, 0, "cpu"),
        ({"device": "cpu"}, {}, None, "cpu"),
        ({}, {"num_gpus": 0}, None, "cpu"),
    ],
)
def test_a_card_is_weighed_only_if_the_replicas_will_use_it(
    monkeypatch, target, args, options, gpus, weighed
):
    devices = []
    monkeypatch.setattr(preflight, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(preflight, "cache_size_on_one_machine", lambda *given: devices.append(given[-1].type))
    config = Config.parse({"model": target, **args})
    config.deployments["Target"]["ray_actor_options"] = options
    preflight.share_memory(ResolvedConfig.resolve(config.settings), config, gpus)
    assert devices == [weighed]


@pytest.mark.parametrize(
    ("host", "key", "warned"), [("0.0.0.0", None, True), ("0.0.0.0", "k", False), ("127.0.0.1", None, False)]
)
def test_listening_beyond_loopback_with_no_key_gets_a_warning(capsys, host, key, warned):
    warn_if_open(Config.load(None, {}, {"host": host}), key)
    assert ("no API key" in capsys.readouterr().err) == warned
