"""The Target deployment: an engine, and its line to a Drafter."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import AuthenticationError
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from leadout.autoscale.autoscaler import TargetLoad
from leadout.deployments.messages import HEARTBEAT_S, Acknowledgement, GenerateRequest, Refusal
from leadout.deployments.ranks import Ranks
from leadout.deployments.replicas import ask_all, replica_location, settle_in
from leadout.deployments.target.draft_client import RemoteDrafter
from leadout.deployments.target.engine_thread import EngineThread
from leadout.engine.engine import Engine
from leadout.engine.request import EngineOutput, Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.policy.admission import Arrival
from leadout.policy.costs import CostCurve
from leadout.policy.payoff import RecentStats

_SEARCH_PERIOD_S, _WATCH_PERIOD_S = 0.5, 3.0
_LONGEST_PAUSE_S = 1.0
_RECEIPT_LEAD_S = 0.25  # for a suspect's receipt to leave before the suspect can kill this process


class Target:
    def __init__(
        self, resolved: ResolvedConfig, drafters: DeploymentHandle | None, drafter_gpus: float
    ) -> None:
        settle_in()
        self._resolved, self._location, self._drafter_gpus = resolved, replica_location(), drafter_gpus
        self._drafter, self._ranks = RemoteDrafter(), Ranks()
        self._engine = Engine.load(resolved, self._drafter if drafters else None, self._ranks.load)
        self._thread, self._outlook = EngineThread(self._engine), self._engine.forecast()
        self._senders: Counter[str] = Counter()  # requests here, by Router
        self._one_suspect = asyncio.Lock()
        self._watcher = asyncio.create_task(self._follow(drafters)) if drafters else None

    async def generate(
        self, handover: GenerateRequest, ranking: object = None
    ) -> AsyncIterator[Acknowledgement | list[EngineOutput] | None]:
        if refusal := self._refusal(handover):
            yield Acknowledgement(self._location["replica"], refusal)
            return
        request, sender = self._admit(handover), Counter([handover.router])
        receipt = Acknowledgement(self._location["replica"], request.decision)
        self._senders += sender
        try:
            with ExitStack() as trial:
                if handover.suspect:
                    while not await _acquired(self._one_suspect):
                        yield None
                    trial.callback(self._one_suspect.release)
                    yield receipt
                    await asyncio.sleep(_RECEIPT_LEAD_S)
                with self._thread.running(request, partial(self._pause, handover)) as batches:
                    if not handover.suspect:
                        yield receipt
                    async for steps in batches:
                        if steps:
                            trial.close()
                        yield steps
        finally:
            self._senders -= sender

    async def status(self) -> dict[str, Any]:
        engine, running = self._engine, len(self._engine.scheduler.running)
        return self._location | {
            "ranks": self._ranks.locations(),
            "hung": self._thread.watchdog.hung,
            "running": running,
            "waiting": max(self._thread.depth - running, 0),
            "kv_pages_used": engine.pool.used,
            "kv_pages": engine.pool.size,
            "preemptions": engine.scheduler.preemptions,
            "drafter_connected": self._drafter.address is not None,
            **(engine.speculator.lately if engine.speculator else RecentStats()).figures(),
            "costs": _costs(engine),
        }

    async def record_routing_stats(self) -> dict[str, int]:
        """Serve calls this every few seconds, and passes the answer on to every Router."""
        self._outlook = self._engine.forecast()
        return dict(self._senders)

    async def record_autoscaling_stats(self) -> TargetLoad:
        depth, speculator = self._thread.depth, self._engine.speculator
        return TargetLoad(
            queue_depth=depth,
            drafting=min(speculator.demand, depth) if speculator else 0,
            kv_pressure=self._engine.scheduler.pressure,
            gpus=sum(len(rank["gpus"]) for rank in (self._location, *self._ranks.locations())),
            drafter_gpus=self._drafter_gpus,
        )

    async def check_health(self) -> None:
        await self._ranks.check_health()
        if self._thread.watchdog.hung:
            raise RuntimeError("The engine has hung.")
        if self._watcher and self._watcher.done():
            raise RuntimeError("The search for drafters has stopped.") from self._watcher.exception()

    def _refusal(self, handover: GenerateRequest) -> Refusal | None:
        request, resolved = handover.request, self._resolved
        too_long = len(request.prompt) + len(request.resumed) >= resolved.limits.context
        if handover.model != resolved.target_identity or too_long or self._thread.watchdog.hung:
            return "unfit"
        waiting = self._thread.depth - resolved.settings.max_num_seqs
        return "full" if handover.most_waiting is not None and waiting >= handover.most_waiting else None

    def _admit(self, handover: GenerateRequest) -> Request:
        """Within this replica's limits, which in a rolling restart may not be the Router's."""
        request, resolved = handover.request, self._resolved
        max_tokens = min(request.max_tokens, resolved.limits.context - len(request.prompt))
        known, left = len(request.prompt) + len(request.resumed), max_tokens - len(request.resumed)
        arrival = Arrival(self._thread.depth + 1, known, left, handover.block_size, self._outlook)
        policy = replace(handover.policy, largest_block=resolved.settings.largest_block)
        return replace(request, max_tokens=max_tokens, decision=policy.decide(arrival))

    def _pause(self, handover: GenerateRequest) -> float:
        """Seconds between the items of one stream."""
        streams = min(self._senders[handover.router], self._resolved.settings.max_num_seqs)
        return min(streams / handover.rate, _LONGEST_PAUSE_S)

    async def _follow(self, drafters: DeploymentHandle) -> None:
        """Targets spread over the drafters by rank, and hold no lease that would delay a scale-down."""
        while True:
            with suppress(OSError, EOFError, AuthenticationError):  # it has just gone, or stalled: look again
                offers = await ask_all(drafters, "address")
                addresses = sorted(
                    address for pair, address in offers if pair == self._resolved.pair_identity
                )
                rank = serve.get_replica_context().rank.rank
                mine = addresses[rank % len(addresses)] if addresses else None
                if mine != self._drafter.address:
                    await asyncio.to_thread(self._drafter.connect, mine)
                    if speculator := self._engine.speculator:
                        self._thread.between_steps(speculator.forget_what_was_read)
            await asyncio.sleep(_WATCH_PERIOD_S if self._drafter.address else _SEARCH_PERIOD_S)


async def _acquired(lock: asyncio.Lock) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(HEARTBEAT_S / 4):
            return await lock.acquire()
    return False


def _costs(engine: Engine) -> dict[str, Any]:
    speculator = engine.speculator
    verify, draft = engine.costs, speculator.drafter.costs if speculator else CostCurve.free()
    return {
        "verify": verify.points(),
        "draft": draft.points(),
        "verify_per_attended": verify.per_attended * verify.level,
        "draft_per_attended": draft.per_attended * draft.level,
        "draft_block_rows": draft.block_rows,
        "draft_delay": speculator.delay.seconds if speculator else 0.0,
        "acceptance": speculator.odds() if speculator else [],
    }
