"""The event loop of one simulation: requests are routed to targets, which the autoscaler adds and removes."""

import math
from array import array
from collections.abc import Sequence
from functools import cache, partial
from heapq import heappop, heappush
from itertools import count, islice
from statistics import fmean
from typing import NamedTuple

from leadout.errors import LeadoutError
from leadout.tools.simulate.cached_planner import CachedPlanner
from leadout.tools.simulate.controller import SimulatedServeController
from leadout.tools.simulate.system import System
from leadout.tools.simulate.target import SimulatedTarget
from leadout.tools.simulate.trace import TraceRequest


class ReplicaCounts(NamedTuple):
    """The replicas from `time` on. The JSON report stores it as a list, in this order."""

    time: float
    targets: int
    drafters: int
    gpus: int  # a replica holds its GPUs from when it is asked for until it has drained


class Simulation:
    """Plays a trace of requests through a simulated system, recording latencies and replica counts."""

    def __init__(self, system: System, requests: Sequence[TraceRequest]) -> None:
        longest = max(request.prompt_tokens + request.reply_tokens for request in requests)
        if longest > system.profile.kv_tokens:
            raise LeadoutError(
                f"a request has {longest} tokens, and the profile's KV cache holds {system.profile.kv_tokens}"
            )
        self.controller = SimulatedServeController(system)
        self.now = 0.0
        self.num_refused = 0
        # These four have an entry for each request that was served.
        self.arrival_times = array("d")
        self.first_token_latencies = array("d")
        self.latencies = array("d")
        self.reply_lengths = array("l")
        self.replica_history: list[ReplicaCounts] = []  # an entry for each change, and one for the end

        self._system = system
        self._requests = requests
        self._num_assigned = 0  # requests that some target has
        self._ids = count()
        mean_reply_tokens = round(fmean(request.reply_tokens for request in requests))
        self._planner_for = cache(partial(CachedPlanner, system, mean_reply_tokens))
        # When each replica, running or starting, is ready. The oldest comes first.
        self._ready_times: dict[str, list[float]] = {"Target": [], "Drafter": []}
        self._targets: dict[str, SimulatedTarget] = {}
        self._draining: list[SimulatedTarget] = []
        self._unassigned: list[TraceRequest] = []  # they wait for a target to start
        # A heap of (end of a stretch, tie-breaker, target). An entry is stale once that end has moved.
        self._stretch_ends: list[tuple[float, int, SimulatedTarget]] = []

    def run(self, streams: int = 0) -> "Simulation":
        """Run until every request is served or refused.

        With `streams`, arrival times are ignored: each stream sends the next request when its last one ends.
        """
        self._scale_replicas(start_up_seconds=0.0)
        pending = iter(self._requests)
        next_request = None if streams else next(pending)
        idle_streams = streams
        next_tick = self.controller.interval
        while len(self.latencies) + self.num_refused < len(self._requests):
            for request in islice(pending, idle_streams):
                self._route(request._replace(time=self.now))
            idle_streams = 0

            next_arrival = next_request.time if next_request else math.inf
            next_stretch_end = self._stretch_ends[0][0] if self._stretch_ends else math.inf
            self.now = min(next_arrival, next_stretch_end, next_tick)
            if next_request and next_arrival == self.now:
                self._route(next_request)
                next_request = next(pending, None)
            elif next_stretch_end == self.now:
                num_finished = self._end_stretch()
                if streams:
                    idle_streams = num_finished
            else:
                self._autoscale()
                next_tick += self.controller.interval
        self.replica_history.append(self.replica_history[-1]._replace(time=self.now))
        return self

    def _route(self, request: TraceRequest) -> None:
        """Send a request to the best target, hold it until one starts, or refuse it, as the Router does."""
        capacity = self._system.max_requests_per_target * max(len(self._targets), 1)
        if self._num_assigned + len(self._unassigned) >= capacity:
            self.num_refused += 1
        elif not self._targets:
            self._unassigned.append(request)
        else:
            # A trace has no text, so no target has more of a prompt cached than another.
            target = min(self._targets.values(), key=lambda target: target.queue_depth)
            target.add(request, self.now)
            self._num_assigned += 1
            self._push_stretch_end(target)

    def _end_stretch(self) -> int:
        """Advance the target whose stretch ends now, and return the number of requests that it finished."""
        _, _, target = heappop(self._stretch_ends)
        if target.stretch_end != self.now:
            return 0
        finished = target.advance()
        self._push_stretch_end(target)
        for sequence in finished:
            self._num_assigned -= 1
            request = sequence.request
            self.arrival_times.append(request.time)
            self.first_token_latencies.append(sequence.first_token_time - request.time)
            self.latencies.append(self.now - request.time)
            self.reply_lengths.append(request.reply_tokens)
        return len(finished)

    def _push_stretch_end(self, target: SimulatedTarget) -> None:
        if target.queue_depth:
            heappush(self._stretch_ends, (target.stretch_end, next(self._ids), target))

    def _autoscale(self) -> None:
        """Run one period of the controller, and try again to route the requests that had no target."""
        loads = {name: target.load(self.now).as_metrics() for name, target in self._targets.items()}
        self.controller.tick(self.now, loads, self._num_ready("Drafter"), len(self._unassigned))
        self._scale_replicas(self._system.start_up_seconds)
        unassigned = self._unassigned
        self._unassigned = []
        for request in unassigned:
            self._route(request)

    def _scale_replicas(self, start_up_seconds: float) -> None:
        """Start and stop replicas to match the controller's counts. As in Serve, the newest stop first."""
        for name, desired in self.controller.desired_replicas.items():
            ready_times = self._ready_times[name]
            del ready_times[desired:]
            while len(ready_times) < desired:
                ready_times.append(self.now + start_up_seconds)

        num_targets = self._num_ready("Target")
        # With no Drafter deployment, each target drafts inline.
        num_drafters = self._num_ready("Drafter") if "Drafter" in self._system.scaling else num_targets
        targets_per_drafter = math.ceil(num_targets / num_drafters) if num_targets and num_drafters else 1
        planner = self._planner_for(targets_per_drafter)
        while len(self._targets) > num_targets:
            _, newest = self._targets.popitem()
            self._draining.append(newest)
        while len(self._targets) < num_targets:
            self._targets[str(next(self._ids))] = SimulatedTarget(self._system, planner, self.now)
        self._draining = [target for target in self._draining if target.queue_depth]
        for target in [*self._targets.values(), *self._draining]:
            target.planner = planner
            target.has_drafter = num_drafters > 0
        self._record_replica_counts()

    def _num_ready(self, deployment: str) -> int:
        return sum(ready_time <= self.now for ready_time in self._ready_times[deployment])

    def _record_replica_counts(self) -> None:
        """Add the counts, starting replicas included, to the history if they have changed."""
        num_targets = len(self._ready_times["Target"])
        num_drafters = len(self._ready_times["Drafter"])
        target_gpus = (num_targets + len(self._draining)) * self._system.settings.tensor_parallel_size
        drafter_gpus = num_drafters * self._system.drafter_gpus
        counts = ReplicaCounts(self.now, num_targets, num_drafters, target_gpus + drafter_gpus)
        if not self.replica_history or self.replica_history[-1]._replace(time=self.now) != counts:
            self.replica_history.append(counts)
