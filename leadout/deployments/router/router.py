"""The Router deployment: the HTTP API behind Serve, with a dispatcher as its backend."""

import asyncio
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from leadout.api.access import Access
from leadout.api.metrics import Counts
from leadout.api.routes import build_api
from leadout.api.service import ApiService
from leadout.config import router_settings
from leadout.deployments.drafter_store import DrafterStore
from leadout.deployments.listing import replica_metadata
from leadout.deployments.relay.server import RelayServer
from leadout.deployments.replicas import freeze_heap, listen_for_links, prepare_process, wait_for_drain
from leadout.deployments.router.dispatch import Dispatcher
from leadout.deployments.router.overview import Overview
from leadout.deployments.router.serve_transport import ServeTransport
from leadout.engine.resolved_config import ResolvedConfig

_PUBLISH_PERIOD_S = 1.0
_CONNECT_PERIOD_S = 0.5
_ABORT_MARGIN_S = 2.0  # before a draining Router is killed, for an error to reach each client


class Router:
    """One replica of the API server. It is also the API's `Monitor`."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        targets: DeploymentHandle,
        drafters: DeploymentHandle | None,
        trainer: DeploymentHandle | None = None,
    ) -> None:
        """Start to serve. The `trainer` is never called, but Serve builds only what is bound here."""
        prepare_process()
        self.access = Access()  # `cluster/app.py` gives it the keys before it serves
        self._resolved = resolved
        self._overview = Overview(targets, drafters)
        self._drafter_store = DrafterStore(serve.get_replica_context().app_name)
        self._dispatcher = Dispatcher(resolved, ServeTransport(targets))
        self._service = ApiService(resolved, self._dispatcher, self, self.access)
        self._api = build_api(self._service)
        self._relay = RelayServer(self._api)
        self._server = listen_for_links(self._relay.accept)
        self._background_tasks = [
            asyncio.create_task(self._connect_to_new_targets()),
            asyncio.create_task(self._publish_counts_periodically()),
            asyncio.create_task(self._abort_before_kill()),
        ]
        freeze_heap()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api

    async def __del__(self) -> None:
        """Let the relayed requests finish. Serve does not count them, but it waits for this."""
        if not hasattr(self, "_server"):  # it failed to start, or was still waiting for its files
            return
        await self._server.stop_listening()
        await self._relay.drain()
        await self._overview.publish_counts(self._service.metrics.counts())
        await asyncio.to_thread(self._service.tracer.flush)

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Publish the address at which proxies connect."""
        await self._server.starting
        return replica_metadata(self._server.address)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Report the open requests that Serve does not count."""
        return {"relayed_requests": float(self._relay.num_requests)}

    async def reconfigure(self, user_config: Any) -> None:
        """Apply the live settings. Serve calls this at the start, and whenever they change."""
        settings = router_settings(user_config)
        self._dispatcher.configure(settings)
        self.access.origins = settings.cors_origins
        self._service.recorder.settings = settings.record
        self._service.request_log.format = settings.log_format
        self._service.tracer.set_endpoint(settings.otlp_traces_endpoint)
        await asyncio.to_thread(self._drafter_store.post_control, settings)

    async def check_health(self) -> None:
        """Fail Serve's health check if a background task has crashed."""
        for task in self._background_tasks:
            if task.done():
                task.result()

    async def healthy(self) -> bool:
        return await self._overview.healthy(self._dispatcher.targets.seconds_since_heartbeat)

    async def status(self) -> dict[str, Any]:
        settings = self._resolved.settings
        speculation = None
        if self._resolved.method:
            speculation = {"method": self._resolved.method, "num_speculative_tokens": settings.largest_block}
        status: dict[str, Any] = {
            "model": settings.model_name,
            "policy": self._dispatcher.policy.name,
            "speculation": speculation,
            "waiting": self._dispatcher.num_unassigned,
        }
        status |= await self._overview.status()
        status["learning"] = await self._overview.learning(status) if settings.learn else None
        return status

    async def gather_counts(self, counts: Counts) -> list[Counts]:
        return await self._overview.gather_counts(counts)

    async def _connect_to_new_targets(self) -> None:
        """Connect before any request needs it, so that a Target's load and prefixes are known by then."""
        while True:
            self._dispatcher.targets.refresh()
            await asyncio.sleep(_CONNECT_PERIOD_S)

    async def _publish_counts_periodically(self) -> None:
        metrics = self._service.metrics
        while True:
            await metrics.changed.wait()
            metrics.changed.clear()
            await self._overview.publish_counts(metrics.counts())
            await asyncio.sleep(_PUBLISH_PERIOD_S)

    async def _abort_before_kill(self) -> None:
        """Wait for this replica to drain, and fail its remaining requests just before Serve kills it."""
        seconds_left = await wait_for_drain()
        await asyncio.sleep(seconds_left - _ABORT_MARGIN_S)
        self._dispatcher.abort_all()
