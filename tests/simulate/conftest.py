import pytest
import yaml

from leadout.tools.simulate.profile import H100_ESTIMATE
from leadout.tools.simulate.system import System


@pytest.fixture
def system(tmp_path):
    """Builds a system through a config file. `targets` and `drafters` are (min_replicas, max_replicas)."""

    def build(
        profile=H100_ESTIMATE, targets=(1, 1), drafters=(1, 1), max_gpus=None, router=None, goals=None, **args
    ):
        speculative = {"model": "small", "placement": "dedicated", "copy_first": False}
        args["speculative_config"] = speculative | args.get("speculative_config", {})
        pools = [
            {"name": name, "autoscaling_config": {"min_replicas": minimum, "max_replicas": maximum}}
            for name, (minimum, maximum) in {"Target": targets, "Drafter": drafters}.items()
        ]
        application = {
            "import_path": "leadout:build_app",
            "autoscaling_policy": {
                "policy_function": "leadout.autoscale:Autoscaler",
                "policy_kwargs": {"max_gpus": max_gpus} | (goals or {}),
            },
            "args": {"model": "large", **args},
            "deployments": [{"name": "Router", "user_config": router or {}}, *pools],
        }
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump({"applications": [application]}))
        return System.load(path, profile, start_up_seconds=30)

    return build
