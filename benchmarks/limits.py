"""The best rates at which this machine reads memory and multiplies float32, with nothing else to do.

python -m benchmarks.limits
"""

import mmap
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numba import njit, prange

from leadout.kernels.cpu.memory import at
from leadout.kernels.cpu.vector import LANES, load, multiply_add, reduce_sum, splat
from leadout.machine import usable_cores

BUFFER_BYTES = 1 << 30
ITERATIONS = 20_000_000
CHAINS = 12


@njit(parallel=True)
def _read(numbers: np.ndarray, threads: int, streams: int) -> float:
    """Sum the array. Each thread reads `streams` slices side by side, which keeps more loads in flight."""
    slice_length = len(numbers) // threads // streams // LANES * LANES
    result = 0.0
    for thread in prange(threads):
        sums = splat(0)
        first_slice = at(numbers, thread * streams * slice_length)
        for i in range(0, slice_length, LANES):
            for stream in range(streams):
                sums = sums + load(at(first_slice, stream * slice_length + i), LANES, 0)
        result += reduce_sum(sums)
    return result


@njit(parallel=True)
def _multiply(threads: int, factor: float) -> float:
    """Run CHAINS multiply-adds at a time, in registers, none of which waits for another."""
    result = 0.0
    for _thread in prange(threads):
        x = splat(factor)
        a, b, c, d, e, f = splat(1), splat(2), splat(3), splat(4), splat(5), splat(6)
        g, h, i, j, k, m = splat(7), splat(8), splat(9), splat(10), splat(11), splat(12)
        for _ in range(ITERATIONS):
            a, b, c = multiply_add(x, x, a), multiply_add(x, x, b), multiply_add(x, x, c)
            d, e, f = multiply_add(x, x, d), multiply_add(x, x, e), multiply_add(x, x, f)
            g, h, i = multiply_add(x, x, g), multiply_add(x, x, h), multiply_add(x, x, i)
            j, k, m = multiply_add(x, x, j), multiply_add(x, x, k), multiply_add(x, x, m)
        result += reduce_sum(a + b + c + d + e + f + g + h + i + j + k + m)
    return result


def _best_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        started_at = time.perf_counter()
        work()
        times.append(time.perf_counter() - started_at)
    return min(times)


def memory_bandwidth() -> float:
    """The bytes a second that the fastest of several ways reads from RAM."""
    memory = mmap.mmap(-1, BUFFER_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    numbers = np.frombuffer(memory, np.float32)
    numbers.fill(1)
    ways: list[Callable[[], object]] = [torch.from_numpy(numbers).sum]
    ways += [partial(_read, numbers, usable_cores(), streams) for streams in (1, 2, 3, 4, 7)]
    return BUFFER_BYTES / min(map(_best_seconds, ways))


def peak_flops() -> float:
    """The float32 operations a second of the faster of the register loop and torch's matmul.

    With only 16 vector registers the loop's chains do not fit, and torch does better.
    """
    threads = usable_cores()
    loop_rate = threads * ITERATIONS * CHAINS * LANES / _best_seconds(partial(_multiply, threads, 0.001))
    square = torch.ones(2048, 2048)
    matmul_rate = len(square) ** 3 / _best_seconds(partial(torch.mm, square, square))
    return 2 * max(loop_rate, matmul_rate)  # a multiply-add is two operations


def print_limits() -> None:
    gigabytes = memory_bandwidth() / 1e9
    gigaflops = peak_flops() / 1e9
    print(f"This machine reads {gigabytes:.1f} GB/s, and multiplies at {gigaflops:.0f} GFLOP/s.", flush=True)


if __name__ == "__main__":
    print_limits()
