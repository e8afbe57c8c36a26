"""A device that completes its work out of step with the host, at seeded random times."""

import random
from collections import deque
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from leadout.engine.worker import model_runner
from leadout.engine.worker.stream import Stream
from leadout.kernels.cpu import CpuKernels


class LateStream(Stream):
    """Queues work, and runs it in order: some at random moments, and the rest only when it is waited for.

    Even uploads happen late, so work that reads anything that the host has changed since gets it wrong.
    """

    is_synchronous = False

    def __init__(self, seed=0, graphs=False):
        super().__init__(torch.device("cpu"))
        self.captures_graphs = graphs
        self.queue = deque()
        self.num_waits = 0
        self.reseed(seed)

    def reseed(self, seed):
        self._random = random.Random(seed)
        self._eagerness = self._random.choice([0.0, 0.3, 0.6])

    def submit(self, work):
        self.queue.append(work)
        while self.queue and self._random.random() < self._eagerness:
            self._run_oldest()

    def capture(self, work):
        work()
        return work

    def _run_oldest(self):
        super().submit(self.queue.popleft())

    def _record_event(self):
        event = []
        self.submit(lambda: event.append(self.clock()))
        return event

    def _wait_for(self, event):
        self.num_waits += 1
        while not event:
            self._run_oldest()

    def _seconds_between(self, start, end):
        return end[0] - start[0]


@contextmanager
def late_device(seed=0, graphs=False):
    """Models that are loaded within run on one `LateStream`, and with `graphs` are padded as on a GPU."""
    stream = LateStream(seed, graphs)
    with (
        patch.object(model_runner, "stream_for", lambda device: stream),
        patch.object(CpuKernels, "capturable", True),
    ):
        yield stream


class NoWaiting(TorchFunctionMode):
    """Refuses the calls that would make the host wait for a GPU."""

    WAITS = ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")

    def __init__(self, allowed=()):
        super().__init__()
        self._refused = set(self.WAITS) - set(allowed)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in self._refused
        if function.__name__ in ("__getitem__", "__setitem__"):
            indices = args[1] if isinstance(args[1], tuple) else args[1:2]
            assert not any(getattr(index, "dtype", None) == torch.bool for index in indices)
        return function(*args, **kwargs or {})
