"""The Drafter deployment: a pool of drafters that the Targets share."""

from typing import Any

import ray

from leadout.deployments.drafter.draft_server import DraftServer
from leadout.deployments.drafter_choice import DrafterInfo
from leadout.deployments.ranks import Ranks
from leadout.deployments.replicas import prepare_process, replica_location
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.loading import load_standalone_drafter


class Drafter:
    """One replica of the drafter. Targets find it through Serve, and then reach it over a socket."""

    def __init__(self, resolved: ResolvedConfig, has_own_device: bool) -> None:
        prepare_process()
        self._location = replica_location()
        self._pair_identity = resolved.pair_identity
        self._ranks = Ranks()
        self._drafter = load_standalone_drafter(resolved, self._ranks.load)
        self._server = DraftServer(self._drafter, ray.util.get_node_ip_address(), overlap=has_own_device)

    async def info(self) -> DrafterInfo:
        """What a Target needs to choose this replica and connect to it."""
        return DrafterInfo(self._pair_identity, self._server.address, self._server.targets)

    async def status(self) -> dict[str, Any]:
        """This replica's entry in /status."""
        return self._location | {
            "ranks": self._ranks.locations(),
            "targets": self._server.targets,
            "running": self._server.requests,
            "kv_pages_used": self._drafter.pages.pool.used,
            "kv_pages": self._drafter.pages.pool.size,
        }

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Report the load that Serve passes to the autoscaler."""
        return {"drafting": self._server.requests}

    async def check_health(self) -> None:
        """Raise if Serve should replace this replica."""
        await self._ranks.check_health()
        if not self._server.alive:
            raise RuntimeError("The draft server has stopped or hung.")
