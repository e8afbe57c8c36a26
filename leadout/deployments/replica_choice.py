"""Lets the caller of a deployment rank its replicas. Serve's own choice splits a burst unevenly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


@dataclass(frozen=True)
class Ranking:
    """A function that orders replicas, passed to a Serve call as its `ranking` argument."""

    best_first: Callable[[Sequence[RunningReplica]], list[RunningReplica]]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an empty tuple, because the function is of use only in the caller's process."""
        return tuple, ()


class CallersChoice(RequestRouter):
    """A Serve request router that tries replicas in the order of the call's `Ranking`, if it has one."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        # Without this, Serve would ask again at once while no replica takes the call.
        pending_request.routing_context.should_backoff = True
        ranking = pending_request.kwargs.get("ranking")
        if not ranking:
            return [candidate_replicas]
        return [[replica] for replica in ranking.best_first(candidate_replicas)]
