"""What a new config does to a running application: what changes, what restarts, and at what cost."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ray.serve._private.deploy_utils import get_app_code_version
from ray.serve.schema import ServeApplicationSchema

from leadout.cluster.capacity import Cluster
from leadout.cluster.placement import cards_taken, claims, place
from leadout.config import Config, Tree, router_settings
from leadout.errors import StartupError

_RESTARTING_KEYS = ("ray_actor_options", "placement_group_", "max_replicas_per_node", "gang_")
_SURGE, _INITIAL = "max_surge_percent", "initial_replicas"


@dataclass(frozen=True)
class Running:
    application: Tree  # as it was submitted
    replicas: dict[str, int]
    cluster: Cluster

    def settle(self, config: Config) -> Config:
        """Keeps what `auto` chose before if that spares a restart, even though nodes have come or gone."""
        for gpus in None, 0, 1, math.inf:  # None, since a plain `serve run` submits the file unplaced
            with suppress(StartupError):
                kept = config if gpus is None else place(config, gpus)
                if not self.restarts(kept):
                    if any(kept.replicas(name).start > self._count(name) for name in kept.deployments):
                        self.cluster.fit(kept)
                    for name, deployment in kept.deployments.items():  # a restart may still be under way
                        if _SURGE in (before := _by_name(self.application).get(name, {})):
                            deployment.setdefault(_SURGE, before[_SURGE])
                    return kept
        return self.cluster.fit(config)

    def keep_counts(self, application: Tree) -> None:
        """On any change to a deployment, Serve would go back to its `initial_replicas`."""
        for name, deployment in _by_name(application).items():
            if self.replicas.get(name):
                (deployment.get("autoscaling_config") or {}).pop(_INITIAL, None)

    def restarts(self, config: Config) -> list[str]:
        old, new = map(ServeApplicationSchema.model_validate, (self.application, config.application))
        if get_app_code_version(old) != get_app_code_version(new):
            return [*config.deployments]
        before, after = (_by_name(each.model_dump(exclude_unset=True)) for each in (old, new))
        return [name for name in after if _claimed(before.get(name, {})) != _claimed(after[name])]

    def changes(self, config: Config) -> list[str]:
        old, new = _by_path(self.application), _by_path(config.application)
        return [
            f"{path}: changed"  # it may hold a secret
            if "runtime_env" in path
            else f"{path}: {old.get(path, 'unset')} -> {new.get(path, 'unset')}"
            for path in sorted(old.keys() | new.keys())
            if old.get(path) != new.get(path)
        ]

    def has_spare(self, config: Config) -> bool:
        """Whether Ray could start one new Target beside the old ones."""
        claim, cluster = claims(config)["Target"], self.cluster
        if any(
            cluster.idle(claim, key) < math.floor(amount * len(claim.bundles))
            for key, amount in claim.bundles[0].items()
        ):
            return False
        held = cards_taken(place(self._config, cluster.gpus), self.replicas)
        drafters = max(held.get("Drafter", 0), cards_taken(config, self.replicas).get("Drafter", 0))
        unused = min(cluster.gpus, config.max_gpus or math.inf) - held["Target"] - drafters
        return not claim.share or min(unused, cluster.idle(claim, "GPU")) >= claim.cards(1)

    def roll(self, config: Config, room: bool) -> str | None:
        """Sets how the Targets are replaced, and returns the outage that this means, if any."""
        target, count = config.deployments["Target"], self.replicas.get("Target", 0)
        if self.cluster.may_grow and target.get(_SURGE):
            return None  # the operator would rather wait for a node
        if room and self.has_spare(config):
            target.setdefault(_SURGE, 1)  # which Serve rounds up to one replica
        else:
            target[_SURGE] = 0
        if target[_SURGE] or not count:
            return None
        lack = "no spare GPU" if config.device == "gpu" else "no room"
        cause = f"{_SURGE} is 0" if room and self.has_spare(config) else f"There is {lack} for a new Target"
        if count > 1:
            return f"{cause}, so each of the {count} stops before its successor loads, and capacity is lower."
        timeout = router_settings(config.deployments["Router"]["user_config"]).failover_timeout_s
        return (
            f"{cause}, so the only one stops before its successor loads. Until then nothing is served: "
            f"new requests wait up to {timeout:g} s, and then get a 503."
        )

    @property
    def _config(self) -> Config:
        return Config.parse({"applications": [self.application]})

    def _count(self, name: str) -> int:
        return max(self.replicas.get(name, 0), self._config.replicas(name).start)


def _by_name(application: Tree) -> dict[str, Tree]:
    return {each["name"]: each for each in application.get("deployments", [])}


def _claimed(deployment: Tree) -> Tree:
    return {key: value for key, value in deployment.items() if key.startswith(_RESTARTING_KEYS)}


def _by_path(application: Tree) -> dict[str, str]:
    def leaves(path: str, value: Any) -> dict[str, str]:
        if not isinstance(value, dict):
            return {path: value if isinstance(value, str) else json.dumps(value).removesuffix(".0")}
        return {
            where: leaf
            for key, item in value.items()
            if key not in ("deployments", "name", _SURGE, _INITIAL)
            for where, leaf in leaves(f"{path}.{key}".lstrip("."), item).items()
        }

    application = ServeApplicationSchema.model_validate(application).model_dump(exclude_unset=True)
    return leaves("", application | _by_name(application))
