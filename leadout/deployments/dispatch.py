"""Takes a request from the Router to a Target, deciding its block size from that Target's queue."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, cast

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator
from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from leadout.engine.request import Request, Step
from leadout.errors import UnavailableError
from leadout.policy.admission import Arrival, Outlook, Policy
from leadout.policy.routing import Ledger

_WAIT_FOR_A_TARGET_S = 120.0


class CallersChoice(RequestRouter):
    """Lets the caller rank the replicas. Serve's own choice splits a burst unevenly."""

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if pending_request is None:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True
        rank = pending_request.kwargs.get("rank")
        return [[replica] for replica in rank(candidate_replicas)] if rank else [candidate_replicas]


class Dispatcher:
    def __init__(self, targets: DeploymentHandle, policy: Policy) -> None:
        self.policy = policy
        self._targets = targets.options(method_name="generate", stream=True)
        self._ledger = Ledger()

    @asynccontextmanager
    async def send(
        self, request: Request, override: int | None
    ) -> AsyncIterator[tuple[Request, AsyncIterator[list[Step]]]]:
        """Yields the request as decided, and its steps. Leaving early cancels it, which frees its pages."""
        stats: dict[str, dict[str, Any]] = {}

        def rank(replicas: Sequence[RunningReplica]) -> list[RunningReplica]:
            by_id = {replica.replica_id.unique_id: replica for replica in replicas}
            stats.update((name, replica.routing_stats) for name, replica in by_id.items())
            return [by_id[name] for name in self._ledger.rank(request.id, by_id)]

        try:
            async with AsyncExitStack() as stack:
                stack.enter_context(self._ledger.open(request.id, request.prompt, request.cache_salt))
                async with asyncio.timeout(_WAIT_FOR_A_TARGET_S):
                    chosen = await stack.enter_async_context(self._targets.choose_replica(rank=rank))
                depth = self._ledger.settle(request.id, chosen.replica_id)
                outlook = Outlook(**stats[chosen.replica_id]) if stats.get(chosen.replica_id) else None
                arrival = Arrival(depth, len(request.prompt), request.max_tokens, override, outlook)
                decided = request.decided(self.policy.decide(arrival))
                steps = cast(DeploymentResponseGenerator[list[Step]], self._targets.dispatch(chosen, decided))
                stack.callback(steps.cancel)
                yield decided, steps
        except TimeoutError as error:
            raise UnavailableError("No target replica is available. Try again shortly.") from error
        except (RayError, RayServeException) as error:
            raise UnavailableError("The target replica failed while serving this request.") from error
