"""`leadout:build_app`, the import path that a Serve config names."""

import asyncio
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray import serve

from leadout.api.keys import ApiKey
from leadout.cluster.api_keys import KeyFollower
from leadout.cluster.capacity import Cluster
from leadout.cluster.placement import place
from leadout.cluster.replica_start import retry_pauses, starting_on_deployed_files
from leadout.cluster.resolved_config_store import load_resolved_config, store_deployed_fingerprint
from leadout.cluster.resources import dedicated_gpus
from leadout.config import Config
from leadout.config.defaults import DEFAULT_DRAIN_LIMIT_S
from leadout.deployments.drafter.drafter import Drafter
from leadout.deployments.router.router import Router
from leadout.deployments.target.target import Target
from leadout.deployments.trainer.trainer import Trainer
from leadout.engine.config import EngineSettings
from leadout.engine.fingerprint import Part
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import HubUnavailableError

# Serve's own defaults suit short requests, and not long streams.
_DEFAULT_DEPLOYMENT_OPTIONS: dict[str, Any] = {
    "max_ongoing_requests": 4096,
    "graceful_shutdown_timeout_s": DEFAULT_DRAIN_LIMIT_S,
    "graceful_shutdown_wait_loop_s": 0.5,
    # Three checks in a row must fail, so a replica is replaced after half a minute of silence.
    "health_check_period_s": 3,
    "health_check_timeout_s": 10,
    "max_constructor_retry_count": 2,
    "logging_config": {"enable_access_log": False},
}
# An `autoscaling_config` that is set in code would override the file's `num_replicas`.
_SET_ONLY_BY_THE_FILE = ("autoscaling_config", "user_config")


class RouterWithKeys(Router):
    """A Router whose API keys follow the cluster store, or else the environment of its node."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._key_follower = KeyFollower(self.access)
        self._key_following = asyncio.create_task(self._key_follower.run())

    async def reload_api_keys(self) -> None:
        """Read the stored keys again. A command calls this on every running Router after it changes them."""
        await self._key_follower.reload_stored_keys()

    async def list_api_keys(self) -> list[ApiKey]:
        """Return the keys that this Router takes, which hold no secret."""
        return self.access.keys


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """Build the Router, Target, Drafter and Trainer deployments from the `args` of a Serve config.

    This runs once in the cluster, so every replica gets the same resolved config. It cannot see the rest
    of the file, so the options that it gives each deployment are defaults, which the file may replace.
    """
    config = _place_on_current_cluster(Config.parse(dict(args)))
    resolved = load_resolved_config(args) or _resolve_once_the_hub_answers(config.settings)
    store_deployed_fingerprint(args, resolved.fingerprint)
    resolved = replace(resolved, settings=resolved.settings.for_device(config.device))
    drafter_gpus = dedicated_gpus(config, "Drafter")
    trainer_gpus = dedicated_gpus(config, "Trainer")

    drafters = None
    if "Drafter" in config.deployments:
        drafter_class = starting_on_deployed_files(Drafter, ["drafter"])
        drafters = _deployment(config, "Drafter", drafter_class).bind(resolved, drafter_gpus > 0)

    target_parts: list[Part] = ["metadata", "weights"]
    if drafters is None or resolved.draft_network:  # whose projection runs in the Target
        target_parts.append("drafter")
    target_class = starting_on_deployed_files(Target, target_parts)
    target = _deployment(config, "Target", target_class)
    targets = target.bind(resolved, drafters, drafter_gpus, trainer_gpus)

    trainer = None
    if "Trainer" in config.deployments:
        trainer = _deployment(config, "Trainer", Trainer).bind(resolved)

    # It needs no weights, so it can still be replaced while the Targets serve ones that have left the disk.
    router_class = serve.ingress()(starting_on_deployed_files(RouterWithKeys, ["metadata"]))
    # Without a surge, Serve stops a Router before it starts the next version.
    router = _deployment(config, "Router", router_class, max_surge_percent=100)
    return router.bind(resolved, targets, drafters, trainer)


def _resolve_once_the_hub_answers(settings: EngineSettings) -> ResolvedConfig:
    """Resolve the models and fingerprint their files. Nobody submits the config again if this fails."""
    pauses = retry_pauses()
    while True:
        try:
            return ResolvedConfig.resolve(settings).with_fingerprint()
        except HubUnavailableError as error:
            print(f"Waiting for the hub: {error}", file=sys.__stderr__, flush=True)
            time.sleep(next(pauses))


def _place_on_current_cluster(config: Config) -> Config:
    """Place a config as `build_app` must, which cannot see whether the file lists a Drafter.

    Serve fails an application whose file lists a deployment that was not built, so `auto` keeps the Drafter.
    """
    cluster = Cluster.current()
    if config.device == "auto" and cluster.nodes:
        return cluster.place(config, may_inline=False)
    # A config that names its device may have been rendered for nodes that have not joined yet.
    return place(config, cluster.num_gpus, may_inline=False)


def _deployment(placed: Config, name: str, replica_class: Any, **overrides: Any) -> serve.Deployment:
    """Make a Serve deployment of a class, with the options that the placed config has under `name`."""
    options = dict(_DEFAULT_DEPLOYMENT_OPTIONS)
    for key, value in placed.deployments[name].items():
        if key not in _SET_ONLY_BY_THE_FILE:
            options[key] = value
    options.update(overrides)
    return serve.deployment(replica_class, **options)
