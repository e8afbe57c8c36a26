"""The queue of work for one device. All that the engine does on a device goes through it, in order."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from leadout.errors import StartupError

Work = Callable[[], object]


class _Timer(NamedTuple):
    start: Any  # an event, like `end`
    end: Any
    report: Callable[[float], object]


class Stream:
    """Queues work for a device. This base class is the CPU's, which runs work as soon as it is submitted.

    Work may run at any time before a later download is waited for. So it must use only tensors, and values
    that the host does not change afterwards.
    """

    is_synchronous = True  # so that waiting for a result costs nothing
    captures_graphs = False

    def __init__(self, device: torch.device, clock: Callable[[], float] = time.monotonic) -> None:
        self.device = device
        self.clock = clock
        self._timers: list[_Timer] = []
        self._wait_limit_s: float | None = None

    def submit(self, work: Work) -> None:
        """Queue a function that launches kernels."""
        with torch.inference_mode():
            work()

    def upload(self, array: np.ndarray) -> Tensor:
        """Copy an array to the device without waiting. It is for submitted work to call."""
        return torch.from_numpy(array)

    def upload_to(self, destination: Tensor, array: np.ndarray) -> None:
        """Do as `upload` does, but into a contiguous tensor of the array's shape and dtype."""
        destination.copy_(torch.from_numpy(array))

    def download(self, select: Callable[[], Sequence[Tensor]]) -> Callable[[], list[np.ndarray]]:
        """Queue a copy of some tensors to the host. Calling the result waits for them, and returns them.

        `select` runs as submitted work. The wait is the only one that the host ever makes for the device.
        """
        copies: list[Tensor] = []
        self.submit(lambda: copies.extend(self._copy_to_host(tensor) for tensor in select()))
        copied = self._record_event()
        timers = self._timers
        self._timers = []

        def wait() -> list[np.ndarray]:
            self._wait_for(copied)
            for timer in timers:
                timer.report(self._seconds_between(timer.start, timer.end))
            return [copy.numpy() for copy in copies]

        return wait

    @contextmanager
    def timer(self, report: Callable[[float], object]) -> Iterator[None]:
        """Time the work that is submitted within. The wait for the next download reports the seconds."""
        start = self._record_event()
        yield
        self._timers.append(_Timer(start, self._record_event(), report))

    @contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Make a wait within raise a StartupError after `seconds`. No watchdog runs until start-up ends."""
        self._wait_limit_s = seconds
        try:
            yield
        finally:
            self._wait_limit_s = None

    def capture(self, work: Work) -> Work:
        """Record work on fixed buffers as a graph, and return a function that replays it."""
        raise NotImplementedError

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """A tensor of zeros. On a CPU it takes no memory until it is written to."""
        numpy_dtype = torch.empty(0, dtype=dtype).numpy().dtype
        return torch.from_numpy(np.zeros(shape, numpy_dtype))

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def _record_event(self) -> Any:
        """Mark the point that the queue has reached."""
        return self.clock()

    def _wait_for(self, event: Any) -> None:
        """Block until the device has passed an event."""

    def _seconds_between(self, start: Any, end: Any) -> float:
        return end - start


class CudaStream(Stream):
    """The current CUDA stream. Work runs at once on the host, and torch queues the kernels it launches."""

    is_synchronous = False
    captures_graphs = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream()

    def upload(self, array: np.ndarray) -> Tensor:
        # A copy from memory that is not pinned would wait for the device. torch reuses the pinned buffer only
        # after the copy has run.
        return torch.from_numpy(array).pin_memory().to(self.device, non_blocking=True)

    def upload_to(self, destination: Tensor, array: np.ndarray) -> None:
        destination.copy_(torch.from_numpy(array).pin_memory(), non_blocking=True)

    def capture(self, work: Work) -> Work:
        """Record work as a CUDA graph, and return a function that replays it.

        All graphs share one memory pool, so the work must copy its results to buffers outside it.
        """
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            work()  # compiles kernels and connects ranks, which cannot be done during a capture
        graph = torch.cuda.CUDAGraph()
        # thread_local, or NCCL's watchdog thread would break the capture by querying its events.
        capturing = torch.cuda.graph(
            graph, self._graph_pool, self._capture_stream, capture_error_mode="thread_local"
        )
        with _no_garbage_collection(), capturing:
            work()
        return graph.replay

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    def _record_event(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _wait_for(self, event: Any) -> None:
        if self._wait_limit_s is None:
            event.synchronize()
            return
        # NCCL's own timeout does not see a collective that a graph replays.
        deadline = self.clock() + self._wait_limit_s
        while not event.query():
            if self.clock() > deadline:
                raise StartupError(
                    f"The GPU did not finish a pass within {self._wait_limit_s:.0f} s at start-up. It has "
                    "hung, or is waiting for another rank. Run `leadout selftest`, or set enforce_eager."
                )

    def _seconds_between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000


def stream_for(device: torch.device) -> Stream:
    return CudaStream(device) if device.type == "cuda" else Stream(device)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Hold off Python's collector, which would break a capture if it destroyed an old graph meanwhile."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
