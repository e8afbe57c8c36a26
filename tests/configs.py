"""Configs and nodes for the tests that start no Ray."""

from pathlib import Path

from leadout.cluster.placement import HEAD
from leadout.config import Config

EXAMPLES = Path(__file__).parents[1] / "examples"


def config(ranks=1, draft_ranks=1, placement="auto", device="auto", max_gpus=None, args=None, **deployments):
    drafter = {"model": "small", "placement": placement, "draft_tensor_parallel_size": draft_ranks}
    application = {
        "import_path": "leadout:build_app",
        "autoscaling_policy": {"policy_kwargs": {"max_gpus": max_gpus}},
        "args": {
            "model": "big",
            "device": device,
            "tensor_parallel_size": ranks,
            "speculative_config": drafter,
            **(args or {}),
        },
        "deployments": [{"name": name, **options} for name, options in deployments.items()],
    }
    return Config.parse({"applications": [application]})


def asking(**options):
    return {"ray_actor_options": options}


def node(gpus, labels=None, **resources):
    return {"Resources": {"CPU": 2, "GPU": gpus, HEAD: 1, **resources}, "Labels": labels or {}}
