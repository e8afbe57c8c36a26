"""Builders of configs and nodes, for the tests that start no Ray."""

from pathlib import Path

from leadout.cluster.resources import HEAD_RESOURCE
from leadout.config import Config

EXAMPLES = Path(__file__).parents[1] / "examples"


def make_config(
    ranks=1, draft_ranks=1, placement="auto", device="auto", max_gpus=None, args=None, **deployments
):
    """Build a config with a target and a draft model. Other keywords are the options of deployments."""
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


def actor_options(**options):
    return {"ray_actor_options": options}


def make_node(gpus, labels=None, **resources):
    """Build a head node as `ray.nodes()` lists it."""
    return {"Resources": {"CPU": 2, "GPU": gpus, HEAD_RESOURCE: 1, **resources}, "Labels": labels or {}}
