"""`leadout:build_app`, the import path that a Serve config names."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray import serve

from leadout.api.keys import numbered_keys
from leadout.cluster.api_keys import load_api_keys
from leadout.cluster.capacity import Cluster
from leadout.cluster.placement import place
from leadout.cluster.resolved_config_store import load_resolved_config
from leadout.cluster.resources import dedicated_drafter_gpus
from leadout.config import Config
from leadout.config.defaults import DEFAULT_DRAIN_LIMIT_S
from leadout.deployments.drafter.drafter import Drafter
from leadout.deployments.replica_choice import CallersChoice
from leadout.deployments.router.router import Router
from leadout.deployments.target.target import Target
from leadout.engine.resolved_config import ResolvedConfig

logger = logging.getLogger(__name__)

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
_API_KEY_RELOAD_PERIOD_S = 10


class RouterWithStoredKeys(Router):
    """A Router whose API keys follow the cluster store, where `leadout serve` and `apply` put them."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._use_api_keys(load_api_keys())
        self._api_key_reloader = asyncio.create_task(self._reload_api_keys_periodically())

    async def reload_api_keys(self) -> None:
        """Read the keys again. `leadout apply` calls this on every running Router after it changes them."""
        self._use_api_keys(await asyncio.to_thread(load_api_keys))

    def _use_api_keys(self, keys: list[str]) -> None:
        if keys:  # or else the key from the node's environment stands
            self.access.set_keys(numbered_keys(keys))

    async def _reload_api_keys_periodically(self) -> None:
        # A Router that was still starting, or stalled, has missed the call from `leadout apply`.
        while True:
            await asyncio.sleep(_API_KEY_RELOAD_PERIOD_S)
            try:
                await self.reload_api_keys()
            except Exception as error:  # serving goes on without the head, with the keys that it has
                logger.warning("Could not read the API keys from the cluster's head: %r", error)


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """Build the Router, Target and Drafter deployments from the `args` of a Serve config.

    This runs once in the cluster, so every replica gets the same resolved config. It cannot see the rest
    of the file, so the options that it gives each deployment are defaults, which the file may replace.
    """
    config = _place_on_current_cluster(Config.parse(dict(args)))
    resolved = load_resolved_config(args) or ResolvedConfig.resolve(config.settings)
    resolved = replace(resolved, settings=resolved.settings.for_device(config.device))
    drafter_gpus = dedicated_drafter_gpus(config)

    drafters = None
    if "Drafter" in config.deployments:
        drafters = _deployment(config, "Drafter", Drafter).bind(resolved, drafter_gpus > 0)

    routing = {"request_router_class": CallersChoice, "request_routing_stats_period_s": 2}
    target = _deployment(config, "Target", Target, request_router_config=routing)
    targets = target.bind(resolved, drafters, drafter_gpus)

    # Without a surge, Serve stops a Router before it starts the next version.
    router = _deployment(config, "Router", serve.ingress()(RouterWithStoredKeys), max_surge_percent=100)
    return router.bind(resolved, targets, drafters)


def _place_on_current_cluster(config: Config) -> Config:
    cluster = Cluster.current()
    if config.device == "auto" and cluster.nodes:
        return cluster.place(config)
    # A config that names its device may have been rendered for nodes that have not joined yet.
    return place(config, cluster.num_gpus)


def _deployment(placed: Config, name: str, replica_class: Any, **overrides: Any) -> serve.Deployment:
    """Make a Serve deployment of a class, with the options that the placed config has under `name`."""
    options = dict(_DEFAULT_DEPLOYMENT_OPTIONS)
    for key, value in placed.deployments[name].items():
        if key not in _SET_ONLY_BY_THE_FILE:
            options[key] = value
    options.update(overrides)
    return serve.deployment(replica_class, **options)
