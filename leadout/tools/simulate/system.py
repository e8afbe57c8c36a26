"""What is simulated: an operator's settings, on hardware that costs what a profile says."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ray.serve.config import AutoscalingConfig

from leadout.cluster.placement import place
from leadout.cluster.resources import dedicated_drafter_gpus
from leadout.config import Config, router_settings
from leadout.engine.config import EngineSettings
from leadout.policy.admission import Policy
from leadout.tools.simulate.profile import Profile

_EXAMPLE_POOL = [
    {"name": "Target", "autoscaling_config": {"min_replicas": 1, "max_replicas": 4}},
    {"name": "Drafter", "autoscaling_config": {"max_replicas": 1, "target_ongoing_requests": 32}},
]


@dataclass(frozen=True)
class System:
    profile: Profile
    settings: EngineSettings
    policy: Policy
    places: int  # for requests on one target, running and waiting
    scaling: dict[str, AutoscalingConfig]  # of Target, and of Drafter unless drafting is inline or off
    drafter_gpus: int
    max_gpus: float
    start_up: float

    @classmethod
    def load(cls, path: Path | None, profile: Profile, start_up: float) -> "System":
        config = Config.load(path)
        if path is None:
            config = Config.parse({"applications": [config.application | {"deployments": _EXAMPLE_POOL}]})
        config.application["args"]["device"] = "gpu"  # on a CPU too, a replica counts as its cards
        config = place(config, math.inf)
        settings, deployments = config.settings, config.deployments
        router = router_settings(deployments.pop("Router")["user_config"])
        speculative = settings.speculative_config
        if not (profile.draft and profile.acceptance and speculative and speculative.method != "ngram"):
            settings = replace(settings, speculative_config=None)
            deployments.pop("Drafter", None)
        scaling = {
            name: AutoscalingConfig(**each["autoscaling_config"]) for name, each in deployments.items()
        }
        budget = config.application["autoscaling_policy"].get("policy_kwargs", {}).get("max_gpus") or math.inf
        policy = settings.policy(router.policy, router.table)
        places = settings.max_num_seqs + router.max_waiting_requests
        return cls(
            profile, settings, policy, places, scaling, dedicated_drafter_gpus(config), budget, start_up
        )

    def with_block(self, size: int) -> "System":
        """With no guesses at all, it needs no drafters."""
        scaling = self.scaling if size else {"Target": self.scaling["Target"]}
        return replace(self, policy=Policy("fixed", size), scaling=scaling)

    def with_replicas(self, targets: int, drafters: int) -> "System":
        keys = "min_replicas", "max_replicas", "initial_replicas"
        fixed = {"Target": dict.fromkeys(keys, targets), "Drafter": dict.fromkeys(keys, drafters)}
        scaling = {name: each.model_copy(update=fixed[name]) for name, each in self.scaling.items()}
        return replace(self, scaling=scaling)
