"""Holds the target's features for each request, until a drafter that reads them is next asked."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from leadout.engine.drafters.interface import Features
from leadout.engine.scheduler import Job


@dataclass
class _Backlog:
    """The features of the positions from `start` to `end`."""

    start: int = 0
    end: int = 0
    chunks: deque[Tensor] = field(default_factory=deque)


class Backlogs:
    """Each keeps a `window` of the latest. They are projected only when sent, so bypass just copies them."""

    def __init__(self, window: int, project: Callable[[Tensor], Tensor]) -> None:
        self.window, self._project = window, project
        self._backlogs: defaultdict[Job, _Backlog] = defaultdict(_Backlog)

    def add(self, job: Job, rows: Tensor) -> None:
        """`rows` are those of the positions that the job has just cached."""
        backlog, end = self._backlogs[job], job.context.cached
        if end - len(rows) > backlog.end:  # the target found those between in its prefix cache
            backlog.start = backlog.end = end - len(rows)
            backlog.chunks.clear()
        if end > backlog.end:  # or else it is recomputing them after a preemption
            backlog.chunks.append(rows[backlog.end - end :])
            backlog.end = end

    def size(self, job: Job) -> int:
        return self._backlogs[job].end - self._backlogs[job].start

    def trim(self, job: Job) -> None:
        backlog = self._backlogs[job]
        while (surplus := backlog.end - backlog.start - self.window) > 0:
            if len(oldest := backlog.chunks.popleft()) > surplus:
                backlog.chunks.appendleft(oldest[surplus:].clone())
            backlog.start += min(len(oldest), surplus)

    def take(self, offsets: Mapping[Job, int]) -> dict[Job, Features]:
        """A job with an offset is only being probed from there on, and keeps its backlog."""
        starts, raw = {}, []
        for job, offset in offsets.items():
            if (backlog := self._backlogs[job]).chunks:
                starts[job] = max(backlog.start - offset, 0)
                raw.append(torch.cat([*backlog.chunks])[max(offset - backlog.start, 0) :])
            if not offset:
                self._backlogs[job] = _Backlog(backlog.end, backlog.end)
        if not raw:
            return {}
        rows, cuts = self._project(torch.cat(raw)), pairwise(accumulate(map(len, raw), initial=0))
        return {job: Features(starts[job], rows[slice(*next(cuts))], job.context) for job in starts}

    def release(self, job: Job) -> None:
        self._backlogs.pop(job, None)
