"""A stand-in GPU: a stream that does no arithmetic, but queues work and finishes it after a stated time.

The host's time is real. The clock stops while this process does the device's part, and jumps when it waits.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from benchmarks.stand_ins import CPU
from leadout.engine.worker.stream import Stream, Work
from leadout.kernels.cpu.step import CpuStepKernels

# What the host spends on a call that only a GPU has. torch's own operations run for real, on small tensors.
_KERNEL_LAUNCH_S = 40e-6  # through Triton's launcher
_GRAPH_REPLAY_S = 20e-6
_COPY_S = 20e-6  # to pin a buffer and queue its copy
_EVENT_S = 5e-6
_STEP_KERNEL_S = 5e-6  # on the device


class StandInGpu(Stream):
    """Keeps count of the time that the device works, and of the host's waits for it."""

    is_synchronous = False
    captures_graphs = True

    def __init__(self) -> None:
        super().__init__(CPU, self._now)
        self._offset_s = 0.0  # of the host's clock from the real one
        self._stopped_at: float | None = None
        self._queue_ends_at = 0.0
        self.busy_s = 0.0
        self.waited_s = 0.0
        self.num_waits = 0

    def queue(self, seconds: float) -> None:
        """Give the device so much work, behind what it has."""
        self._queue_ends_at = max(self._queue_ends_at, self._now()) + seconds
        self.busy_s += seconds

    def spend_on_host(self, seconds: float) -> None:
        self._offset_s += seconds

    def drain(self) -> float:
        """Let the device finish, without counting a wait. Returns the time then."""
        self._offset_s += max(self._queue_ends_at - self._now(), 0.0)
        return self._now()

    @contextmanager
    def launching(self, host_s: float) -> Iterator[None]:
        """Charge the host for a launch, and stop its clock while this process does the device's part."""
        if self._stopped_at is not None:  # a kernel within a graph costs the host nothing
            yield
            return
        self._offset_s += host_s
        self._stopped_at = time.perf_counter()
        yield
        self._offset_s -= time.perf_counter() - self._stopped_at
        self._stopped_at = None

    def upload(self, array: np.ndarray) -> Tensor:
        self._offset_s += _COPY_S
        return super().upload(array)

    def upload_to(self, destination: Tensor, array: np.ndarray) -> None:
        self._offset_s += _COPY_S
        super().upload_to(destination, array)

    def capture(self, work: Work) -> Work:
        work()

        def replay() -> None:
            with self.launching(_GRAPH_REPLAY_S):
                work()

        return replay

    def _now(self) -> float:
        return (self._stopped_at or time.perf_counter()) + self._offset_s

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        self._offset_s += _COPY_S
        return tensor.clone()

    def _record_event(self) -> float:
        self._offset_s += _EVENT_S
        return max(self._queue_ends_at, self._now())

    def _wait_for(self, event: float) -> None:
        seconds = max(event - self._now(), 0.0)
        self._offset_s += seconds
        self.waited_s += seconds
        self.num_waits += 1


class StandInStepKernels:
    """The CPU's step kernels, timed as a GPU's would be."""

    def __init__(self, gpu: StandInGpu) -> None:
        self._gpu = gpu
        self._kernels = CpuStepKernels()

    def __getattr__(self, name: str) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
            with self._gpu.launching(_KERNEL_LAUNCH_S):
                getattr(self._kernels, name)(*arguments)
                self._gpu.queue(_STEP_KERNEL_S)

        return launch
