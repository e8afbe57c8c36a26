"""The Target deployment: an engine behind Serve, and its connections to a Drafter and the Trainer."""

import asyncio
import random
import time
from contextlib import suppress
from multiprocessing import AuthenticationError
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from leadout.deployments.broadcast import broadcast
from leadout.deployments.drafter_choice import DrafterInfo, choose_drafter, works_ahead
from leadout.deployments.drafter_store import DrafterStore
from leadout.deployments.listing import replica_metadata
from leadout.deployments.ranks import Ranks
from leadout.deployments.replicas import freeze_heap, listen_for_links, prepare_process, replica_location
from leadout.deployments.target.ahead_client import SocketAheadClient
from leadout.deployments.target.draft_client import SocketDraftClient
from leadout.deployments.target.engine_thread import EngineThread
from leadout.deployments.target.load_report import report_load
from leadout.deployments.target.request_handler import RequestHandler
from leadout.deployments.target.trainer_feed import TrainerFeed
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS, Timeouts
from leadout.deployments.trainer_messages import ServiceReport
from leadout.deployments.watchdog import Watchdog
from leadout.deployments.weight_follower import POLL_PERIOD_S, WeightFollower, WeightState
from leadout.engine.drafter_design import LEARNING_CONTEXT
from leadout.engine.engine import Engine
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.weight_update import WeightUpdate
from leadout.learning.versions import lineage_of
from leadout.policy import cost_profile
from leadout.policy.costs import CostCurve
from leadout.policy.payoff import RecentStats

_FORECAST_PERIOD_S = 2.0


class Target:
    """One replica of the target model. `drafters` is None if its drafter is inline, or it has none."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        drafters: DeploymentHandle | None,
        drafter_gpus: float,
        trainer_gpus: float = 0,
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        prepare_process()
        self._resolved = resolved
        self._drafter_gpus = drafter_gpus
        self._trainer_gpus = trainer_gpus
        self._timeouts = timeouts
        self._location = replica_location()
        self._ranks = Ranks()
        self._drafter_works_ahead = works_ahead(resolved, has_own_device=drafter_gpus > 0)
        self._drafter = SocketAheadClient() if self._drafter_works_ahead else SocketDraftClient()
        client = self._drafter if drafters else None
        feed = TrainerFeed(self._location["node"], timeouts) if resolved.settings.learn else None
        observer = feed.collector if feed else None
        self._engine = Engine.load(resolved, client, self._ranks.load, observer=observer)

        self._thread = EngineThread(self._engine, Watchdog(timeouts.hang_grace_s))
        self._handler = RequestHandler(resolved, self._thread, timeouts)
        self._handler.forecast = self._engine.forecast()
        self._server = listen_for_links(self._handler.accept)
        self._background_tasks = [
            asyncio.create_task(self._handler.watch_engine()),
            asyncio.create_task(self._update_forecast_periodically()),
        ]
        store = DrafterStore(serve.get_replica_context().app_name)
        # Of a draft model in a Drafter actor, this process holds nothing, and knows only what that says.
        self._follower: WeightFollower | None = None
        self._remote_weights = WeightState(None, None, {})
        if resolved.drafter and (drafters is None or resolved.draft_network):
            self._follower = WeightFollower(resolved, self._engine.target, self._install_weights)
            self._background_tasks.append(asyncio.create_task(self._follower.run(store)))
        if feed:
            self._thread.on_busy_changed = feed.set_busy
            self._background_tasks.append(asyncio.create_task(feed.send_replies()))
            self._background_tasks.append(asyncio.create_task(self._report_to_trainer(feed, store)))
        freeze_heap()

        self._drafter_search: asyncio.Task[None] | None = None
        if drafters:
            self._drafter_search = asyncio.create_task(self._stay_connected(drafters))

    async def __del__(self) -> None:
        """Let the open requests finish. Serve does not count them, but it waits for this."""
        if hasattr(self, "_handler"):  # which a replica that failed to start lacks
            await self._handler.drain()

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Publish the address at which Routers connect."""
        await self._server.starting
        return replica_metadata(self._server.address)

    async def ping(self) -> None:
        """Do nothing. A request that has no Target waits in this call, where Serve's autoscaling sees it."""

    async def status(self) -> dict[str, Any]:
        """This replica's entry in /status."""
        engine = self._engine
        num_running = len(engine.scheduler.running)
        recent = engine.speculator.stats.recent if engine.speculator else RecentStats()
        return self._location | {
            "ranks": self._ranks.locations(),
            "hung": self._thread.hung,
            "running": num_running,
            "waiting": max(self._thread.depth - num_running, 0),
            "kv_pages_used": engine.pool.used,
            "kv_pages": engine.pool.size,
            "preemptions": engine.scheduler.preemptions,
            "drafter_connected": self._drafter.address is not None,
            "drafter_version": self._weights.version,
            **recent.figures(),
            "costs": _costs(engine, self._drafter.costs if self._drafter_works_ahead else None),
        }

    async def weight_state(self) -> WeightState | None:
        """Which of the drafter's weights this replica holds, or None if it holds no part of the drafter."""
        return self._follower.state if self._follower else None

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Report the load that Serve passes to the autoscaler."""
        locations = [self._location, *self._ranks.locations()]
        load = report_load(
            self._engine,
            self._resolved.settings,
            depth=self._thread.depth,
            traffic=self._thread.traffic.take_rates(time.monotonic()),
            forecast=self._handler.forecast,
            gpus=sum(len(location["gpus"]) for location in locations),
            drafter_gpus=self._drafter_gpus,
        )
        return load._replace(trainer_gpus=self._trainer_gpus).as_metrics()

    async def check_health(self) -> None:
        """Raise if Serve should replace this replica."""
        await self._ranks.check_health()
        if self._thread.hung:
            raise RuntimeError("The engine has hung.")
        for task in self._background_tasks:
            if task.done():
                task.result()
        if self._drafter_search and self._drafter_search.done():
            raise RuntimeError("The search for drafters has stopped.") from self._drafter_search.exception()

    @property
    def _weights(self) -> WeightState:
        return self._follower.state if self._follower else self._remote_weights

    async def _install_weights(self, update: WeightUpdate | None) -> None:
        self._drafter.disconnect()  # from any Drafter, whose weights must match the projection here
        await self._thread.update_drafter(update)
        self._handler.forecast = self._engine.forecast()

    async def _report_to_trainer(self, feed: TrainerFeed, store: DrafterStore) -> None:
        """Keep a link to the Trainer as its replicas come and go, and tell it how the drafter does."""
        speculator = self._engine.speculator
        assert speculator is not None
        lineage = lineage_of(self._resolved)
        while True:
            with suppress(Exception):  # the link outlasts a loss of the cluster's head
                trainer = await asyncio.to_thread(store.read_trainer)
                if trainer and trainer.lineage == lineage:
                    feed.connect(trainer.address)
            counts = speculator.stats.take_service_counts()
            if self._weights.version is not None:
                step_seconds = speculator.step_seconds(LEARNING_CONTEXT)
                feed.report(ServiceReport(self._weights.version, counts, step_seconds))
            await asyncio.sleep(POLL_PERIOD_S)

    async def _update_forecast_periodically(self) -> None:
        while True:
            await asyncio.sleep(_FORECAST_PERIOD_S)
            self._handler.forecast = self._engine.forecast()

    async def _stay_connected(self, drafters: DeploymentHandle) -> None:
        """Keep a connection to a Drafter as replicas come and go.

        This polls, because a call held open to a Drafter would delay its scale-down.
        """
        rng = random.Random()
        while True:
            # The chosen Drafter may have just gone, or stalled. The next round looks again.
            with suppress(OSError, EOFError, AuthenticationError):
                await self._update_connection(drafters, rng)
            if self._drafter.address is None:
                await asyncio.sleep(self._timeouts.drafter_search_s)
            else:
                await asyncio.sleep(self._timeouts.drafter_check_s)

    async def _update_connection(self, drafters: DeploymentHandle, rng: random.Random) -> None:
        """List the compatible Drafters, and connect to another if `choose_drafter` prefers it."""
        listing = await broadcast(drafters, "info", self._timeouts.control_call_s)
        compatible = [info for info in listing.answers if self._can_use(info)]
        if any(self._has_swapped_weights(info) for info in listing.answers):
            self._drafter.disconnect()
        current = self._drafter.address
        chosen = choose_drafter(
            compatible,
            current,
            listing_complete=not listing.timed_out,
            target_rank=serve.get_replica_context().rank.rank,
            rng=rng,
        )
        if chosen == current:
            return
        await asyncio.to_thread(self._drafter.connect, chosen)
        self._thread.call_between_steps(self._engine.reset_drafter)
        for info in compatible:
            if info.address == chosen and not self._follower:
                await self._adopt_remote_weights(info)

    def _has_swapped_weights(self, info: DrafterInfo) -> bool:
        """Whether the connected Drafter has taken other weights. An idle Target has no other sign of that."""
        is_connected = info.address == self._drafter.address
        return is_connected and self._follower is None and info.weights_id != self._remote_weights.id

    def _can_use(self, info: DrafterInfo) -> bool:
        is_same_pair = info.pair_identity == self._resolved.pair_identity
        has_right_weights = self._follower is None or info.weights_id == self._follower.state.id
        has_weights = info.weights_id is not None and has_right_weights
        return is_same_pair and has_weights and info.works_ahead == self._drafter_works_ahead

    async def _adopt_remote_weights(self, info: DrafterInfo) -> None:
        if self._remote_weights.id not in (None, info.weights_id):
            await self._thread.run_while_settled(self._engine.note_new_remote_weights)
        self._remote_weights = WeightState(info.weights_id, info.version, {})


def _costs(engine: Engine, ahead_costs: CostCurve | None) -> dict[str, Any]:
    """The engine's measured costs and acceptance rates, as /status shows them."""
    speculator = engine.speculator
    if speculator is None:
        return cost_profile.measured_fields(engine.costs, CostCurve.free(), 0.0, [])
    acceptance = speculator.planner.typical_acceptance()
    delay_s = speculator.stats.delay.seconds
    # The engine counts a drafter that works ahead as free, but its passes decide how long its blocks are.
    draft_costs = ahead_costs or speculator.drafter_costs
    return cost_profile.measured_fields(engine.costs, draft_costs, delay_s, acceptance)
