"""One run: requests are routed to targets, which come and go as the controller says."""

import math
from array import array
from collections.abc import Sequence
from functools import cache, partial
from heapq import heappop, heappush
from itertools import count, islice
from statistics import fmean
from typing import NamedTuple

from leadout.errors import LeadoutError
from leadout.policy.routing import LoadTable
from leadout.tools.simulate.controller import Controller
from leadout.tools.simulate.system import System
from leadout.tools.simulate.tactics import Tactics
from leadout.tools.simulate.target import Target
from leadout.tools.simulate.trace import Request


class Moment(NamedTuple):
    time: float
    targets: int
    drafters: int
    gpus: int  # a replica holds its cards from when it is asked for until it has drained


class Simulation:
    def __init__(self, system: System, requests: Sequence[Request]) -> None:
        longest = max(each.prompt_tokens + each.reply_tokens for each in requests)
        if longest > (room := system.profile.kv_tokens):
            raise LeadoutError(f"a request has {longest} tokens, and the profile's KV cache holds {room}")
        self._system, self._requests, self._ledger, self._ids = system, requests, LoadTable(), count()
        self._tactics = cache(partial(Tactics, system, round(fmean(each.reply_tokens for each in requests))))
        self._ready_at: dict[str, list[float]] = {"Target": [], "Drafter": []}
        self._targets: dict[str, Target] = {}
        self._draining: list[Target] = []
        self._unrouted: list[Request] = []
        self._agenda: list[tuple[float, int, Target]] = []  # an entry is stale once its target's `due` moves
        self.controller, self.now, self.tokens, self.refused = Controller(system), 0.0, 0, 0
        self.arrivals, self.first_tokens, self.latencies = array("d"), array("d"), array("d")
        self.moments: list[Moment] = []  # each change of the counts, and the end

    def run(self, streams: int = 0) -> "Simulation":
        """With `streams`, times are ignored: each stream sends the next request when its last one ends."""
        self._reconcile(start_up=0.0)
        coming, agenda, tick = iter(self._requests), self._agenda, self.controller.period
        arriving, free_streams = None if streams else next(coming), streams
        while len(self.latencies) + self.refused < len(self._requests):
            for request in islice(coming, free_streams if streams else 0):
                self._route(request._replace(time=self.now))
            arrival, due = arriving.time if arriving else math.inf, agenda[0][0] if agenda else math.inf
            self.now, free_streams = min(arrival, due, tick), 0
            if arriving and arrival == self.now:
                self._route(arriving)
                arriving = next(coming, None)
            elif due != self.now:
                self._tick()
                tick += self.controller.period
            elif (target := heappop(agenda)[2]).due == due:
                free_streams = self._advance(target)
        self.moments.append(self.moments[-1]._replace(time=self.now))
        return self

    def _route(self, request: Request) -> None:
        if len(self._ledger) + len(self._unrouted) >= self._system.places * max(len(self._targets), 1):
            self.refused += 1
        elif not self._targets:
            self._unrouted.append(request)
        else:
            entry = self._ledger.open(name := str(next(self._ids)), (), "")
            entry.__enter__()
            target = self._targets[self._ledger.rank(name, self._targets)[0]]
            target.add(request, entry, self.now)
            self._expect(target)

    def _advance(self, target: Target) -> int:
        done = target.advance()
        self._expect(target)
        for job in done:
            job.entry.__exit__(None, None, None)
            self.arrivals.append(job.request.time)
            self.first_tokens.append(job.first_token - job.request.time)
            self.latencies.append(self.now - job.request.time)
            self.tokens += job.request.reply_tokens
        return len(done)

    def _expect(self, target: Target) -> None:
        if target.depth:
            heappush(self._agenda, (target.due, next(self._ids), target))

    def _tick(self) -> None:
        loads = {name: target.load() for name, target in self._targets.items()}
        self.controller.tick(self.now, loads, self._running("Drafter"), len(self._unrouted))
        self._reconcile(self._system.start_up)
        unrouted, self._unrouted = self._unrouted, []
        for request in unrouted:
            self._route(request)

    def _reconcile(self, start_up: float) -> None:
        """As in Serve, the newest replicas go first."""
        system, ready_at = self._system, self._ready_at
        for name, wanted in self.controller.wanted.items():
            ready_at[name] = (ready_at[name] + [self.now + start_up] * wanted)[:wanted]
        targets = self._running("Target")
        drafters = self._running("Drafter") if "Drafter" in system.scaling else targets
        tactics = self._tactics(math.ceil(targets / drafters) if targets and drafters else 1)
        while len(self._targets) > targets:
            self._draining.append(self._targets.popitem()[1])
        while len(self._targets) < targets:
            self._targets[str(next(self._ids))] = Target(system, tactics)
        self._draining = [target for target in self._draining if target.depth]
        for target in [*self._targets.values(), *self._draining]:
            target.tactics, target.has_drafter = tactics, drafters > 0
        self._record(len(ready_at["Target"]), len(ready_at["Drafter"]))

    def _running(self, name: str) -> int:
        return sum(ready_at <= self.now for ready_at in self._ready_at[name])

    def _record(self, targets: int, drafters: int) -> None:
        gpus = (targets + len(self._draining)) * self._system.settings.tensor_parallel_size
        moment = Moment(self.now, targets, drafters, gpus + drafters * self._system.drafter_gpus)
        if not self.moments or self.moments[-1][1:] != moment[1:]:
            self.moments.append(moment)
