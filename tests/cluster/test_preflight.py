import pytest
import torch

from leadout.cluster import preflight
from leadout.config import Config
from leadout.engine.blueprint import Blueprint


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
    monkeypatch.setattr(preflight, "pages_on_one_machine", lambda *given: devices.append(given[-1].type))
    config = Config.parse({"model": target, **args})
    config.deployments["Target"]["ray_actor_options"] = options
    preflight.share_memory(Blueprint.draw_up(config.settings), config, gpus)
    assert devices == [weighed]
