"""`leadout:build_app`, the import path that a Serve config names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray import serve

from leadout.cluster.capacity import Cluster
from leadout.cluster.notes import adopt_key, find_blueprint
from leadout.cluster.placement import drafter_cards, place
from leadout.config import Config
from leadout.config.tree import DRAIN_LIMIT_S
from leadout.deployments.drafter.drafter import Drafter
from leadout.deployments.replica_choice import CallersChoice
from leadout.deployments.router.router import Router
from leadout.deployments.target.target import Target
from leadout.engine.resolved_config import ResolvedConfig

# Serve's defaults suit short requests.
_FOR_LONG_STREAMS: dict[str, Any] = {
    "max_ongoing_requests": 4096,
    "graceful_shutdown_timeout_s": DRAIN_LIMIT_S,
    "graceful_shutdown_wait_loop_s": 0.5,
    # Three checks in a row must fail, so a replica goes after half a minute of silence.
    "health_check_period_s": 3,
    "health_check_timeout_s": 10,
    "max_constructor_retry_count": 2,
    "logging_config": {"enable_access_log": False},
}
_LEFT_TO_THE_FILE = ("autoscaling_config", "user_config")  # in code, the first would override `num_replicas`


class KeyedRouter(Router):
    def __init__(self, *args: Any) -> None:
        adopt_key()
        super().__init__(*args)


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """Runs once in the cluster, so that every replica gets the same blueprint.

    It sees only `args`, and gives each deployment the options that the rest of the file may replace.
    """
    config, cluster = Config.parse(dict(args)), Cluster.joined()
    # A config that names its device may have been rendered for nodes that are still on their way.
    config = cluster.fit(config) if config.device == "auto" and cluster.nodes else place(config, cluster.gpus)
    resolved, cards = find_blueprint(args) or ResolvedConfig.resolve(config.settings), drafter_cards(config)
    resolved = replace(resolved, settings=resolved.settings.for_device(config.device))

    def deploy(name: str, replica: Any, **options: Any) -> serve.Deployment:
        placed = {
            key: value for key, value in config.deployments[name].items() if key not in _LEFT_TO_THE_FILE
        }
        return serve.deployment(replica, **_FOR_LONG_STREAMS | placed | options)

    drafters = (
        deploy("Drafter", Drafter).bind(resolved, cards > 0) if "Drafter" in config.deployments else None
    )
    routing = {"request_router_class": CallersChoice, "request_routing_stats_period_s": 2}
    targets = deploy("Target", Target, request_router_config=routing).bind(resolved, drafters, cards)
    # By default Serve stops a replica before it starts the next version.
    router = deploy("Router", serve.ingress()(KeyedRouter), max_surge_percent=100)
    return router.bind(resolved, targets, drafters)
