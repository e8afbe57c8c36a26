"""The Drafter deployment: a pool of drafters that the Targets share."""

import asyncio
from typing import Any

import ray
from ray import serve

from leadout.deployments.drafter.ahead_server import AheadServer
from leadout.deployments.drafter.draft_server import DraftServer
from leadout.deployments.drafter.socket_server import SocketServer
from leadout.deployments.drafter_choice import DrafterInfo, works_ahead
from leadout.deployments.drafter_store import DrafterStore
from leadout.deployments.ranks import Ranks
from leadout.deployments.replicas import freeze_heap, prepare_process, replica_location
from leadout.deployments.weight_follower import WeightFollower, WeightState
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.loading import load_ahead_drafter, load_standalone_drafter


class Drafter:
    """One replica of the drafter. Targets find it through Serve, and then reach it over a socket."""

    def __init__(self, resolved: ResolvedConfig, has_own_device: bool) -> None:
        prepare_process()
        self._location = replica_location()
        self._pair_identity = resolved.pair_identity
        self._ranks = Ranks()
        self._works_ahead = works_ahead(resolved, has_own_device)
        host = ray.util.get_node_ip_address()
        self._server: SocketServer
        if self._works_ahead:
            ahead_drafter = load_ahead_drafter(resolved, self._ranks.load)
            runner = ahead_drafter.runner
            self._server = AheadServer(ahead_drafter, host)
        else:
            drafter = load_standalone_drafter(resolved, self._ranks.load)
            runner = drafter.runner
            self._server = DraftServer(drafter, host)
        self._follower = WeightFollower(resolved, runner, self._server.update_weights)
        store = DrafterStore(serve.get_replica_context().app_name)
        self._following = asyncio.create_task(self._follower.run(store))
        freeze_heap()

    async def info(self) -> DrafterInfo:
        """What a Target needs to choose this replica and connect to it."""
        server = self._server
        weights = self._follower.state
        return DrafterInfo(
            self._pair_identity,
            server.address,
            server.targets,
            self._works_ahead,
            weights.id,
            weights.version,
        )

    async def weight_state(self) -> WeightState:
        """Which of the drafter's weights this replica holds."""
        return self._follower.state

    async def status(self) -> dict[str, Any]:
        """This replica's entry in /status."""
        return self._location | {
            "ranks": self._ranks.locations(),
            "targets": self._server.targets,
            "running": self._server.requests,
            "kv_pages_used": self._server.pages_used,
            "kv_pages": self._server.pool.size,
            "drafter_version": self._follower.state.version,
        }

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Report the load that Serve passes to the autoscaler."""
        return {"drafting": self._server.requests}

    async def check_health(self) -> None:
        """Raise if Serve should replace this replica."""
        await self._ranks.check_health()
        if self._following.done():
            self._following.result()
        if not self._server.alive:
            raise RuntimeError("The draft server has stopped or hung.")
