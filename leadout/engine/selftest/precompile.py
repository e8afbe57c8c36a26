"""Compiles the kernels that later items will launch, on every core, into Triton's cache on disk.

Triton compiles one kernel at a time, when it is first launched. Here a process for each core makes all the
launches on tensors that have no memory, and compiles only those that no other process has claimed.
"""

import hashlib
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from leadout.engine.selftest import sanitizer, sizes
from leadout.engine.selftest.configs import TINY_PAIRS
from leadout.engine.selftest.device import MADE_UP_MEMORY_BYTES, Device
from leadout.engine.selftest.item import Finding
from leadout.engine.selftest.models import load_engine
from leadout.engine.worker import memory_budget
from leadout.engine.worker.stream import Stream, Work
from leadout.kernels.gpu.device import Gpu
from leadout.machine import usable_threads

# Makes an item's launches, and reads no result.
Launches = Callable[[Device], None]

_META = torch.device("meta")
_WARP_SIZE = 32


@dataclass(frozen=True)
class _CompilingGpu(Gpu):
    """A GPU on which a launch only compiles."""

    errors: list[Exception] = field(default_factory=list)

    def launch(self, kernel: Any, *grid: int) -> Callable[..., Any]:
        return partial(self._compile, kernel, grid)

    def _compile(self, kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
        try:
            kernel.run(*arguments, grid=grid, warmup=True, **(self.OPTIONS | options))
        except (triton.TritonError, RuntimeError) as error:
            self.errors.append(RuntimeError(f"{kernel.fn.__name__} does not compile with {options}: {error}"))


class _MetaStream(Stream):
    """A stream of tensors that have shapes and no values. Capturing runs the work once."""

    is_synchronous = False
    captures_graphs = True

    def upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(_META)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=_META)

    def capture(self, work: Work) -> Work:
        work()
        return lambda: None

    def _copy_to_host(self, tensor: Tensor) -> Tensor:
        return torch.zeros_like(tensor, device="cpu")


class _EmptyGpuMemory:
    """Stands in for `GpuMemory`. Nothing takes any memory."""

    total = MADE_UP_MEMORY_BYTES

    def __init__(self, gpu: Gpu) -> None:
        self.device = gpu.device
        self.has_float8 = gpu.has_float8

    def held(self) -> int:
        return 0

    def free(self) -> int:
        return self.total

    def peak(self, work: Callable[[], None]) -> int:
        work()
        return 0


class MetaDevice(Device):
    """A GPU's properties, with no GPU behind them. It always has the real sizes."""

    gpu: _CompilingGpu
    sizes = sizes.FULL

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = _CompilingGpu(**asdict(replace(gpu, device=_META)))

    def new_stream(self) -> Stream:
        return _MetaStream(_META)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        target = GPUTarget("cuda", self.gpu.architecture, _WARP_SIZE)
        driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: 0,
                get_current_stream=lambda _: 0,
                get_current_target=lambda: target,
            )
        )
        with patch.object(memory_budget, "GpuMemory", lambda device: _EmptyGpuMemory(self.gpu)):
            yield


class _Claims:
    """Shares binaries out among processes. The first to create a binary's file in `folder` compiles it."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self._folder = folder
        self._limit = limit
        self.num_claimed = 0
        self.seen: set[str] = set()

    def should_skip(self, *, key: object, fn: Any, **_: Any) -> bool:
        """Triton calls this for a binary that the process lacks, and compiles it unless told to skip it."""
        name = hashlib.sha256(f"{fn.module} {fn.name} {key}".encode()).hexdigest()
        if name in self.seen:
            return True
        self.seen.add(name)
        if self.num_claimed == self._limit:
            return True
        try:
            (self._folder / name).touch(exist_ok=False)
        except FileExistsError:
            return True
        self.num_claimed += 1
        return False


def compile_all(all_launches: Sequence[Launches], device_class: type[Device]) -> Finding:
    """Compile for a device, which only the workers create, since CUDA does not survive a fork."""
    num_workers = device_class.sizes.max_compilers or usable_threads()
    with (
        TemporaryDirectory(prefix="leadout-selftest-") as folder,
        ProcessPoolExecutor(num_workers, multiprocessing.get_context("fork")) as pool,
    ):
        work = partial(_compile_unclaimed, all_launches, device_class, Path(folder))
        futures = [pool.submit(work) for _ in range(num_workers)]
        counts = [future.result() for future in futures]
    num_compiled = sum(num_claimed for num_claimed, _ in counts)
    num_binaries = counts[0][1]
    figures = {"binaries": num_binaries, "compiled": num_compiled, "processes": num_workers}
    return Finding(f"{num_compiled} of {num_binaries} binaries, by {num_workers} processes", figures)


def launch_reference_pair(device: Device) -> None:
    """Start the reference pair. Its profile runs and its graphs make every launch of a step."""
    load_engine(device, device.sizes.shallow_pair, timed=False, **device.sizes.settings)


def launch_tiny_pairs(device: Device) -> None:
    for pair in TINY_PAIRS:
        load_engine(device, pair, timed=False, **sanitizer.SETTINGS)


def _compile_unclaimed(
    all_launches: Sequence[Launches], device_class: type[Device], folder: Path
) -> tuple[int, int]:
    """Make all the launches. Returns how many binaries this process compiled, and how many there are."""
    torch.set_num_threads(1)
    claims = _Claims(folder, device_class.sizes.max_binaries)
    triton.knobs.runtime.jit_cache_hook = claims.should_skip
    device = MetaDevice(device_class().gpu)
    errors = device.gpu.errors  # none is raised until the end, since the rest is still worth compiling
    with device.in_use():
        for launches in all_launches:
            try:
                launches(device)
            except Exception as error:
                errors.append(error)
    if errors:
        raise errors[0]
    return claims.num_claimed, len(claims.seen)
