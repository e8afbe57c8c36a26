"""Records each change of a replica count as Serve really applies it, with its reason."""

import logging
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from leadout.autoscale.counts import Recommendation

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

logger = logging.getLogger("ray.serve")

_MAX_CHANGES = 20

# With "time", "deployment", "from", "to" and "reason". A TypedDict cannot be pickled by value.
Change = dict[str, Any]


class Journal:
    """Finds the changes that Serve has applied. Each shows one tick after the recommendation behind it."""

    def __init__(self) -> None:
        self._previous_counts: dict[str, int] = {}
        self._previous_recommendations: dict[str, Recommendation] = {}

    def changes(
        self, contexts: Mapping[str, "AutoscalingContext"], recommendations: Mapping[str, Recommendation]
    ) -> list[Change]:
        """Return the changes since the last tick, and remember this tick's recommendations."""
        changes: list[Change] = []
        for name, context in contexts.items():
            count = context.target_num_replicas
            previous = self._previous_counts.get(name, count)
            self._previous_counts[name] = count
            if count == previous:
                continue
            changes.append(
                {
                    "time": context.current_time or 0.0,
                    "deployment": name,
                    "from": previous,
                    "to": count,
                    "reason": _reason(context, previous, self._previous_recommendations.get(name)),
                }
            )
        self._previous_recommendations = dict(recommendations)
        return changes


def _reason(context: "AutoscalingContext", previous: int, recommendation: Recommendation | None) -> str:
    """Explain why a deployment's count is no longer `previous`."""
    min_replicas = context.capacity_adjusted_min_replicas
    max_replicas = context.capacity_adjusted_max_replicas
    if not min_replicas <= previous <= max_replicas:
        return f"its bounds are now {min_replicas} to {max_replicas}"
    if recommendation is not None:
        same_direction = (recommendation.replicas - previous) * (context.target_num_replicas - previous) > 0
        if same_direction:
            return recommendation.reason
    if previous == 0:
        return "a request called for it"
    return "set by Serve"


class ChangePublisher:
    """Logs changes, and stores the latest for /status from a thread, so that the controller never waits."""

    def __init__(self) -> None:
        self._unstored: deque[Change] = deque(maxlen=_MAX_CHANGES)  # only the thread touches it
        self._thread = ThreadPoolExecutor(1, "leadout-scaling")

    def publish(self, application: str, change: Change) -> None:
        logger.info("%(deployment)s goes from %(from)d to %(to)d replicas: %(reason)s.", change)
        self._thread.submit(self._store, application, change)

    def _store(self, application: str, change: Change) -> None:
        """Append to the list in the cluster store, which outlives a redeploy or a controller's restart."""
        self._unstored.append(change)
        try:
            # Imported late because it loads Ray, which checking the policy's settings must not.
            from leadout.cluster_store import ClusterStore

            store = ClusterStore(application, "scaling")
            changes = [*store.read().get("autoscaler", []), *self._unstored]
            store.post("autoscaler", changes[-_MAX_CHANGES:])
        except Exception:
            logger.exception("A change of replicas could not be stored. It will go with the next.")
        else:
            self._unstored.clear()
