"""Lets the caller of a deployment rank its replicas. Serve's own choice splits a burst unevenly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


@dataclass(frozen=True)
class Ranking:
    """Passed to a call as `ranking`. It stays in the caller's process, and the replica gets `()`."""

    best_first: Callable[[Sequence[RunningReplica]], list[RunningReplica]]

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class CallersChoice(RequestRouter):
    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        if ranking := pending_request.kwargs.get("ranking"):
            return [[replica] for replica in ranking.best_first(candidate_replicas)]
        return [candidate_replicas]
