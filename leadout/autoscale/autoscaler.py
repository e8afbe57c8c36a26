"""The application-level policy that Ray Serve calls. Serve adds its delays, and does the reconciling."""

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict

from leadout.autoscale.counts import Pool, replica_counts

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

logger = logging.getLogger("ray.serve")


class TargetLoad(TypedDict):
    """What each Target reports. Serve averages it over `look_back_period_s`."""

    queue_depth: float
    drafting: float  # requests that want a drafter, whether or not there is one
    gpus: float  # whole cards that one more Target takes
    drafter_gpus: float  # and one more Drafter


class Autoscaler:
    """Targets follow queue depth, and drafters follow the drafting demanded."""

    def __init__(self, max_gpus: float | None = None) -> None:
        if max_gpus is not None and not (isinstance(max_gpus, int | float) and max_gpus > 0):
            raise ValueError(f"max_gpus must be a number above 0, not {max_gpus!r}")
        self._max_gpus = max_gpus or math.inf

    def __call__(self, contexts: Mapping[Any, "AutoscalingContext"]) -> tuple[dict[Any, int], None]:
        try:
            counts = self._counts({deployment.name: context for deployment, context in contexts.items()})
        except Exception:  # raising would stall the whole application's updates
            logger.exception("The autoscaler failed, and holds the replica counts.")
            counts = {}
        return {
            each: counts.get(each.name, context.target_num_replicas) for each, context in contexts.items()
        }, None

    def _counts(self, contexts: Mapping[str, "AutoscalingContext"]) -> dict[str, int]:
        counts = {
            name: _pool(context, context.total_num_requests).count() for name, context in contexts.items()
        }
        target, drafter = contexts.get("Target"), contexts.get("Drafter")
        if target is None:
            # Serve hides the load of a Target with `num_replicas`, and none could call back a last drafter.
            if drafter:
                counts["Drafter"] = max(1, _pool(drafter, _total(drafter, "drafting")).count())
            return counts
        depth = _total(target, "queue_depth")
        queued = target.total_queued_requests or 0
        targets = _pool(target, None if depth is None else depth + queued, _each(target, "gpus"))
        drafters = (
            _pool(drafter, _total(target, "drafting"), _each(target, "drafter_gpus")) if drafter else None
        )
        counts["Target"], counts["Drafter"] = replica_counts(targets, drafters, self._max_gpus)
        return counts


def _pool(context: "AutoscalingContext", demand: float | None, gpus: float = 0.0) -> Pool:
    assert context.config is not None
    return Pool(
        wanted=context.target_num_replicas,
        least=context.capacity_adjusted_min_replicas,
        most=context.capacity_adjusted_max_replicas,
        capacity=context.config.get_target_ongoing_requests(),
        demand=demand,
        gpus=gpus,
    )


def _reports(context: "AutoscalingContext", metric: str) -> Mapping[Any, float]:
    return (context.aggregated_metrics or {}).get(metric, {})


def _total(context: "AutoscalingContext", metric: str) -> float | None:
    """Unknown until every running replica has reported: silence is not calm."""
    reports = _reports(context, metric)
    if not reports or any(replica not in reports for replica in context.running_replicas):
        return None
    return sum(reports[replica] for replica in context.running_replicas)


def _each(context: "AutoscalingContext", metric: str) -> float:
    return round(max(_reports(context, metric).values(), default=0.0), 3)
