"""Each change of a replica count as Serve really applies it, with its reason."""

import logging
from collections import deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from leadout.autoscale.counts import ReplicaAsk

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

logger = logging.getLogger("ray.serve")

_CHANGES_KEPT = 20

Change = dict[str, Any]  # not a TypedDict, which cannot be pickled by value as Serve does with all of this


class Journal:
    """A change shows one tick after the ask that caused it."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[int, ReplicaAsk | None]] = {}

    def changes(
        self, contexts: Mapping[str, "AutoscalingContext"], asks: Mapping[str, ReplicaAsk]
    ) -> list[Change]:
        changes: list[Change] = []
        for name, context in contexts.items():
            new = context.target_num_replicas
            old, ask = self._last.get(name, (new, None))
            if new != old:
                time, reason = context.current_time or 0.0, _reason(context, old, ask)
                changes.append({"time": time, "deployment": name, "from": old, "to": new, "reason": reason})
            self._last[name] = new, asks.get(name)
        return changes


def _reason(context: "AutoscalingContext", old: int, ask: ReplicaAsk | None) -> str:
    least, most = context.capacity_adjusted_min_replicas, context.capacity_adjusted_max_replicas
    if not least <= old <= most:
        return f"its bounds are now {least} to {most}"
    if ask and (ask.replicas - old) * (context.target_num_replicas - old) > 0:
        return ask.reason
    return "a request called for it" if old == 0 else "set by Serve"


class Announcer:
    """Logs changes, and posts the latest for `/status` from a thread, so that the controller never waits."""

    def __init__(self) -> None:
        self._unposted: deque[Change] = deque(maxlen=_CHANGES_KEPT)  # the thread's alone
        self._thread = ThreadPoolExecutor(1, "leadout-scaling")

    def announce(self, application: str, change: Change) -> None:
        logger.info("%(deployment)s goes from %(from)d to %(to)d replicas: %(reason)s.", change)
        self._thread.submit(self._post, application, change)

    def _post(self, application: str, change: Change) -> None:
        """Adds to the board's own list, which outlives a redeploy or a restart of the controller."""
        self._unposted.append(change)
        try:
            from leadout.cluster_store import (
                ClusterStore,  # it loads Ray, which checking a policy's settings need not
            )

            board = ClusterStore(application, "scaling")
            changes = [*board.read().get("autoscaler", []), *self._unposted]
            board.post("autoscaler", changes[-_CHANGES_KEPT:])
        except Exception:
            logger.exception("A change of replicas could not be posted. It will go with the next.")
        else:
            self._unposted.clear()
