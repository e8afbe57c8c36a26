"""`leadout:build_app`, the import path that a Serve config names.

Serve runs it in a task of its own, which every replica waits for. So it imports torch only if it must.
"""

import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ray import serve

from leadout.cluster.capacity import Cluster
from leadout.cluster.placement import place
from leadout.cluster.resolved_config_store import (
    PickledConfig,
    ReplicaModels,
    load_resolved_config,
    store_deployed_fingerprint,
)
from leadout.cluster.resources import dedicated_gpus
from leadout.config import Config
from leadout.config.defaults import DEFAULT_DRAIN_LIMIT_S
from leadout.engine.config import EngineSettings
from leadout.engine.fingerprint import Part
from leadout.errors import HubUnavailableError

if TYPE_CHECKING:
    from leadout.engine.resolved_config import ResolvedConfig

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


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """Build the Router, Target, Drafter and Trainer deployments from the `args` of a Serve config.

    This runs once in the cluster, so every replica gets the same resolved config. It cannot see the rest
    of the file, so the options that it gives each deployment are defaults, which the file may replace.
    """
    config = _place_on_current_cluster(Config.parse(dict(args)))
    pickled = load_resolved_config(args) or PickledConfig.of(_resolve_once_the_hub_answers(config.settings))
    store_deployed_fingerprint(args, pickled.fingerprint)
    drafter_gpus = dedicated_gpus(config, "Drafter")
    trainer_gpus = dedicated_gpus(config, "Trainer")

    def models(*parts: Part) -> ReplicaModels:
        return ReplicaModels(pickled, config.device, parts)

    drafters = None
    if "Drafter" in config.deployments:
        drafters = _deployment(config, "Drafter").bind(models("drafter"), drafter_gpus > 0)

    target_parts: list[Part] = ["metadata", "weights"]
    if drafters is None or pickled.has_draft_network:  # whose projection runs in the Target
        target_parts.append("drafter")
    targets = _deployment(config, "Target").bind(models(*target_parts), drafters, drafter_gpus, trainer_gpus)

    trainer = None
    if "Trainer" in config.deployments:
        trainer = _deployment(config, "Trainer").bind(models())

    # Without a surge, Serve stops a Router before it starts the next version.
    router = _deployment(config, "Router", max_surge_percent=100)
    # It needs no weights, so it can still be replaced while the Targets serve ones that have left the disk.
    return router.bind(models("metadata"), targets, drafters, trainer)


def _resolve_once_the_hub_answers(settings: EngineSettings) -> "ResolvedConfig":
    """Resolve the models and fingerprint their files. Nobody submits the config again if this fails."""
    from leadout.cluster.replica_start import retry_pauses
    from leadout.engine.resolved_config import ResolvedConfig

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


def _deployment(placed: Config, name: str, **overrides: Any) -> serve.Deployment:
    """Make the Serve deployment `name`, with the options that the placed config has for it."""
    options = dict(_DEFAULT_DEPLOYMENT_OPTIONS)
    for key, value in placed.deployments[name].items():
        if key not in _SET_ONLY_BY_THE_FILE:
            options[key] = value
    options.update(overrides)
    # Serve's replicas accept an import path in place of a class, though the decorator's type does not say so.
    import_path: Any = f"leadout.cluster.replica_classes.{name}Replica"
    return serve.deployment(**options)(import_path)
