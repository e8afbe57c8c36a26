"""The device that an item runs on. What only CUDA can do is behind it, so the interpreter runs the rest."""

import os
import shutil
import statistics
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any, ClassVar, NamedTuple
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity

from leadout.engine.selftest.interpreter import INTERPRETER, interpreting
from leadout.engine.selftest.item import CannotRunError
from leadout.engine.selftest.sizes import FULL, SMALL, Sizes
from leadout.engine.worker import memory_budget
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.stream import CudaStream, Stream, Work
from leadout.kernels.gpu.device import Gpu
from leadout.policy.costs import CostCurve

_CUDA_TOOLKIT_BIN = "/usr/local/cuda/bin"
MADE_UP_MEMORY_BYTES = 80 << 30
_OUTPUT_TAIL = 4000  # characters


class Memory(NamedTuple):
    """A device's memory, in bytes."""

    free: int
    total: int
    peak_reserved: int  # by torch in this process


class Device(ABC):
    """A GPU, or something that stands in for one."""

    gpu: Gpu
    sizes: ClassVar[Sizes]
    profiler_activity = ProfilerActivity.CPU

    @property
    def dtype(self) -> torch.dtype:
        """The models' dtype."""
        return getattr(torch, self.sizes.dtype)

    @abstractmethod
    def new_stream(self) -> Stream:
        """Create a stream, whose graphs have a memory pool of their own."""

    def new_stream_without_graphs(self) -> Stream:
        """Create a stream on which replaying a graph calls its work again, on the graph's padded buffers."""
        stream = self.new_stream()
        stream.capture = _call_again  # type: ignore[method-assign]
        return stream

    @abstractmethod
    def in_use(self) -> AbstractContextManager[object]:
        """Return the context that an item must run in."""

    def memory(self) -> Memory:
        return Memory(MADE_UP_MEMORY_BYTES, MADE_UP_MEMORY_BYTES, 0)

    def release_memory(self) -> None:
        """Give back the memory of tensors that have been freed."""
        return

    def run_sanitized(self, module: str, arguments: Sequence[str]) -> str:
        """Run a module's `main` under compute-sanitizer, and return the sanitizer's summary."""
        import_module(module).main(arguments, self)
        return "it ran without the sanitizer"

    def seconds(self, work: Work) -> float:
        """Capture `work` as a graph, and return the median time of a replay."""
        stream = self.new_stream()
        with torch.inference_mode():
            replay = stream.capture(work)
        times: list[float] = []
        for _ in range(self.sizes.repeats):
            with stream.timer(times.append):
                stream.submit(replay)
        stream.download(list)()
        return statistics.median(times)


class CudaDevice(Device):
    """The first visible GPU."""

    sizes = FULL
    profiler_activity = ProfilerActivity.CUDA

    def __init__(self) -> None:
        self.gpu = Gpu.of(torch.device("cuda"))

    def new_stream(self) -> Stream:
        return CudaStream(self.gpu.device)

    def in_use(self) -> AbstractContextManager[object]:
        return nullcontext()

    def memory(self) -> Memory:
        free, total = torch.cuda.mem_get_info()
        return Memory(free, total, torch.cuda.max_memory_reserved())

    def release_memory(self) -> None:
        torch.cuda.empty_cache()

    def run_sanitized(self, module: str, arguments: Sequence[str]) -> str:
        search_path = os.pathsep.join([os.environ.get("PATH", ""), _CUDA_TOOLKIT_BIN])
        sanitizer = shutil.which("compute-sanitizer", path=search_path)
        if sanitizer is None:
            raise CannotRunError("compute-sanitizer is not installed. It comes with the CUDA toolkit")
        # torch probes for optional features by calls that may fail, so errors of the API prove nothing.
        options = ["--tool", "memcheck", "--error-exitcode", "1", "--report-api-errors", "no"]
        environment = os.environ | {
            # With torch's allocator, a stray access would land in memory that it holds, and go unseen.
            "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sanitizer, *options, sys.executable, "-m", module, *arguments]
        result = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        if "Device not supported" in result.stdout:
            raise CannotRunError("compute-sanitizer does not support this GPU, or this container")
        lines = [line.strip("= ") for line in result.stdout.splitlines() if line.strip("= ")]
        if result.returncode:
            error = AssertionError(next((line for line in lines if "Invalid" in line), "it failed"))
            # The sanitizer's first report is the cause, whereas Python's error comes last.
            error.add_note(f"{result.stdout[:_OUTPUT_TAIL]}\n...\n{result.stdout[-_OUTPUT_TAIL:]}")
            raise error
        return lines[-1]


class InterpretedDevice(Device):
    """The CPU, with Triton's interpreter. Its timings mean nothing."""

    gpu = INTERPRETER
    sizes = SMALL

    def new_stream(self) -> Stream:
        return _InterpretedStream(self.gpu.device)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with (
            interpreting(),
            without_start_up_timing(),
            patch.object(memory_budget, "available_memory", lambda: MADE_UP_MEMORY_BYTES),
        ):
            yield


class _InterpretedStream(Stream):
    """A stream that the engine takes for a GPU's. Replaying a graph calls the work again."""

    is_synchronous = False
    captures_graphs = True

    def capture(self, work: Work) -> Work:
        return work


def _call_again(work: Work) -> Work:
    return work


def without_start_up_timing() -> AbstractContextManager[Any]:
    """Return a context in which engines get a made-up cost curve, where a timing would be slow or useless."""
    return patch.object(ModelRunner, "measure_costs", lambda runner: CostCurve([1], [1.0]))
