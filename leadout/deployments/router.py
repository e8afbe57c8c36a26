"""The Router deployment: it validates, tokenizes, dispatches, and turns the steps back into text."""

import asyncio
import time
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from leadout.config import router_settings
from leadout.deployments.bodies import Body
from leadout.deployments.dispatch import Dispatcher
from leadout.deployments.metrics import Metrics
from leadout.deployments.replicas import ask_all, settle_in
from leadout.deployments.routes import build_routes
from leadout.engine.blueprint import Blueprint
from leadout.engine.reply import Reply
from leadout.errors import UnknownModelError


class Router:
    def __init__(self, blueprint: Blueprint, targets: DeploymentHandle, drafters: DeploymentHandle | None):
        settle_in()
        self.blueprint, self._targets, self._drafters = blueprint, targets, drafters
        self._tokenizer = blueprint.target.tokenizer()
        self._dispatcher = Dispatcher(targets, blueprint.settings.policy())
        self._metrics = Metrics(blueprint.settings.model_name)
        self._warm = False

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_routes(self)

    async def reconfigure(self, user_config: Any) -> None:
        settings = router_settings(user_config)
        self._dispatcher.policy = self.blueprint.settings.policy(settings.policy, settings.table)

    async def answer(self, body: Body) -> AsyncGenerator[Reply | str, None]:
        """Yields the reply as soon as a target has the request, and then each new piece of its text."""
        arrived, params = time.monotonic(), body.sampling_params()
        if body.model not in (None, self.blueprint.settings.model_name):
            raise UnknownModelError(
                f"This server serves {self.blueprint.settings.model_name}, not {body.model}.", "model"
            )
        prompt = await asyncio.to_thread(body.prompt_tokens, self._tokenizer)
        request = self.blueprint.limits.admit(prompt, params, body.prompt_param)
        async with self._dispatcher.send(request, params.block_size) as (request, batches):
            yield (reply := Reply(request, params, self._tokenizer, self.blueprint.method))
            async for steps in batches:
                text = ""
                for step in steps:
                    before = len(reply.tokens)
                    text += reply.add(step)
                    self._metrics.count_step(reply, len(reply.tokens) - before, step.drafted, arrived)
                    if reply.finish_reason:
                        break
                if text:
                    yield text
                if reply.finish_reason:
                    return

    async def status(self) -> dict[str, Any]:
        targets, drafters = await asyncio.gather(
            ask_all(self._targets, "status"), ask_all(self._drafters, "status")
        )
        method, largest = self.blueprint.method, self.blueprint.settings.largest_block
        return {
            "model": self.blueprint.settings.model_name,
            "policy": self._dispatcher.policy.name,
            "speculation": {"method": method, "num_speculative_tokens": largest} if method else None,
            "targets": targets,
            "drafters": drafters,
        }

    async def healthy(self) -> bool:
        targets = await ask_all(self._targets, "status")
        if targets and not self._warm:
            self._warm = (
                all(target["drafter_connected"] for target in targets) or not await self._drafter_due()
            )
        return bool(targets) and self._warm

    async def metrics(self) -> bytes:
        return self._metrics.render(await ask_all(self._targets, "status"))

    async def _drafter_due(self) -> bool:
        """Whether a drafter is running or on its way, so that it is worth waiting to be connected."""
        applications = (await asyncio.to_thread(serve.status)).applications
        pool = applications[serve.get_replica_context().app_name].deployments.get("Drafter")
        return pool is not None and (pool.status == "UPDATING" or any(pool.replica_states.values()))
