"""Holds the target's latest features for each request, for a drafter that reads them."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from leadout.engine.scheduler import Job
from leadout.engine.spec.interface import Features


@dataclass
class _Backlog:
    """The features of the positions from `start` to `end`. The drafter has had those before `sent`."""

    start: int = 0
    sent: int = 0
    end: int = 0
    chunks: deque[Tensor] = field(default_factory=deque)

    @property
    def unsent(self) -> range:
        return range(max(self.start, self.sent), self.end)

    def latest(self, count: int) -> list[Tensor]:
        found: list[Tensor] = []
        for chunk in reversed(self.chunks):
            if count <= 0:
                break
            found.insert(0, chunk[-count:])
            count -= len(chunk)
        return found


class HiddenStateBuffer:
    """Each keeps a `window`, sent or not, for a drafter that is new or has been away.

    Features are projected only when they are sent, so a pause in drafting costs only their copying.
    """

    def __init__(self, window: int, project: Callable[[Tensor], Tensor]) -> None:
        self.window, self._project = window, project
        self._backlogs: defaultdict[Job, _Backlog] = defaultdict(_Backlog)

    def add(self, job: Job, rows: Tensor) -> None:
        """`rows` are those of the positions that the job has just cached."""
        backlog, end = self._backlogs[job], job.context.cached
        if end - len(rows) > backlog.end:  # those between were in the prefix cache, or were not captured
            backlog = self._backlogs[job] = _Backlog(end - len(rows), backlog.sent, end - len(rows))
        if end > backlog.end:  # or else the target is recomputing them after a preemption
            backlog.chunks.append(rows[backlog.end - end :])
            backlog.end = end

    def trim(self, job: Job) -> None:
        backlog = self._backlogs[job]
        while (surplus := backlog.end - backlog.start - self.window) > 0:
            if len(oldest := backlog.chunks.popleft()) > surplus:  # a view of a long chunk would keep it all
                backlog.chunks.appendleft(oldest[surplus:].clone())
            backlog.start += min(len(oldest), surplus)

    def unsent(self, job: Job) -> range:
        return self._backlogs[job].unsent

    def features(self, jobs: Sequence[Job]) -> list[Features]:
        """What each has yet to send, which must be something."""
        unsent = {job: self.unsent(job) for job in jobs}
        raw = [chunk for job in jobs for chunk in self._backlogs[job].latest(len(unsent[job]))]
        rows, cuts = self._project(torch.cat(raw)), pairwise(accumulate(map(len, unsent.values()), initial=0))
        return [Features(unsent[job].start, rows[slice(*next(cuts))], job.context) for job in jobs]

    def note_sent(self, job: Job) -> None:
        self._backlogs[job].sent = self._backlogs[job].end

    def send_again(self) -> None:
        for backlog in self._backlogs.values():
            backlog.sent = 0

    def release(self, job: Job) -> None:
        self._backlogs.pop(job, None)
