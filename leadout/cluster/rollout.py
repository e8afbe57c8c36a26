"""Compares a new config with the running one: what changes, what restarts, and whether that is an outage."""

import itertools
import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve.schema import ServeApplicationSchema

from leadout.cluster.capacity import Cluster
from leadout.cluster.placement import place
from leadout.cluster.resources import gpus_needed, replica_resources
from leadout.cluster.serve_state import ServeState
from leadout.config import Config, Tree, router_settings
from leadout.config.schema import deployments_by_name
from leadout.config.settings import APPLIED_WEIGHTS
from leadout.errors import StartupError

# A change to a deployment's key that starts with one of these replaces its replicas.
_RESTARTING_KEY_PREFIXES = ("ray_actor_options", "placement_group_", "max_replicas_per_node", "gang_")
# These keys are structure, or are set by `apply` itself, so they are not listed as changes.
_UNLISTED_KEYS = ("deployments", "name", "max_surge_percent", "initial_replicas", APPLIED_WEIGHTS)


class TargetRollout(NamedTuple):
    """How the Targets will be replaced."""

    description: str  # for the operator
    is_outage: bool  # whether capacity drops meanwhile


@dataclass(frozen=True)
class RunningApplication:
    """One of leadout's applications as it runs on a cluster now."""

    application: Tree  # as it was submitted
    num_replicas: dict[str, int]  # by deployment, leaving out those that are stopping
    cluster: Cluster

    @classmethod
    def from_state(cls, state: ServeState, name: str, cluster: Cluster) -> "RunningApplication":
        num_replicas = {}
        for deployment_name, deployment in state.deployments(name).items():
            replicas = deployment["replicas"]
            num_replicas[deployment_name] = sum(replica["state"] != "STOPPING" for replica in replicas)
        return cls(state.models[name], num_replicas, cluster)

    def place(self, config: Config) -> Config:
        """Place a new config. `auto` keeps its earlier choices if that avoids a restart.

        Placing it afresh could choose otherwise, since nodes may have come or gone.
        """
        gpu_counts = None, 0, 1, math.inf  # None, because plain `serve run` submits a file unplaced
        node_counts = range(1, config.max_replicas("Router") + 1)  # any more spread the Routers no further
        for num_gpus, num_nodes, may_inline in itertools.product(gpu_counts, node_counts, (True, False)):
            try:
                candidate = config
                if num_gpus is not None:
                    candidate = place(config, num_gpus, num_nodes, may_inline=may_inline)
                if self.restarts(candidate):
                    continue
                if self._adds_replicas(candidate):
                    self.cluster.place(candidate)  # raises if they do not fit
            except StartupError:
                continue
            self._keep_surge(candidate)
            return candidate
        return self.cluster.place(config)

    def keep_replica_counts(self, application: Tree) -> None:
        """Remove `initial_replicas` of running deployments, or Serve would scale back to it on any change."""
        for name, deployment in deployments_by_name(application).items():
            if self.num_replicas.get(name) and deployment.get("autoscaling_config"):
                deployment["autoscaling_config"].pop("initial_replicas", None)

    def restarts(self, config: Config) -> list[str]:
        """Return the names of the deployments whose replicas Serve would replace."""
        old = ServeApplicationSchema.model_validate(self.application)
        new = ServeApplicationSchema.model_validate(config.application)
        if get_app_code_version(old) != get_app_code_version(new):
            return list(config.deployments)
        old_deployments = deployments_by_name(old.model_dump(exclude_unset=True))
        new_deployments = deployments_by_name(new.model_dump(exclude_unset=True))
        return [
            name
            for name, deployment in new_deployments.items()
            if _restarting_options(deployment) != _restarting_options(old_deployments.get(name, {}))
        ]

    def changes(self, config: Config) -> list[str]:
        """Return a line such as "args.dtype: unset -> float16" for each key that changes."""
        old = _values_by_path(self.application)
        new = _values_by_path(config.application)
        lines = []
        for path in changed_paths(self.application, config.application):
            if "runtime_env" in path:  # it may hold a secret
                lines.append(f"{path}: changed")
            else:
                lines.append(f"{path}: {old.get(path, 'unset')} -> {new.get(path, 'unset')}")
        return lines

    def plan_target_rollout(self, config: Config, has_spare_memory: bool) -> TargetRollout:
        """Set the Target's `max_surge_percent` in `config`, so that new Targets start first if they can."""
        target = config.deployments["Target"]
        if self.cluster.can_add_nodes and target.get("max_surge_percent"):
            return TargetRollout("the old ones serve until new ones have a node and have loaded.", False)

        has_room = has_spare_memory and self._has_resources_for_another_target(config)
        if has_room:
            target.setdefault("max_surge_percent", 1)  # which Serve rounds up to one replica
        else:
            target["max_surge_percent"] = 0

        num_targets = self.num_replicas.get("Target", 0)
        if not num_targets:
            return TargetRollout("none is running now.", False)
        if target["max_surge_percent"]:
            return TargetRollout("a new one loads before an old one drains.", False)

        if has_room:
            cause = "max_surge_percent is 0"
        elif config.device == "gpu":
            cause = "there is no spare GPU for a new Target"
        else:
            cause = "there is no room for a new Target"
        return TargetRollout(f"{cause}, so {_describe_outage(config, num_targets)}", True)

    @property
    def _config(self) -> Config:
        return Config.parse({"applications": [self.application]})

    def _adds_replicas(self, config: Config) -> bool:
        """Return whether any deployment would start with more replicas than it has, or has asked for."""
        running_config = self._config
        for name in config.deployments:
            current = max(self.num_replicas.get(name, 0), running_config.initial_replicas(name))
            if config.initial_replicas(name) > current:
                return True
        return False

    def _keep_surge(self, config: Config) -> None:
        """Carry `max_surge_percent` over to a new config, since an earlier restart may still be under way."""
        for name, old in deployments_by_name(self.application).items():
            if name in config.deployments and "max_surge_percent" in old:
                config.deployments[name].setdefault("max_surge_percent", old["max_surge_percent"])

    def _has_resources_for_another_target(self, config: Config) -> bool:
        """Return whether Ray could start one new Target beside the old ones, within `max_gpus`."""
        target = replica_resources(config)["Target"]
        for resource, amount in target.rank_bundle.items():
            if self.cluster.free_units(target, resource) < math.floor(amount * target.num_ranks):
                return False
        if not target.gpu_fraction:
            return True

        old_gpus = gpus_needed(place(self._config, self.cluster.num_gpus), self.num_replicas)
        new_gpus = gpus_needed(config, self.num_replicas)
        other_gpus = sum(max(old_gpus.get(name, 0), new_gpus.get(name, 0)) for name in ("Drafter", "Trainer"))
        allowed_gpus = min(self.cluster.num_gpus - self.cluster.gpus_of_others, config.max_gpus or math.inf)
        spare_gpus = allowed_gpus - old_gpus["Target"] - other_gpus
        return min(spare_gpus, self.cluster.free_units(target, "GPU")) >= target.gpus_for(1)


def changed_paths(old_application: Tree, new_application: Tree) -> list[str]:
    """Return the dotted path of each key that differs between two applications."""
    old = _values_by_path(old_application)
    new = _values_by_path(new_application)
    return sorted(path for path in old.keys() | new.keys() if old.get(path) != new.get(path))


def _describe_outage(config: Config, num_targets: int) -> str:
    if num_targets > 1:
        return f"each of the {num_targets} stops before its successor loads, and capacity is lower."
    timeout_s = router_settings(config.deployments["Router"]["user_config"]).failover_timeout_s
    return (
        "the only one stops before its successor loads. Until then nothing is served: "
        f"new requests wait up to {timeout_s:g} s, and then get a 503."
    )


def _restarting_options(deployment: Tree) -> Tree:
    return {key: value for key, value in deployment.items() if key.startswith(_RESTARTING_KEY_PREFIXES)}


def _values_by_path(application: Tree) -> dict[str, str]:
    """Flatten an application into printable values by dotted path. A deployment's start with its name."""
    application = ServeApplicationSchema.model_validate(application).model_dump(exclude_unset=True)
    return _flatten(application | deployments_by_name(application), "")


def _flatten(value: Any, path: str) -> dict[str, str]:
    if isinstance(value, str):
        return {path: value}
    if not isinstance(value, dict):
        return {path: json.dumps(value).removesuffix(".0")}
    values: dict[str, str] = {}
    for key, item in value.items():
        if key not in _UNLISTED_KEYS:
            values.update(_flatten(item, f"{path}.{key}".lstrip(".")))
    return values
