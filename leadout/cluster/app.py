"""`leadout:build_app`, the import path that a Serve config names."""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from leadout.cluster.placement import gpu_shares, place
from leadout.config import engine_settings
from leadout.deployments.dispatch import CallersChoice
from leadout.deployments.drafter import Drafter
from leadout.deployments.router import Router
from leadout.deployments.target import Target
from leadout.engine.blueprint import Blueprint

DRAIN_LIMIT_S = 60

# Serve's defaults suit short requests. No autoscaling_config here: it would override `num_replicas`.
_FOR_LONG_STREAMS: dict[str, Any] = {
    "max_ongoing_requests": 4096,
    "graceful_shutdown_timeout_s": DRAIN_LIMIT_S,
    "graceful_shutdown_wait_loop_s": 0.5,
    "max_constructor_retry_count": 2,
    "logging_config": {"enable_access_log": False},
}


def build_app(args: Mapping[str, Any]) -> serve.Application:
    """Runs once in the cluster, so that every replica gets the same blueprint."""
    gpus = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else 0
    settings = place(engine_settings(args), gpus)
    blueprint, shares = Blueprint.draw_up(settings), gpu_shares(settings, gpus)
    has_own_card = shares.drafter == 1
    drafters = (
        _deploy(Drafter, shares.drafter).bind(blueprint, has_own_card) if settings.has_drafter_actor else None
    )
    routing = {"request_router_class": CallersChoice, "request_routing_stats_period_s": 2}
    targets = _deploy(Target, shares.target, request_router_config=routing).bind(
        blueprint, drafters, int(has_own_card)
    )
    return _deploy(serve.ingress()(Router), 0).bind(blueprint, targets, drafters)


def _deploy(replica: Any, gpus: float, **options: Any) -> serve.Deployment:
    # No CPUs are reserved: the actors use the same cores by turns, and a small machine has fewer than actors.
    resources = {"num_cpus": 0, "num_gpus": gpus}
    return serve.deployment(replica, ray_actor_options=resources, **_FOR_LONG_STREAMS, **options)
