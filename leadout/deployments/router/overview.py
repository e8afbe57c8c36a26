"""The whole system as one Router sees it: its replicas, its health, and every Router's metric counts."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from leadout.api.metrics import Counts
from leadout.cluster_store import ClusterStore
from leadout.deployments.broadcast import broadcast
from leadout.deployments.drafter_store import DrafterStore
from leadout.deployments.router.shared_counts import SharedCounts
from leadout.deployments.start_faults import StartFault, StartFaults
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS, Timeouts
from leadout.errors import UnavailableError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Serve's other replica states all count as running.
_STATE_NAMES = {"STARTING": "starting", "STOPPING": "stopping"}
_FRESH_HEARTBEAT_S = 2.5  # a heartbeat this recent shows that a Target works, with no need to ask
_NO_REPORT: dict[str, Any] = {
    "state": "starting",
    "trainer": None,
    "folder": None,
    "versions": [],
    "examples": 0,
    "last_candidate": None,
    "changes": [],
    "history": [],
    "faults": [],
}
_SERVE_NAMESPACE = "serve"  # where Serve registers the names of its replicas' actors


class Overview:
    """Gathers what /status, /health and /metrics report from beyond this Router."""

    def __init__(
        self,
        targets: DeploymentHandle,
        drafters: DeploymentHandle | None,
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        self._targets = targets
        self._drafters = drafters
        self._timeouts = timeouts
        self._application = serve.get_replica_context().app_name
        self._counts = SharedCounts(self._application, _own_actor_name(), _is_actor_alive)
        self._scaling = ClusterStore(self._application, "scaling")
        # One thread, so that a stalled head ties up no more than that.
        self._head_calls = ThreadPoolExecutor(1)
        self._started_up = False

    async def status(self) -> dict[str, Any]:
        """The part of /status that describes the replicas and the latest scaling decisions."""
        targets, drafters, replica_counts, scaling, start_faults = await asyncio.gather(
            broadcast(self._targets, "status", self._timeouts.control_call_s),
            broadcast(self._drafters, "status", self._timeouts.control_call_s),
            self._call_head(self._count_replicas),
            self._call_head(self._scaling.read),
            self._call_head(StartFaults(self._application).read),
        )
        return {
            "targets": targets.answers,
            "drafters": drafters.answers,
            "replicas": replica_counts or {},
            "scaling": (scaling or {}).get("autoscaler", []),
            "start_faults": _present_causes(start_faults or {}, replica_counts or {}),
        }

    async def learning(self, status: dict[str, Any]) -> dict[str, Any]:
        """The part of /status that describes learning, given the part that `status` has returned."""
        posted = await self._call_head(DrafterStore(self._application).read_report)
        report = _NO_REPORT | (posted or {})
        if not status["replicas"]:
            report |= {"state": "unknown, as the cluster's head does not answer"}
        elif not status["replicas"].get("Trainer", {}).get("running"):
            report |= {"state": "no Trainer is running", "trainer": None}
        versions = [target["drafter_version"] for target in status["targets"]]
        report["version"] = max((version for version in versions if version is not None), default=None)
        return report

    async def healthy(self, seconds_since_heartbeat: Callable[[], float]) -> bool:
        """Whether start-up is over and some Target works. The argument is the `TargetPool`'s method."""
        if not self._started_up:
            return await self._check_start_up(seconds_since_heartbeat)
        if seconds_since_heartbeat() < _FRESH_HEARTBEAT_S:
            return True
        result = await broadcast(self._targets, "status", self._timeouts.control_call_s, stop_at=_is_working)
        if any(map(_is_working, result.answers)):
            return True
        # A Target that is too busy to answer in time is healthy for as long as its link counts as alive.
        return result.timed_out and seconds_since_heartbeat() < self._timeouts.silence_s

    async def publish_counts(self, counts: Counts) -> None:
        """Store this Router's counts for the others to read."""
        await self._call_head(partial(self._counts.publish, counts))

    async def gather_counts(self, counts: Counts) -> list[Counts]:
        """Return the counts of all Routers. This one's are published first, so that no total can fall."""
        await self.publish_counts(counts)
        all_counts = await self._call_head(self._counts.read_all)
        if all_counts is None:
            raise UnavailableError("The cluster's head, which holds the counts, did not answer.")
        return all_counts

    async def _check_start_up(self, seconds_since_heartbeat: Callable[[], float]) -> bool:
        """Return the health of a Router that is starting up, and record when start-up is over.

        It is over once a Target works, and either every working Target has a Drafter or none is expected.
        """
        result = await broadcast(self._targets, "status", self._timeouts.control_call_s)
        working = [target for target in result.answers if _is_working(target)]
        if not working:
            # A Router may start under load, when every Target is too busy to answer.
            return result.timed_out and seconds_since_heartbeat() < self._timeouts.silence_s
        if all(target["drafter_connected"] for target in working) or not await self._expects_drafter():
            self._started_up = True
        return self._started_up

    async def _expects_drafter(self) -> bool:
        """Whether a Drafter is running or starting."""
        replica_counts = await self._call_head(self._count_replicas) or {}
        drafters = replica_counts.get("Drafter", {})
        return drafters.get("starting", 0) + drafters.get("running", 0) > 0

    def _count_replicas(self) -> dict[str, dict[str, int]]:
        """Count each deployment's replicas by state."""
        counts = {}
        for name, deployment in serve.status().applications[self._application].deployments.items():
            counts[name] = {"starting": 0, "running": 0, "stopping": 0}
            for state, count in deployment.replica_states.items():
                counts[name][_STATE_NAMES.get(state, "running")] += count
        return counts

    async def _call_head(self, call: Callable[[], T]) -> T | None:
        """Make a blocking call to the cluster's head. Returns None if it fails, since serving goes on."""
        try:
            async with asyncio.timeout(self._timeouts.control_call_s):
                return await asyncio.wrap_future(self._head_calls.submit(call))
        except Exception as error:
            logger.warning("The cluster's head did not answer: %r", error)
            return None


def _present_causes(
    faults: dict[str, StartFault], replica_counts: dict[str, dict[str, int]]
) -> dict[str, str]:
    """Return the cause of each deployment's fault, unless it has no replica that is still starting."""
    return {
        name: fault["cause"] for name, fault in faults.items() if replica_counts.get(name, {}).get("starting")
    }


def _is_working(target_status: dict[str, Any]) -> bool:
    return not target_status["hung"]


def _own_actor_name() -> str:
    name = ray.get_runtime_context().get_actor_name()
    assert name, "Serve names every replica's actor"
    return name


def _is_actor_alive(name: str) -> bool:
    try:
        ray.get_actor(name, namespace=_SERVE_NAMESPACE)
    except ValueError:
        return False
    return True
