"""The Router deployment: it validates, tokenizes, dispatches, and turns the steps back into text."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable
from contextlib import closing
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from leadout.api.access import Access
from leadout.api.account import Account
from leadout.api.bodies import Generation
from leadout.api.metrics import Metrics
from leadout.config import router_settings
from leadout.deployments.replicas import prepare_process, wait_for_drain
from leadout.deployments.router.desk import Desk
from leadout.deployments.router.dispatch import Dispatcher
from leadout.deployments.router.exchange import Exchange, Gain
from leadout.deployments.router.overview import Overview
from leadout.deployments.router.recorder import Recorder
from leadout.deployments.router.responses import ResponseBuilder
from leadout.deployments.router.routes import build_routes
from leadout.deployments.router.serve_transport import ServeTransport
from leadout.engine.resolved_config import ResolvedConfig
from leadout.machine import API_KEY

_SHARING_PERIOD_S = 1.0
_LAST_WORDS_S = 2.0  # before the kill, for an error to reach each client


class Router:
    def __init__(
        self, resolved: ResolvedConfig, targets: DeploymentHandle, drafters: DeploymentHandle | None
    ):
        prepare_process()
        self.resolved, self.overview = resolved, Overview(targets, drafters)
        self.desk = Desk(resolved)
        self.access = Access([os.environ[API_KEY]] if os.environ.get(API_KEY) else [])
        router_id = serve.get_replica_context().replica_id.unique_id
        self._dispatcher = Dispatcher(resolved, ServeTransport(targets), router_id)
        self._metrics = Metrics(resolved.settings.model_name, resolved.settings.largest_block)
        self._counted, self._recorder = asyncio.Event(), Recorder(resolved.settings.model)
        self._chores = [asyncio.create_task(chore) for chore in (self._share_counts(), self._end_in_time())]

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self)

    async def __del__(self) -> None:
        await self.overview.publish_counts(self._metrics.counts())

    async def reconfigure(self, user_config: Any) -> None:
        self._dispatcher.configure(settings := router_settings(user_config))
        self.access.origins, self._recorder.settings = settings.cors_origins, settings.record

    async def check_health(self) -> None:
        for chore in self._chores:
            if chore.done():
                chore.result()

    async def answer(
        self, reading: Awaitable[Generation]
    ) -> AsyncGenerator[ResponseBuilder | dict[int, Gain], None]:
        """Yields the envelope as soon as targets have the request, and then what its choices gain."""
        with Account(self._metrics, self._counted.set) as account:
            body = await reading
            self.desk.require_model(body.model)
            params = body.sampling_params()
            self._dispatcher.require_room()
            envelope = await self.desk.prepare(body, params, account.id)
            with closing(Exchange(self._dispatcher, account, params.block_size)) as exchange:
                await exchange.begin(envelope.replies, self.resolved.settings.max_num_seqs)
                yield envelope
                async for unread in exchange.gains():
                    yield unread
            self._recorder.offer(body, envelope.replies[0])

    async def healthy(self) -> bool:
        return await self.overview.healthy(self._dispatcher.seconds_since_output)

    async def status(self) -> dict[str, Any]:
        method, largest = self.resolved.method, self.resolved.settings.largest_block
        return {
            "model": self.resolved.settings.model_name,
            "policy": self._dispatcher.policy.name,
            "speculation": {"method": method, "num_speculative_tokens": largest} if method else None,
            "waiting": self._dispatcher.num_unassigned,
        } | await self.overview.status()

    async def metrics(self) -> bytes:
        return self._metrics.render(
            *await asyncio.gather(self.overview.gather_counts(self._metrics.counts()), self.status())
        )

    async def _share_counts(self) -> None:
        while await self._counted.wait():
            self._counted.clear()
            await self.overview.publish_counts(self._metrics.counts())
            await asyncio.sleep(_SHARING_PERIOD_S)

    async def _end_in_time(self) -> None:
        await asyncio.sleep(await wait_for_drain() - _LAST_WORDS_S)
        self._dispatcher.abort_all()
