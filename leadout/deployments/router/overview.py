"""The whole system as one Router sees it: the replicas, the scaling decisions, and every Router's counts."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ray import serve
from ray.serve.handle import DeploymentHandle

from leadout.api.metrics import Counts
from leadout.cluster_store import ClusterStore
from leadout.deployments.replicas import ask_all
from leadout.errors import UnavailableError

logger = logging.getLogger(__name__)
T = TypeVar("T")

_HEAD_TIMEOUT_S = 4.0
_NOT_RUNNING = {"STARTING": "starting", "STOPPING": "stopping"}


class Overview:
    def __init__(self, targets: DeploymentHandle, drafters: DeploymentHandle | None) -> None:
        context = serve.get_replica_context()
        self._application, self._router = context.app_name, context.replica_id.unique_id
        self._targets, self._drafters = targets, drafters
        self._counts, self._scaling = (
            ClusterStore(context.app_name, "metrics"),
            ClusterStore(context.app_name, "scaling"),
        )
        self._errands = ThreadPoolExecutor(1)  # so that a stalled head ties up one thread, and no more
        self._warm = False

    async def status(self) -> dict[str, Any]:
        targets, drafters, replicas, scaling = await asyncio.gather(
            ask_all(self._targets, "status"),
            ask_all(self._drafters, "status"),
            self._ask_head(self._replica_counts),
            self._ask_head(self._scaling.read),
        )
        changes = (scaling or {}).get("autoscaler", [])
        return {"targets": targets, "drafters": drafters, "replicas": replicas or {}, "scaling": changes}

    async def healthy(self) -> bool:
        def working(target: dict[str, Any]) -> bool:
            return not target["hung"]

        targets = [*filter(working, await ask_all(self._targets, "status", working if self._warm else None))]
        if targets and not self._warm:
            self._warm = (
                all(target["drafter_connected"] for target in targets) or not await self._drafter_due()
            )
        return bool(targets) and self._warm

    async def share(self, counts: Counts) -> None:
        await self._ask_head(lambda: self._counts.post(self._router, counts))

    async def pool(self, counts: Counts) -> list[Counts]:
        """Those of every Router, living or dead. Ours are posted first, so that no sum can ever fall."""
        await self.share(counts)
        if (notes := await self._ask_head(self._counts.read)) is None:
            raise UnavailableError("The cluster's head, which holds the counts, did not answer.")
        return [*notes.values()]

    async def _drafter_due(self) -> bool:
        """Whether a drafter is running or on its way, so that it is worth waiting to be connected."""
        states = (await self._ask_head(self._replica_counts) or {}).get("Drafter", {})
        return bool(states.get("starting") or states.get("running"))

    def _replica_counts(self) -> dict[str, dict[str, int]]:
        counts = {}
        for name, deployment in serve.status().applications[self._application].deployments.items():
            counts[name] = dict.fromkeys(("starting", "running", "stopping"), 0)
            for state, count in deployment.replica_states.items():
                counts[name][_NOT_RUNNING.get(state, "running")] += count
        return counts

    async def _ask_head(self, errand: Callable[[], T]) -> T | None:
        """Serving goes on without the head, so its failure is no error here."""
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._errands.submit(errand)), _HEAD_TIMEOUT_S)
        except Exception as error:
            logger.warning("The cluster's head did not answer: %r", error)
            return None
