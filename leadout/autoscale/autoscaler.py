"""The application-level policy that Ray Serve calls. Serve adds its delays, and does the reconciling."""

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from leadout.autoscale.advisor import Advisor, TargetLoad
from leadout.autoscale.journal import Announcer, Journal

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

__all__ = ["Autoscaler", "TargetLoad"]

logger = logging.getLogger("ray.serve")


class Autoscaler:
    """Targets follow queue depth and KV pressure, and drafters follow the drafting demanded."""

    def __init__(self, max_gpus: float | None = None) -> None:
        if max_gpus is not None and not (type(max_gpus) in (int, float) and max_gpus > 0):
            raise ValueError(f"max_gpus must be a number above 0, not {max_gpus!r}")
        self._advisor, self._journal, self._announcer = Advisor(max_gpus or math.inf), Journal(), Announcer()
        self._failing = False

    def __call__(self, contexts: Mapping[Any, "AutoscalingContext"]) -> tuple[dict[Any, float], None]:
        try:
            proposals = self._proposals({each.deployment_name: each for each in contexts.values()})
        except Exception:  # raising would stall the whole application's updates
            if not self._failing:  # it is called ten times a second
                logger.exception("The autoscaler failed, and holds the replica counts until it recovers.")
            self._failing = True
            return {each: context.target_num_replicas for each, context in contexts.items()}, None
        self._failing = False
        return {each: proposals[context.deployment_name] for each, context in contexts.items()}, None

    def _proposals(self, contexts: Mapping[str, "AutoscalingContext"]) -> dict[str, float]:
        asks = self._advisor.advise(contexts)
        for change in self._journal.changes(contexts, asks):
            self._announcer.announce(contexts[change["deployment"]].app_name or "", change)
        return {name: self._advisor.proposal(contexts[name], ask) for name, ask in asks.items()}
