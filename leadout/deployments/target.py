"""The Target deployment: an engine, and its line to a Drafter."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from multiprocessing import AuthenticationError
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from leadout.autoscale.autoscaler import TargetLoad
from leadout.deployments.draft_client import RemoteDrafter
from leadout.deployments.engine_thread import EngineThread
from leadout.deployments.ranks import Ranks
from leadout.deployments.replicas import ask_all, settle_in, whereabouts
from leadout.engine.blueprint import Blueprint
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Step

_SEARCH_PERIOD_S, _WATCH_PERIOD_S = 0.5, 3.0


class Target:
    def __init__(self, blueprint: Blueprint, drafters: DeploymentHandle | None, drafter_gpus: float) -> None:
        settle_in()
        self._whereabouts, self._drafter_gpus = whereabouts(), drafter_gpus
        self._drafter, self._ranks = RemoteDrafter(), Ranks()
        self._engine = Engine.load(blueprint, self._drafter if drafters else None, self._ranks.load)
        self._thread = EngineThread(self._engine)
        self._watcher = asyncio.create_task(self._follow(drafters)) if drafters else None

    async def generate(self, request: Request) -> AsyncIterator[list[Step]]:
        async with aclosing(self._thread.generate(request)) as steps:
            async for news in steps:
                yield news

    async def status(self) -> dict[str, Any]:
        engine, running = self._engine, len(self._engine.scheduler.running)
        return self._whereabouts | {
            "ranks": self._ranks.whereabouts(),
            "running": running,
            "waiting": max(self._thread.depth - running, 0),
            "kv_pages_used": engine.pool.used,
            "kv_pages": engine.pool.size,
            "preemptions": engine.scheduler.preemptions,
            "drafter_connected": self._drafter.address is not None,
            "costs": {
                "verify": engine.costs.points(),
                "draft": engine.speculator.drafter.costs.points() if engine.speculator else [],
            },
        }

    async def record_routing_stats(self) -> dict[str, Any]:
        """Serve passes this on to every Router."""
        outlook = self._engine.outlook()
        return outlook._asdict() if outlook else {}

    async def record_autoscaling_stats(self) -> TargetLoad:
        depth, speculator = self._thread.depth, self._engine.speculator
        return TargetLoad(
            queue_depth=depth,
            drafting=min(speculator.demand, depth) if speculator else 0,
            gpus=len(self._whereabouts["gpus"]),
            drafter_gpus=self._drafter_gpus,
        )

    async def check_health(self) -> None:
        await self._ranks.check_health()
        if self._watcher and self._watcher.done():
            raise RuntimeError("The search for drafters has stopped.") from self._watcher.exception()

    async def _follow(self, drafters: DeploymentHandle) -> None:
        """Targets spread over the drafters by rank, and hold no lease that would delay a scale-down."""
        while True:
            with suppress(OSError, EOFError, AuthenticationError):  # it has just gone, or stalled: look again
                addresses = sorted(await ask_all(drafters, "address"))
                rank = serve.get_replica_context().rank.rank
                mine = addresses[rank % len(addresses)] if addresses else None
                if mine != self._drafter.address:
                    await asyncio.to_thread(self._drafter.connect, mine)
            await asyncio.sleep(_WATCH_PERIOD_S if self._drafter.address else _SEARCH_PERIOD_S)
