"""The application-level autoscaling policy. Serve calls it, adds its delays, and applies the counts."""

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from leadout.autoscale.advisor import Advisor, remove_delays
from leadout.autoscale.capacity import LatencyGoals
from leadout.autoscale.journal import ChangePublisher, Journal

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

logger = logging.getLogger("ray.serve")


class Autoscaler:
    """Scales targets by the work that arrives and that they hold, and drafters by what drafting gains.

    Its arguments are the application's `policy_kwargs`, which docs/scaling.md describes.
    """

    def __init__(
        self,
        max_gpus: float | None = None,
        ttft_goal_s: float | None = None,
        tpot_goal_s: float | None = None,
    ) -> None:
        _require_positive("max_gpus", max_gpus)
        _require_positive("ttft_goal_s", ttft_goal_s)
        _require_positive("tpot_goal_s", tpot_goal_s)
        self._advisor = Advisor(max_gpus or math.inf, LatencyGoals(ttft_goal_s, tpot_goal_s))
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


def _require_positive(key: str, value: object) -> None:
    """Raise a ValueError unless an optional setting is None or a number above 0."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{key} must be a number above 0, not {value!r}")
