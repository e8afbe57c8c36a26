"""The Trainer deployment: a `LearningService` behind Serve, which the Targets find in the cluster store."""

import asyncio
from contextlib import suppress
from typing import Any

import ray
from ray import serve

from leadout.deployments.drafter_store import DrafterStore, TrainerListing
from leadout.deployments.replicas import listen_for_links, prepare_process, replica_location
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS
from leadout.deployments.trainer.target_links import TargetLinks
from leadout.engine.resolved_config import ResolvedConfig
from leadout.learning.service import LearningService
from leadout.learning.versions import lineage_of

_POLL_PERIOD_S = 1.0
_MAINTENANCE_PERIOD_S = 2.0


class Trainer:
    """The one replica that learns. Its start touches no disk and no GPU, so it cannot fail a deployment."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        prepare_process()
        self._location = replica_location()
        self._store = DrafterStore(serve.get_replica_context().app_name)
        has_own_device = ray.get_runtime_context().get_assigned_resources().get("GPU") == 1
        self._service = LearningService(resolved, has_own_device)
        self._links = TargetLinks(self._service, self._location["node"], DEFAULT_TIMEOUTS)
        self._server = listen_for_links(self._links.accept)
        self._store.post_trainer(TrainerListing(self._server.address, lineage_of(resolved)))
        self._service.start()
        self._background_tasks = [
            asyncio.create_task(self._links.store_replies()),
            asyncio.create_task(self._exchange_with_store()),
            asyncio.create_task(self._maintain_periodically()),
        ]

    async def __del__(self) -> None:
        """Leave the folder in good order, so that the next Trainer does not take this one for dead."""
        if not hasattr(self, "_background_tasks"):  # it failed to start
            return
        for task in self._background_tasks:
            task.cancel()
        await asyncio.to_thread(self._service.close)

    async def check_health(self) -> None:
        """Fail Serve's health check if a background task has crashed."""
        for task in self._background_tasks:
            if task.done() and not task.cancelled():
                task.result()

    async def _exchange_with_store(self) -> None:
        """Follow the operator's control, and post the report whenever it has changed."""
        posted: dict[str, Any] = {}
        while True:
            # Learning goes on without the cluster's head, as it was last told to.
            with suppress(Exception):
                control = await asyncio.to_thread(self._store.read_control)
                if control:
                    self._links.set_control(control.learning)
                report = await asyncio.to_thread(self._service.report) | {"trainer": self._location}
                if report != posted:
                    await asyncio.to_thread(self._store.post_report, report)
                    posted = report
            await asyncio.sleep(_POLL_PERIOD_S)

    async def _maintain_periodically(self) -> None:
        while True:
            await asyncio.to_thread(self._service.maintain)
            await asyncio.sleep(_MAINTENANCE_PERIOD_S)
