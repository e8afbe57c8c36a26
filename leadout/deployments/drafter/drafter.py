"""The Drafter deployment: a pool of drafters that the Targets share."""

from typing import Any

import ray

from leadout.deployments.drafter.draft_server import DraftServer
from leadout.deployments.ranks import Ranks
from leadout.deployments.replicas import replica_location, settle_in
from leadout.deployments.wire import Address
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.loading import load_model_drafter


class Drafter:
    def __init__(self, resolved: ResolvedConfig, has_own_device: bool) -> None:
        settle_in()
        self._location, self._ranks, self._pair = replica_location(), Ranks(), resolved.pair_identity
        self._model = load_model_drafter(resolved, self._ranks.load)
        self._server = DraftServer(self._model, ray.util.get_node_ip_address(), overlap=has_own_device)

    async def address(self) -> tuple[object, Address]:
        return self._pair, self._server.address

    async def status(self) -> dict[str, Any]:
        return self._location | {
            "ranks": self._ranks.locations(),
            "targets": self._server.targets,
            "running": self._server.requests,
            "kv_pages_used": self._model.pool.used,
            "kv_pages": self._model.pool.size,
        }

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"drafting": self._server.requests}

    async def check_health(self) -> None:
        await self._ranks.check_health()
        if not self._server.alive:
            raise RuntimeError("The draft server has stopped or hung.")
