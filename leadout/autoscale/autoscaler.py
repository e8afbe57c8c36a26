"""The application-level autoscaling policy. Serve calls it, adds its delays, and applies the counts."""

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from leadout.autoscale.advisor import Advisor, remove_delays
from leadout.autoscale.journal import ChangePublisher, Journal

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

logger = logging.getLogger("ray.serve")


class Autoscaler:
    """Scales targets by queue depth and KV pressure, and drafters by the requests that want drafting."""

    def __init__(self, max_gpus: float | None = None) -> None:
        if max_gpus is None:
            max_gpus = math.inf
        if not (type(max_gpus) in (int, float) and max_gpus > 0):
            raise ValueError(f"max_gpus must be a number above 0, not {max_gpus!r}")
        self._advisor = Advisor(max_gpus)
        self._journal = Journal()
        self._publisher = ChangePublisher()
        self._failing = False

    def __call__(self, contexts: Mapping[Any, "AutoscalingContext"]) -> tuple[dict[Any, float], None]:
        """Return a replica count for each deployment id, and no state for Serve to keep."""
        try:
            counts = self._counts_to_request(
                {context.deployment_name: context for context in contexts.values()}
            )
        except Exception:
            # Raising would stall the whole application's updates. Serve calls this up to ten times a second,
            # so only the first failure in a row is logged.
            if not self._failing:
                logger.exception("The autoscaler failed, and holds the replica counts until it recovers.")
            self._failing = True
            return {key: context.target_num_replicas for key, context in contexts.items()}, None
        self._failing = False
        return {key: counts[context.deployment_name] for key, context in contexts.items()}, None

    def _counts_to_request(self, contexts: Mapping[str, "AutoscalingContext"]) -> dict[str, float]:
        """Return the count to request for each deployment, by its name, and publish any change."""
        recommendations = self._advisor.advise(contexts)
        for change in self._journal.changes(contexts, recommendations):
            application = contexts[change["deployment"]].app_name or ""
            self._publisher.publish(application, change)

        counts = {}
        for name, recommendation in recommendations.items():
            if recommendation.skip_delay:
                remove_delays(contexts[name])
            counts[name] = self._advisor.count_to_request(contexts[name], recommendation.replicas)
        return counts
