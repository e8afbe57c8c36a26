"""Gated DeltaNet, token by token, so that prefill, decoding and replay are the same arithmetic.

The columns of a head's recurrent state never interact. The state is therefore cut into strips of LANES
columns, each of which stays in the L1 cache while all the tokens pass over it.
"""

import math

import numpy as np
from numba import prange

from leadout.kernels.constants import DELTA_EPS
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import Pointer, at
from leadout.kernels.cpu.norm import sum_of_squares
from leadout.kernels.cpu.tasks import cdiv, claim_task
from leadout.kernels.cpu.vector import LANES, exp, load, multiply_add, splat, store

Array = np.ndarray
# The columns of `state_slots`, which are the fields of `StateSlot`.
_SOURCE, _SLOT, _REPLAYED, _CERTAIN, _SNAPSHOT, _SNAPSHOT_AFTER = range(6)
# A prepared row is one token's query, key and value for one head, and then these two numbers.
_BETA = -2
_DECAY = -1


@kernel
def gated_delta(
    x: Array,
    conv_weight: Array,
    decay_rates: Array,
    decay_biases: Array,
    starts: Array,
    state_slots: Array,
    recurrent_states: Array,
    conv_states: Array,
    replay_log: Array,
    threads: int,
) -> Array:
    """Run the layer: [tokens, channels + 2 * value heads] -> [tokens, value heads, value size].

    `conv_weight` is [conv kernel size, channels], and `state_slots` has a `StateSlot` for each sequence.
    """
    inputs, input_starts = _gather_inputs(x, starts, state_slots, conv_states, replay_log)
    _, value_heads, _, value_size = recurrent_states.shape
    out = np.zeros((len(x), value_heads, value_size), np.float32)
    counter = np.zeros(1, np.int64)
    for _thread in prange(threads):
        _run_tasks(
            counter,
            inputs,
            input_starts,
            conv_weight,
            decay_rates,
            decay_biases,
            starts,
            state_slots,
            recurrent_states,
            out,
        )
    return out


@helper
def _gather_inputs(
    x: Array, starts: Array, state_slots: Array, conv_states: Array, replay_log: Array
) -> tuple[Array, Array]:
    """Lay out each sequence's conv state, replayed rows and new rows one after another.

    Returns those rows, and the index of each sequence's first. It also stores the new conv states and
    replay logs, which are copies of some of the rows.
    """
    _, conv_rows, channels = conv_states.shape
    width = x.shape[1]
    log_capacity = replay_log.shape[1]
    inputs = np.empty((len(x) + len(state_slots) * (conv_rows + log_capacity), width), np.float32)
    input_starts = np.empty(len(state_slots), np.int64)
    first = 0
    for sequence in range(len(state_slots)):
        num_new = starts[sequence + 1] - starts[sequence]
        if num_new == 0:
            continue
        state_slot = at(state_slots, sequence)
        source = state_slot[_SOURCE]
        slot = state_slot[_SLOT]
        replayed = state_slot[_REPLAYED]
        certain = state_slot[_CERTAIN]
        num_draft = replayed + num_new - certain
        if num_draft < 0 or max(replayed, num_draft) > log_capacity:
            raise ValueError("a sequence's draft tokens do not fit its replay log")

        for row in range(conv_rows):
            for i in range(channels):
                inputs[first + row, i] = conv_states[source, row, i] if source >= 0 else 0
        _copy(at(inputs, first + conv_rows), at(replay_log, slot), replayed * width)
        _copy(at(inputs, first + conv_rows + replayed), at(x, starts[sequence]), num_new * width)

        _copy(at(replay_log, slot), at(inputs, first + conv_rows + certain), num_draft * width)
        for row in range(conv_rows):
            _copy(at(conv_states, (slot, row)), at(inputs, first + certain + row), channels)
            if state_slot[_SNAPSHOT] >= 0:
                snapshot_row = at(inputs, first + state_slot[_SNAPSHOT_AFTER] + row)
                _copy(at(conv_states, (state_slot[_SNAPSHOT], row)), snapshot_row, channels)
        input_starts[sequence] = first
        first += conv_rows + replayed + num_new
    return inputs, input_starts


@helper
def _copy(destination: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(at(destination, i), count - i, load(at(source, i), count - i, 0))


@helper
def _run_tasks(
    counter: Array,
    inputs: Array,
    input_starts: Array,
    conv_weight: Array,
    decay_rates: Array,
    decay_biases: Array,
    starts: Array,
    state_slots: Array,
    recurrent_states: Array,
    out: Array,
) -> None:
    """Run one thread's share of the layer. A task is one value head of one sequence."""
    _, value_heads, key_size, value_size = recurrent_states.shape
    conv_kernel_size, channels = conv_weight.shape
    key_channels = (channels - value_heads * value_size) // 2
    strips = np.empty((cdiv(value_size, LANES), key_size, LANES), np.float32)
    prepared = np.empty((len(inputs), 2 * key_size + value_size + 2), np.float32)

    for _ in range(len(state_slots) * value_heads):
        sequence, head = divmod(claim_task(counter), value_heads)
        if sequence >= len(state_slots):
            break
        num_new = starts[sequence + 1] - starts[sequence]
        if num_new == 0:
            continue
        state_slot = at(state_slots, sequence)
        num_rows = state_slot[_REPLAYED] + num_new
        key_head = head * key_channels // (value_heads * key_size)
        query_channel = key_head * key_size
        key_channel = key_channels + query_channel
        value_channel = 2 * key_channels + head * value_size

        for row in range(num_rows):
            window_start = input_starts[sequence] + row
            query = at(prepared, row)
            key = at(query, key_size)
            value = at(query, 2 * key_size)
            _convolve_silu(inputs, window_start, conv_weight, query_channel, key_size, query)
            _convolve_silu(inputs, window_start, conv_weight, key_channel, key_size, key)
            _convolve_silu(inputs, window_start, conv_weight, value_channel, value_size, value)
            _l2_normalize(query, key_size, key_size**-0.5)
            _l2_normalize(key, key_size, 1.0)

            gate_inputs = at(inputs, (window_start + conv_kernel_size - 1, channels + head))
            beta_input = gate_inputs[0]
            decay_input = gate_inputs[value_heads] + decay_biases[head]
            softplus = max(decay_input, 0) + math.log1p(math.exp(-abs(decay_input)))
            prepared[row, _BETA] = 1 / (1 + math.exp(-beta_input))
            prepared[row, _DECAY] = math.exp(-decay_rates[head] * softplus)

        source = state_slot[_SOURCE]
        for i in range(key_size):  # outermost, to read the state in the order of memory
            for strip in range(len(strips)):
                # With no source, loading no columns gives zeros.
                num_columns = value_size - strip * LANES if source >= 0 else 0
                stored = load(at(recurrent_states, (source, head, i, strip * LANES)), num_columns, 0)
                store(at(strips, (strip, i)), LANES, stored)
        for strip in range(len(strips)):
            _scan_strip(
                at(strips, strip),
                prepared,
                num_rows,
                state_slot,
                recurrent_states,
                head,
                strip * LANES,
                out,
                starts[sequence],
            )


@helper
def _convolve_silu(
    inputs: Array, window_start: int, conv_weight: Array, first_channel: int, count: int, out: Pointer
) -> None:
    """Apply the causal convolution and SiLU to `count` channels, over the rows from `window_start` on."""
    for i in range(0, count, LANES):
        total = splat(0)
        for offset in range(len(conv_weight)):
            weights = load(at(conv_weight, (offset, first_channel + i)), count - i, 0)
            values = load(at(inputs, (window_start + offset, first_channel + i)), count - i, 0)
            total = multiply_add(weights, values, total)
        store(at(out, i), count - i, total / (splat(1) + exp(splat(0) - total)))


@helper
def _l2_normalize(values: Pointer, count: int, length: float) -> None:
    """Scale a vector, in place, to the given length."""
    factor = np.float32(length / np.sqrt(sum_of_squares(values, count) + DELTA_EPS))
    for i in range(count):
        values[i] *= factor


@helper
def _scan_strip(
    strip: Pointer,
    prepared: Array,
    num_rows: int,
    state_slot: Pointer,
    recurrent_states: Array,
    head: int,
    first_column: int,
    out: Array,
    first_token: int,
) -> None:
    """Apply the delta rule for a sequence's rows to one strip of a head's state, [key size, LANES].

    It writes the new tokens' outputs, and stores the state where `state_slot` says. For each row, one sweep
    of the strip updates the state, multiplies it by the query, and multiplies it by the next row's key.
    """
    key_size = recurrent_states.shape[2]
    num_columns = recurrent_states.shape[3] - first_column
    replayed = state_slot[_REPLAYED]
    destinations = (
        (state_slot[_SLOT], state_slot[_CERTAIN]),
        (state_slot[_SNAPSHOT], state_slot[_SNAPSHOT_AFTER]),
    )

    key_times_state = splat(0)
    for i in range(key_size):
        state = load(at(strip, i * LANES), LANES, 0)
        key_times_state = multiply_add(splat(prepared[0, key_size + i]), state, key_times_state)

    for row in range(num_rows + 1):
        for slot, store_after in destinations:
            if slot >= 0 and store_after == row:
                for i in range(key_size):
                    state = load(at(strip, i * LANES), LANES, 0)
                    store(at(recurrent_states, (slot, head, i, first_column)), num_columns, state)
        if row == num_rows:
            break

        query = at(prepared, row)
        key = at(prepared, (row, key_size))
        next_key = at(prepared, (min(row + 1, num_rows - 1), key_size))
        value = load(at(key, key_size + first_column), num_columns, 0)
        beta = splat(prepared[row, _BETA])
        decay = splat(prepared[row, _DECAY])
        delta = beta * (value - decay * key_times_state)

        key_times_state = splat(0)
        output = splat(0)
        for i in range(key_size):
            state = multiply_add(splat(key[i]), delta, decay * load(at(strip, i * LANES), LANES, 0))
            store(at(strip, i * LANES), LANES, state)
            output = multiply_add(splat(query[i]), state, output)
            key_times_state = multiply_add(splat(next_key[i]), state, key_times_state)
        if row >= replayed:
            store(at(out, (first_token + row - replayed, head, first_column)), num_columns, output)
