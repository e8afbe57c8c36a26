"""What is simulated: an operator's config, on hardware that costs what a profile says."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ray.serve.config import AutoscalingConfig

from leadout.autoscale.capacity import LatencyGoals
from leadout.cluster.placement import place
from leadout.cluster.resources import dedicated_gpus
from leadout.config import Config, router_settings
from leadout.engine.config import EngineSettings
from leadout.policy.admission import Policy
from leadout.tools.simulate.profile import CostProfile

_DEFAULT_DEPLOYMENTS = [
    {"name": "Target", "autoscaling_config": {"min_replicas": 1, "max_replicas": 4}},
    {"name": "Drafter", "autoscaling_config": {"max_replicas": 1, "target_ongoing_requests": 32}},
]


@dataclass(frozen=True)
class System:
    """The deployment to simulate: its settings, its policy, its scaling and the costs of its hardware."""

    profile: CostProfile
    settings: EngineSettings
    policy: Policy
    max_requests_per_target: int  # running and waiting
    scaling: dict[str, AutoscalingConfig]  # of Target, and of Drafter unless drafting is inline or off
    drafter_gpus: int  # that one Drafter replica has to itself
    max_gpus: float
    goals: LatencyGoals
    start_up_seconds: float

    @classmethod
    def load(cls, path: Path | None, profile: CostProfile, start_up_seconds: float) -> "System":
        """The system in the config file at `path`, or without one a pool of 1 to 4 targets and a drafter."""
        config = Config.load(path)
        if path is None:
            # The costs need not be the default pair's, so its long blocks do not apply.
            del config.application["args"]["speculative_config"]["num_speculative_tokens"]
            application = config.application | {"deployments": _DEFAULT_DEPLOYMENTS}
            config = Config.parse({"applications": [application]})
        config.application["args"]["device"] = "gpu"  # so that a CPU config's replicas count as GPUs too
        config = place(config, math.inf)
        settings = config.settings
        deployments = config.deployments
        router = router_settings(deployments.pop("Router")["user_config"])
        deployments.pop("Trainer", None)  # which takes nothing from serving

        speculative = settings.speculative_config
        has_drafter_model = speculative is not None and speculative.method != "ngram"
        if not (has_drafter_model and profile.draft and profile.acceptance):
            settings = replace(settings, speculative_config=None)
            deployments.pop("Drafter", None)
        scaling = {
            name: AutoscalingConfig(**deployment["autoscaling_config"])
            for name, deployment in deployments.items()
        }
        autoscaler_options = config.application["autoscaling_policy"].get("policy_kwargs", {})
        return cls(
            profile=profile,
            settings=settings,
            policy=settings.policy(router.policy, router.table),
            max_requests_per_target=settings.max_num_seqs + router.max_waiting_requests,
            scaling=scaling,
            drafter_gpus=dedicated_gpus(config, "Drafter"),
            max_gpus=autoscaler_options.get("max_gpus") or math.inf,
            goals=LatencyGoals(*map(autoscaler_options.get, LatencyGoals._fields)),
            start_up_seconds=start_up_seconds,
        )

    @property
    def drafts_ahead(self) -> bool:
        """Whether the drafter works while the target verifies. That takes a draft model with its own GPU."""
        speculative = self.settings.speculative_config
        if speculative is None or self.profile.draft_block_rows:
            return False
        return speculative.method == "draft_model" and self.drafter_gpus > 0

    def with_block_size(self, block_size: int) -> "System":
        """This system under the `fixed` policy. At block size 0 it has no Drafter deployment."""
        scaling = self.scaling if block_size else {"Target": self.scaling["Target"]}
        return replace(self, policy=Policy("fixed", block_size), scaling=scaling)

    def with_replicas(self, targets: int, drafters: int) -> "System":
        """This system with constant replica counts."""
        counts = {"Target": targets, "Drafter": drafters}
        scaling = {}
        for name, config in self.scaling.items():
            bounds = dict.fromkeys(("min_replicas", "max_replicas", "initial_replicas"), counts[name])
            scaling[name] = config.model_copy(update=bounds)
        return replace(self, scaling=scaling)
