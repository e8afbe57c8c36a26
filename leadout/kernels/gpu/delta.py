"""Gated DeltaNet, as one recurrence for prefill, decoding and replay alike.

The first launch convolves every row of a sequence, replayed or new, into a scratch buffer. Each of its
programs owns some columns of one sequence, so no other reads the log and recent inputs that it rewrites.
The second reads only that buffer, and keeps a slice of one head's state in registers from row to row.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import DELTA_EPS
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import Batch, DeltaStates, DeltaWeights

_ROWS, _COLUMNS = 16, 128  # of the convolution's tile
_STATE = 2048  # elements for a program. It is one warp, so that its sums need no barriers
_DELTA_EPS = tl.constexpr(DELTA_EPS)


def gated_delta(gpu: Gpu, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
    (_, heads, key_size, value_size), (channels, taps) = states.recurrent.shape, weights.convolution.shape
    (tokens, width), sequences, guesses = x.shape, len(batch.page_tables), states.replay_log.shape[1]
    mixed, out = gpu.empty(tokens + sequences * guesses, width), gpu.empty(tokens, heads, value_size).zero_()
    shared = mixed, batch.starts, batch.page_tables, batch.page_tables.stride(0), guesses, width, channels
    gpu.launch(_convolve, sequences, triton.cdiv(width, _COLUMNS))(
        *(x, x.stride(0), weights.convolution.contiguous(), states.conv, states.replay_log, *shared),
        *(taps, triton.next_power_of_2(taps), triton.next_power_of_2(max(guesses, 1)), _ROWS, _COLUMNS),
    )
    keys = triton.next_power_of_2(key_size)
    values = min(max(_STATE // keys, 1), triton.next_power_of_2(value_size))
    gpu.launch(_recur, triton.cdiv(value_size, values), heads, sequences)(
        *(states.recurrent, weights.decay_rates, weights.decay_biases, out, *shared),
        *(heads, key_size, value_size, key_size**-0.5, keys, values),
        num_warps=1,
    )
    return out


@triton.jit(do_not_specialize=["seat_stride"])
def _convolve(
    x: tensor,
    x_stride: tensor,
    convolution: tensor,
    recent: tensor,
    logs: tensor,
    mixed: tensor,
    starts: tensor,
    seats: tensor,
    seat_stride: tensor,
    GUESSES: constexpr,
    WIDTH: constexpr,
    CHANNELS: constexpr,
    TAPS: constexpr,
    RECENT: constexpr,
    LOG: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    """The columns after the channels, which are for beta and the decay, are only copied."""
    sequence, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    begin, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if begin == end:
        return
    source, slot, replayed, certain, snapshot, snapshot_after = _read_seat(seats + sequence * seat_stride)
    rows, is_channel, log = replayed + end - begin, column < CHANNELS, logs + slot * GUESSES * WIDTH
    inputs = recent, source, log, replayed, x + begin * x_stride, x_stride, rows
    for first in range(0, rows, ROWS):
        row, total = first + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, COLUMNS), tl.float32)
        for tap in tl.static_range(TAPS):
            values = _read_inputs(inputs, row + tap - (TAPS - 1), column, WIDTH, CHANNELS, TAPS)
            total += values * tl.load(convolution + column * TAPS + tap, is_channel, 0.0)
        at, inside = (begin + sequence * GUESSES + row) * WIDTH + column, (row < rows) & (column < WIDTH)
        tl.store(mixed + at, tl.where(is_channel, total * tl.sigmoid(total), values), inside)

    entry, back = tl.arange(0, LOG)[:, None], tl.arange(0, RECENT)[:, None] - (TAPS - 1)
    uncertain = _read_inputs(inputs, certain + entry, column, WIDTH, CHANNELS, TAPS)
    for_seat = _read_inputs(inputs, certain + back, column, WIDTH, CHANNELS, TAPS)
    for_snapshot = _read_inputs(inputs, snapshot_after + back, column, WIDTH, CHANNELS, TAPS)
    tl.debug_barrier()  # one thread is about to overwrite what another has read
    tl.store(log + entry * WIDTH + column, uncertain, (certain + entry < rows) & (column < WIDTH))
    latest, kept = recent + (TAPS - 1 + back) * CHANNELS + column, is_channel & (back < 0)
    tl.store(latest + slot * (TAPS - 1) * CHANNELS, for_seat, kept)
    if snapshot >= 0:
        tl.store(latest + snapshot * (TAPS - 1) * CHANNELS, for_snapshot, kept)


@triton.jit
def _read_seat(seat: tensor) -> tuple[tensor, ...]:
    source, slot, replayed = tl.load(seat), tl.load(seat + 1), tl.load(seat + 2)
    return source, slot, replayed, tl.load(seat + 3), tl.load(seat + 4), tl.load(seat + 5)


@triton.jit
def _read_inputs(
    inputs: tensor, row: tensor, column: tensor, WIDTH: constexpr, CHANNELS: constexpr, TAPS: constexpr
) -> tensor:
    """A sequence's rows are those of its log and then of its run. Its recent inputs lie before row 0."""
    recent, source, log, replayed, run, run_stride, rows = inputs
    later = tl.where(row < replayed, log + row * WIDTH, run + (row - replayed) * run_stride)
    at = tl.where(row < 0, recent + ((source + 1) * (TAPS - 1) + row) * CHANNELS, later)
    width = tl.where(row < 0, tl.where(source < 0, 0, CHANNELS), tl.where(row < rows, WIDTH, 0))
    return tl.load(at + column, column < width, 0.0)


@triton.jit(do_not_specialize=["seat_stride"])
def _recur(
    matrices: tensor,
    decay_rates: tensor,
    decay_biases: tensor,
    out: tensor,
    mixed: tensor,
    starts: tensor,
    seats: tensor,
    seat_stride: tensor,
    GUESSES: constexpr,
    WIDTH: constexpr,
    CHANNELS: constexpr,
    HEADS: constexpr,
    KEY_SIZE: constexpr,
    VALUE_SIZE: constexpr,
    SCALE: constexpr,
    KEYS: constexpr,
    VALUES: constexpr,
) -> None:
    head, sequence = tl.program_id(1), tl.program_id(2)
    begin, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if begin == end:
        return
    source, slot, replayed, certain, snapshot, snapshot_after = _read_seat(seats + sequence * seat_stride)
    k, v = tl.arange(0, KEYS), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    KEY_WIDTH: tl.constexpr = (CHANNELS - HEADS * VALUE_SIZE) // 2  # of all the keys, and of the queries
    query_at = head // (HEADS * KEY_SIZE // KEY_WIDTH) * KEY_SIZE + k
    cell, inside = (head * KEY_SIZE + k[:, None]) * VALUE_SIZE + v, (k < KEY_SIZE)[:, None] & (v < VALUE_SIZE)
    state = tl.zeros((KEYS, VALUES), tl.float32)
    if source >= 0:
        state = tl.load(matrices + source * HEADS * KEY_SIZE * VALUE_SIZE + cell, inside, 0.0)
    rate, bias, done = tl.load(decay_rates + head), tl.load(decay_biases + head), tl.zeros((), tl.int64)

    # Up to the snapshot, then up to the last certain row, then the rest: all by the same instructions.
    for leg in range((snapshot < 0).to(tl.int32), 3):
        stop = tl.where(leg == 0, snapshot_after, tl.where(leg == 1, certain, replayed + end - begin))
        for row in tl.range(done, stop, num_stages=3):
            inputs = mixed + (begin + sequence * GUESSES + row) * WIDTH
            query = _unit(tl.load(inputs + query_at, k < KEY_SIZE, 0.0)) * SCALE
            key = _unit(tl.load(inputs + KEY_WIDTH + query_at, k < KEY_SIZE, 0.0))
            value = tl.load(inputs + 2 * KEY_WIDTH + head * VALUE_SIZE + v, v < VALUE_SIZE, 0.0)
            beta, step = tl.load(inputs + CHANNELS + head), tl.load(inputs + CHANNELS + HEADS + head) + bias
            state *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))  # softplus
            change = (value - tl.sum(state * key[:, None], 0)) / (1 + tl.exp(-beta))
            state += key[:, None] * change[None, :]
            at = ((begin + row - replayed) * HEADS + head) * VALUE_SIZE + v
            tl.store(out + at, tl.sum(state * query[:, None], 0), v < tl.where(row < replayed, 0, VALUE_SIZE))
        done, target = stop, tl.where(leg == 0, snapshot, slot)
        if leg < 2:
            tl.store(matrices + target * HEADS * KEY_SIZE * VALUE_SIZE + cell, state, inside)


@triton.jit
def _unit(vector: tensor) -> tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector) + _DELTA_EPS)
