"""Gated DeltaNet, as one recurrence for prefill, decoding and replay alike.

A sequence's rows are the replayed ones from its log, then its new tokens. The first launch convolves them
all into a scratch buffer. Each of its programs owns some columns of one sequence, so no other reads the
replay log and conv state that it rewrites. The second launch reads only that buffer, and keeps a slice of
one head's recurrent state in registers from row to row.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import DELTA_EPS
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import Batch, DeltaStates, DeltaWeights

_CONV_BLOCK_ROWS = 16
_CONV_BLOCK_COLUMNS = 128
_STATE_ELEMENTS_PER_PROGRAM = 2048  # a program is one warp, so that its sums need no barriers
_DELTA_EPS = tl.constexpr(DELTA_EPS)


def gated_delta(gpu: Gpu, x: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates) -> Tensor:
    """Run the layer: [tokens, channels + 2 * value heads] -> [tokens, value heads, value size]."""
    num_tokens, width = x.shape
    _, value_heads, key_size, value_size = states.recurrent.shape
    channels, conv_kernel_size = weights.convolution.shape
    log_capacity = states.replay_log.shape[1]
    state_slots = batch.page_tables
    num_sequences = len(state_slots)

    # Each sequence has room for a full replay log as well as for its new tokens.
    convolved = gpu.empty(num_tokens + num_sequences * log_capacity, width)
    out = gpu.empty(num_tokens, value_heads, value_size).zero_()
    gpu.launch(_causal_conv_kernel, num_sequences, triton.cdiv(width, _CONV_BLOCK_COLUMNS))(
        x,
        x.stride(0),
        weights.convolution.contiguous(),
        states.conv,
        states.replay_log,
        convolved,
        batch.starts,
        state_slots,
        state_slots.stride(0),
        LOG_CAPACITY=log_capacity,
        WIDTH=width,
        CHANNELS=channels,
        KERNEL_SIZE=conv_kernel_size,
        BLOCK_CONV=triton.next_power_of_2(conv_kernel_size),
        BLOCK_LOG=triton.next_power_of_2(max(log_capacity, 1)),
        BLOCK_ROWS=_CONV_BLOCK_ROWS,
        BLOCK_COLUMNS=_CONV_BLOCK_COLUMNS,
    )

    block_k = triton.next_power_of_2(key_size)
    block_v = min(max(_STATE_ELEMENTS_PER_PROGRAM // block_k, 1), triton.next_power_of_2(value_size))
    gpu.launch(_delta_rule_kernel, triton.cdiv(value_size, block_v), value_heads, num_sequences)(
        states.recurrent,
        weights.decay_rates,
        weights.decay_biases,
        out,
        convolved,
        batch.starts,
        state_slots,
        state_slots.stride(0),
        LOG_CAPACITY=log_capacity,
        WIDTH=width,
        CHANNELS=channels,
        HEADS=value_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        SCALE=key_size**-0.5,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        num_warps=1,
    )
    return out


@triton.jit(do_not_specialize=["state_slot_stride"])
def _causal_conv_kernel(
    x: tensor,
    x_stride: tensor,
    conv_weight: tensor,
    conv_states: tensor,
    replay_logs: tensor,
    convolved: tensor,
    starts: tensor,
    state_slots: tensor,
    state_slot_stride: tensor,
    LOG_CAPACITY: constexpr,
    WIDTH: constexpr,
    CHANNELS: constexpr,
    KERNEL_SIZE: constexpr,
    BLOCK_CONV: constexpr,
    BLOCK_LOG: constexpr,
    BLOCK_ROWS: constexpr,
    BLOCK_COLUMNS: constexpr,
) -> None:
    """Apply the convolution and SiLU, then store the new conv state and replay log.

    Grid: (sequences, blocks of columns). The columns after the channels, which are the inputs to beta and
    to the decay, are only copied.
    """
    sequence = tl.program_id(0)
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    start = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    if start == end:
        return
    state_slot = state_slots + sequence * state_slot_stride
    source, slot, replayed, certain, snapshot, snapshot_after = _load_state_slot(state_slot)
    num_rows = replayed + end - start
    is_channel = column < CHANNELS
    replay_log = replay_logs + slot * LOG_CAPACITY * WIDTH
    inputs = (conv_states, source, replay_log, replayed, x + start * x_stride, x_stride, num_rows)

    for first_row in range(0, num_rows, BLOCK_ROWS):
        row = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for i in tl.static_range(KERNEL_SIZE):
            values = _load_inputs(inputs, row + i - (KERNEL_SIZE - 1), column, WIDTH, CHANNELS, KERNEL_SIZE)
            total += values * tl.load(conv_weight + column * KERNEL_SIZE + i, is_channel, 0.0)
        offsets = (start + sequence * LOG_CAPACITY + row) * WIDTH + column
        mask = (row < num_rows) & (column < WIDTH)
        # The loop's last `values` are the rows' own inputs.
        tl.store(convolved + offsets, tl.where(is_channel, total * tl.sigmoid(total), values), mask)

    log_row = tl.arange(0, BLOCK_LOG)[:, None]
    lag = tl.arange(0, BLOCK_CONV)[:, None] - (KERNEL_SIZE - 1)  # negative for the rows of a conv state
    new_log = _load_inputs(inputs, certain + log_row, column, WIDTH, CHANNELS, KERNEL_SIZE)
    new_conv_state = _load_inputs(inputs, certain + lag, column, WIDTH, CHANNELS, KERNEL_SIZE)
    snapshot_conv_state = _load_inputs(inputs, snapshot_after + lag, column, WIDTH, CHANNELS, KERNEL_SIZE)
    tl.debug_barrier()  # one thread is about to overwrite what another has read

    tl.store(
        replay_log + log_row * WIDTH + column, new_log, (certain + log_row < num_rows) & (column < WIDTH)
    )
    in_slot_0 = conv_states + (KERNEL_SIZE - 1 + lag) * CHANNELS + column
    conv_mask = is_channel & (lag < 0)
    tl.store(in_slot_0 + slot * (KERNEL_SIZE - 1) * CHANNELS, new_conv_state, conv_mask)
    if snapshot >= 0:
        tl.store(in_slot_0 + snapshot * (KERNEL_SIZE - 1) * CHANNELS, snapshot_conv_state, conv_mask)


@triton.jit
def _load_state_slot(state_slot: tensor) -> tuple[tensor, ...]:
    """Load the fields of a `StateSlot`."""
    source = tl.load(state_slot)
    slot = tl.load(state_slot + 1)
    replayed = tl.load(state_slot + 2)
    certain = tl.load(state_slot + 3)
    snapshot = tl.load(state_slot + 4)
    snapshot_after = tl.load(state_slot + 5)
    return source, slot, replayed, certain, snapshot, snapshot_after


@triton.jit
def _load_inputs(
    inputs: tensor, row: tensor, column: tensor, WIDTH: constexpr, CHANNELS: constexpr, KERNEL_SIZE: constexpr
) -> tensor:
    """Load rows of a sequence's inputs: its conv state before row 0, then its log, then its new tokens."""
    conv_states, source, replay_log, replayed, new_tokens, x_stride, num_rows = inputs
    pointers = tl.where(row < replayed, replay_log + row * WIDTH, new_tokens + (row - replayed) * x_stride)
    pointers = tl.where(row < 0, conv_states + ((source + 1) * (KERNEL_SIZE - 1) + row) * CHANNELS, pointers)
    conv_width = tl.where(source < 0, 0, CHANNELS)  # with no source, the conv state is zeros
    row_width = tl.where(row < 0, conv_width, tl.where(row < num_rows, WIDTH, 0))
    return tl.load(pointers + column, column < row_width, 0.0)


@triton.jit(do_not_specialize=["state_slot_stride"])
def _delta_rule_kernel(
    recurrent_states: tensor,
    decay_rates: tensor,
    decay_biases: tensor,
    out: tensor,
    convolved: tensor,
    starts: tensor,
    state_slots: tensor,
    state_slot_stride: tensor,
    LOG_CAPACITY: constexpr,
    WIDTH: constexpr,
    CHANNELS: constexpr,
    HEADS: constexpr,
    KEY_SIZE: constexpr,
    VALUE_SIZE: constexpr,
    SCALE: constexpr,
    BLOCK_K: constexpr,
    BLOCK_V: constexpr,
) -> None:
    """Apply the gated delta rule a row at a time. Grid: (blocks of values, value heads, sequences)."""
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    start = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    if start == end:
        return
    state_slot = state_slots + sequence * state_slot_stride
    source, slot, replayed, certain, snapshot, snapshot_after = _load_state_slot(state_slot)

    k = tl.arange(0, BLOCK_K)
    v = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    KEY_CHANNELS: tl.constexpr = (CHANNELS - HEADS * VALUE_SIZE) // 2  # the queries have as many
    key_head = head // (HEADS * KEY_SIZE // KEY_CHANNELS)
    query_column = key_head * KEY_SIZE + k
    state_offsets = (head * KEY_SIZE + k[:, None]) * VALUE_SIZE + v
    state_mask = (k < KEY_SIZE)[:, None] & (v < VALUE_SIZE)
    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if source >= 0:
        source_state = recurrent_states + source * HEADS * KEY_SIZE * VALUE_SIZE
        state = tl.load(source_state + state_offsets, state_mask, 0.0)
    decay_rate = tl.load(decay_rates + head)
    decay_bias = tl.load(decay_biases + head)

    # Phase 0 runs up to the snapshot, if there is one, phase 1 up to the last certain row, and phase 2 over
    # the draft tokens. They share one loop, so that a row gets the same instructions in any of them.
    first_row = tl.zeros((), tl.int64)
    for phase in range((snapshot < 0).to(tl.int32), 3):
        end_row = tl.where(phase == 0, snapshot_after, tl.where(phase == 1, certain, replayed + end - start))
        for row in tl.range(first_row, end_row, num_stages=3):
            inputs = convolved + (start + sequence * LOG_CAPACITY + row) * WIDTH
            query = _l2_normalize(tl.load(inputs + query_column, k < KEY_SIZE, 0.0)) * SCALE
            key = _l2_normalize(tl.load(inputs + KEY_CHANNELS + query_column, k < KEY_SIZE, 0.0))
            value = tl.load(inputs + 2 * KEY_CHANNELS + head * VALUE_SIZE + v, v < VALUE_SIZE, 0.0)
            beta_input = tl.load(inputs + CHANNELS + head)
            decay_input = tl.load(inputs + CHANNELS + HEADS + head) + decay_bias

            softplus = tl.maximum(decay_input, 0.0) + tl.log(1 + tl.exp(-tl.abs(decay_input)))
            state *= tl.exp(-decay_rate * softplus)
            delta = (value - tl.sum(state * key[:, None], 0)) / (1 + tl.exp(-beta_input))
            state += key[:, None] * delta[None, :]

            out_offsets = ((start + row - replayed) * HEADS + head) * VALUE_SIZE + v
            out_width = tl.where(row < replayed, 0, VALUE_SIZE)  # a replayed row has no output
            tl.store(out + out_offsets, tl.sum(state * query[:, None], 0), v < out_width)
        first_row = end_row
        destination = tl.where(phase == 0, snapshot, slot)
        if phase < 2:
            destination_state = recurrent_states + destination * HEADS * KEY_SIZE * VALUE_SIZE
            tl.store(destination_state + state_offsets, state, state_mask)


@triton.jit
def _l2_normalize(vector: tensor) -> tensor:
    return vector * tl.rsqrt(tl.sum(vector * vector) + _DELTA_EPS)
