"""Gated DeltaNet, token by token, so that prefill, decoding and replay are the same arithmetic.

The columns of a head's state never meet. It is therefore cut into strips of LANES columns, each of
which stays in the L1 cache while all the tokens pass over it.
"""

import math
from typing import Any

import numpy as np
from numba import prange

from leadout.kernels.constants import DELTA_EPS
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import at, claim
from leadout.kernels.cpu.rows import sum_of_squares
from leadout.kernels.cpu.vector import LANES, exp, load, multiply_add, splat, store

Array = np.ndarray
_SOURCE, _SLOT, _REPLAYED, _CERTAIN, _SNAPSHOT, _SNAPSHOT_AFTER = range(6)  # the fields of a Seat


@kernel
def gated_delta(
    x: Array,
    convolution: Array,
    rates: Array,
    biases: Array,
    starts: Array,
    seats: Array,
    matrices: Array,
    recent: Array,
    logs: Array,
    threads: int,
) -> Array:
    """`convolution` is [taps, channels]."""
    inputs, firsts = _line_up(x, starts, seats, recent, logs)
    out, jobs = np.zeros((len(x), matrices.shape[1], matrices.shape[3]), np.float32), np.zeros(1, np.int64)
    for _ in prange(threads):
        _take_jobs(jobs, inputs, firsts, convolution, rates, biases, starts, seats, matrices, out)
    return out


@helper
def _line_up(x: Array, starts: Array, seats: Array, recent: Array, logs: Array) -> tuple[Array, Array]:
    """Each sequence's recent, replayed and new inputs, and where they begin. Stores those it must keep."""
    (_, history, channels), width = recent.shape, x.shape[1]
    inputs = np.empty((len(x) + len(seats) * (history + logs.shape[1]), width), np.float32)
    firsts, first = np.empty(len(seats), np.int64), 0
    for sequence in range(len(seats)):
        seat, run = at(seats, sequence), starts[sequence + 1] - starts[sequence]
        if run == 0:
            continue
        slot, replayed, certain = seat[_SLOT], seat[_REPLAYED], seat[_CERTAIN]
        guesses = replayed + run - certain
        if guesses < 0 or max(replayed, guesses) > logs.shape[1]:
            raise ValueError("a seat's guesses do not fit its log")
        for row in range(history):
            for i in range(channels):
                inputs[first + row, i] = recent[seat[_SOURCE], row, i] if seat[_SOURCE] >= 0 else 0
        _copy(at(inputs, first + history), at(logs, slot), replayed * width)
        _copy(at(inputs, first + history + replayed), at(x, starts[sequence]), run * width)
        _copy(at(logs, slot), at(inputs, first + history + certain), guesses * width)
        for row in range(history):
            _copy(at(recent, (slot, row)), at(inputs, first + certain + row), channels)
            if seat[_SNAPSHOT] >= 0:
                _copy(
                    at(recent, (seat[_SNAPSHOT], row)),
                    at(inputs, first + seat[_SNAPSHOT_AFTER] + row),
                    channels,
                )
        firsts[sequence] = first
        first += history + replayed + run
    return inputs, firsts


@helper
def _copy(out: Any, source: Any, count: int) -> None:
    for i in range(0, count, LANES):
        store(at(out, i), count - i, load(at(source, i), count - i, 0))


@helper
def _take_jobs(
    jobs: Array,
    inputs: Array,
    firsts: Array,
    convolution: Array,
    rates: Array,
    biases: Array,
    starts: Array,
    seats: Array,
    matrices: Array,
    out: Array,
) -> None:
    """A job is one value head of one sequence."""
    (_, heads, key_size, value_size), (taps, channels) = matrices.shape, convolution.shape
    all_keys = (channels - heads * value_size) // 2
    strips = np.empty((-(-value_size // LANES), key_size, LANES), np.float32)
    # Each row's query, key and value, then its beta and its decay.
    tokens = np.empty((len(inputs), 2 * key_size + value_size + 2), np.float32)
    for _ in range(len(seats) * heads):
        sequence, head = divmod(claim(jobs), heads)
        if sequence >= len(seats):
            break
        seat, start, end = at(seats, sequence), starts[sequence], starts[sequence + 1]
        if start == end:
            continue
        count, query = seat[_REPLAYED] + end - start, head * all_keys // (heads * key_size) * key_size
        for row in range(count):
            oldest, token = firsts[sequence] + row, at(tokens, row)
            _convolve(inputs, oldest, convolution, query, key_size, token)
            _convolve(inputs, oldest, convolution, all_keys + query, key_size, at(token, key_size))
            value = 2 * all_keys + head * value_size
            _convolve(inputs, oldest, convolution, value, value_size, at(token, 2 * key_size))
            _normalise(token, key_size, key_size**-0.5)
            _normalise(at(token, key_size), key_size, 1.0)
            gates = at(inputs, (oldest + taps - 1, channels + head))
            step = gates[heads] + biases[head]
            softplus = max(step, 0) + math.log1p(math.exp(-abs(step)))
            tokens[row, -2], tokens[row, -1] = (
                1 / (1 + math.exp(-gates[0])),
                math.exp(-rates[head] * softplus),
            )
        for i in range(key_size):  # in the order of memory
            for strip in range(len(strips)):
                source, columns = (
                    at(matrices, (seat[_SOURCE], head, i, strip * LANES)),
                    value_size - strip * LANES,
                )
                store(at(strips, (strip, i)), LANES, load(source, columns if seat[_SOURCE] >= 0 else 0, 0))
        for strip in range(len(strips)):
            _scan(at(strips, strip), tokens, count, seat, matrices, head, strip * LANES, out, start)


@helper
def _convolve(inputs: Array, oldest: int, convolution: Array, channel: int, count: int, out: Any) -> None:
    for i in range(0, count, LANES):
        mixed = splat(0)
        for tap in range(len(convolution)):
            weights = load(at(convolution, (tap, channel + i)), count - i, 0)
            mixed = multiply_add(weights, load(at(inputs, (oldest + tap, channel + i)), count - i, 0), mixed)
        store(at(out, i), count - i, mixed / (splat(1) + exp(splat(0) - mixed)))


@helper
def _normalise(values: Any, count: int, length: float) -> None:
    factor = np.float32(length / np.sqrt(sum_of_squares(values, count) + DELTA_EPS))
    for i in range(count):
        values[i] *= factor


@helper
def _scan(
    strip: Any,
    tokens: Array,
    count: int,
    seat: Any,
    matrices: Array,
    head: int,
    column: int,
    out: Array,
    start: int,
) -> None:
    """One sweep of the strip writes a token, answers its query, and looks up the next token's key."""
    key_size, columns = matrices.shape[2], matrices.shape[3] - column
    recalled = splat(0)
    for i in range(key_size):
        recalled = multiply_add(
            splat(tokens[0, key_size + i]), load(at(strip, i * LANES), LANES, 0), recalled
        )
    for row in range(count + 1):
        for slot, after in (seat[_SLOT], seat[_CERTAIN]), (seat[_SNAPSHOT], seat[_SNAPSHOT_AFTER]):
            if slot >= 0 and after == row:
                for i in range(key_size):
                    store(
                        at(matrices, (slot, head, i, column)), columns, load(at(strip, i * LANES), LANES, 0)
                    )
        if row == count:
            break
        query, key, next_key = (
            at(tokens, row),
            at(tokens, (row, key_size)),
            at(tokens, (min(row + 1, count - 1), key_size)),
        )
        beta, decay = splat(tokens[row, -2]), splat(tokens[row, -1])
        change = beta * (load(at(key, key_size + column), columns, 0) - decay * recalled)
        recalled, answer = splat(0), splat(0)
        for i in range(key_size):
            line = multiply_add(splat(key[i]), change, decay * load(at(strip, i * LANES), LANES, 0))
            store(at(strip, i * LANES), LANES, line)
            answer = multiply_add(splat(query[i]), line, answer)
            recalled = multiply_add(splat(next_key[i]), line, recalled)
        if row >= seat[_REPLAYED]:
            store(at(out, (start + row - seat[_REPLAYED], head, column)), columns, answer)
