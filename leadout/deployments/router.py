"""The Router deployment: it validates, tokenizes, dispatches, and turns the steps back into text."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, cast

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from leadout.config import router_settings
from leadout.deployments.account import Account
from leadout.deployments.bodies import Body
from leadout.deployments.dispatch import Dispatcher
from leadout.deployments.metrics import Metrics
from leadout.deployments.overview import Overview
from leadout.deployments.replicas import drain_notice, settle_in
from leadout.deployments.responses import Envelope
from leadout.deployments.routes import build_routes
from leadout.engine.blueprint import Blueprint
from leadout.engine.reply import Reply
from leadout.engine.request import Request, SamplingParams, Step
from leadout.errors import UnknownModelError
from leadout.policy.admission import Decision

_SHARING_PERIOD_S = 1.0
_LAST_WORDS_S = 2.0  # before the kill, for an error to reach each client


class Router:
    def __init__(self, blueprint: Blueprint, targets: DeploymentHandle, drafters: DeploymentHandle | None):
        settle_in()
        self.blueprint, self.overview = blueprint, Overview(targets, drafters)
        self._tokenizer = blueprint.target.tokenizer()
        self._dispatcher = Dispatcher(blueprint, targets, serve.get_replica_context().replica_id.unique_id)
        self._metrics = Metrics(blueprint.settings.model_name, blueprint.settings.largest_block)
        self._counted = asyncio.Event()
        self._chores = [asyncio.create_task(chore) for chore in (self._share_counts(), self._end_in_time())]

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self)

    async def __del__(self) -> None:
        await self.overview.share(self._metrics.counts())

    async def reconfigure(self, user_config: Any) -> None:
        self._dispatcher.configure(router_settings(user_config))

    async def check_health(self) -> None:
        for chore in self._chores:
            if chore.done():
                chore.result()

    async def answer(self, reading: Awaitable[Body]) -> AsyncGenerator[Envelope | str, None]:
        """Yields the envelope as soon as a target has the request, and then each new piece of its text."""
        with Account(self._metrics, self._counted.set) as account:
            body = await reading
            params = body.sampling_params()
            request = replace(await self._prepare(body, params), id=account.id)
            async with aclosing(self._dispatcher.relay(request, params.block_size)) as relayed:
                decided = request.decided(cast(Decision, await anext(relayed)))
                account.note_admission(
                    reply := Reply(decided, params, self._tokenizer, self.blueprint.method)
                )
                yield Envelope(body, self.blueprint.settings.model_name, reply)
                while not reply.finish_reason:
                    if isinstance(news := await anext(relayed), Decision):
                        account.note_failover()
                    elif text := _extend(reply, news, account):
                        yield text

    async def status(self) -> dict[str, Any]:
        method, largest = self.blueprint.method, self.blueprint.settings.largest_block
        return {
            "model": self.blueprint.settings.model_name,
            "policy": self._dispatcher.policy.name,
            "speculation": {"method": method, "num_speculative_tokens": largest} if method else None,
            "waiting": self._dispatcher.homeless,
        } | await self.overview.status()

    async def metrics(self) -> bytes:
        return self._metrics.render(
            *await asyncio.gather(self.overview.pool(self._metrics.counts()), self.status())
        )

    async def _prepare(self, body: Body, params: SamplingParams) -> Request:
        if body.model not in (None, self.blueprint.settings.model_name):
            raise UnknownModelError(
                f"This server serves {self.blueprint.settings.model_name}, not {body.model}.", "model"
            )
        self._dispatcher.require_room()
        prompt = await asyncio.to_thread(body.prompt_tokens, self._tokenizer)
        return self.blueprint.limits.admit(prompt, params, body.prompt_param)

    async def _share_counts(self) -> None:
        while await self._counted.wait():
            self._counted.clear()
            await self.overview.share(self._metrics.counts())
            await asyncio.sleep(_SHARING_PERIOD_S)

    async def _end_in_time(self) -> None:
        await asyncio.sleep(await drain_notice() - _LAST_WORDS_S)
        self._dispatcher.deadlines.close()


def _extend(reply: Reply, steps: list[Step], account: Account) -> str:
    text = ""
    for step in steps:
        if not reply.finish_reason:
            text += reply.add(step).content
            account.note_step(reply, step)
    return text
