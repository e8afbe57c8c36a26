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

BYTES, TURNS, CHAINS = 1 << 30, 20_000_000, 12


@njit(parallel=True)
def _read(numbers: np.ndarray, threads: int, streams: int) -> float:
    """Each thread reads `streams` stretches side by side, which keeps more reads in flight."""
    each, result = len(numbers) // threads // streams // LANES * LANES, 0.0
    for thread in prange(threads):
        sums, mine = splat(0), at(numbers, thread * streams * each)
        for i in range(0, each, LANES):
            for stream in range(streams):
                sums = sums + load(at(mine, stream * each + i), LANES, 0)
        result += reduce_sum(sums)
    return result


@njit(parallel=True)
def _multiply(threads: int, factor: float) -> float:
    """CHAINS multiply-adds at a time, in registers, none of which waits for another."""
    result = 0.0
    for _thread in prange(threads):
        x = splat(factor)
        a, b, c, d, e, f = splat(1), splat(2), splat(3), splat(4), splat(5), splat(6)
        g, h, i, j, k, m = splat(7), splat(8), splat(9), splat(10), splat(11), splat(12)
        for _ in range(TURNS):
            a, b, c = multiply_add(x, x, a), multiply_add(x, x, b), multiply_add(x, x, c)
            d, e, f = multiply_add(x, x, d), multiply_add(x, x, e), multiply_add(x, x, f)
            g, h, i = multiply_add(x, x, g), multiply_add(x, x, h), multiply_add(x, x, i)
            j, k, m = multiply_add(x, x, j), multiply_add(x, x, k), multiply_add(x, x, m)
        result += reduce_sum(a + b + c + d + e + f + g + h + i + j + k + m)
    return result


def _least_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(6):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def read_rate() -> float:
    """Bytes a second."""
    memory = mmap.mmap(-1, BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    (numbers := np.frombuffer(memory, np.float32)).fill(1)
    ways: list[Callable[[], object]] = [torch.from_numpy(numbers).sum]
    ways += [partial(_read, numbers, usable_cores(), streams) for streams in (1, 2, 3, 4, 7)]
    return BYTES / min(map(_least_seconds, ways))


def arithmetic_rate() -> float:
    """Floating-point operations a second. With 16 registers the chains do not fit, and torch does better."""
    square, threads = torch.ones(2048, 2048), usable_cores()
    chains = threads * TURNS * CHAINS * LANES / _least_seconds(partial(_multiply, threads, 0.001))
    return 2 * max(chains, len(square) ** 3 / _least_seconds(partial(torch.mm, square, square)))


def print_limits() -> None:
    reading, multiplying = read_rate() / 1e9, arithmetic_rate() / 1e9
    print(f"This machine reads {reading:.1f} GB/s, and multiplies at {multiplying:.0f} GFLOP/s.", flush=True)


if __name__ == "__main__":
    print_limits()
