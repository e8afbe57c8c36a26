"""Gated DeltaNet, as one recurrence for prefill, decoding and replay alike.

`delta_conv.py` first does all that is parallel in the tokens. The recurrence reads only its result, and
keeps a slice of one head's state in registers from row to row.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.gpu.delta_conv import load_state_slot, prepare_rows
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import Batch, DeltaStates, DeltaWeights

_STATE_ELEMENTS_PER_PROGRAM = 2048  # a program is one warp, so that its sums need no barriers


def gated_delta(
    gpu: Gpu, qkv: Tensor, ba: Tensor, weights: DeltaWeights, batch: Batch, states: DeltaStates, out: Tensor
) -> None:
    """Run the layer on `qkv`, [tokens, channels], and `ba`, [tokens, 2 * value heads].

    `out` is [tokens, value heads, value size]. Its rows for padding tokens are left as they are.
    """
    _, value_heads, key_size, value_size = states.recurrent.shape
    state_slots = batch.page_tables
    prepared = prepare_rows(gpu, qkv, ba, weights, batch, states)

    block_k = max(triton.next_power_of_2(key_size), 4)
    block_v = min(max(_STATE_ELEMENTS_PER_PROGRAM // block_k, 1), triton.next_power_of_2(value_size))
    gpu.launch(_delta_rule_kernel, triton.cdiv(value_size, block_v), value_heads, len(state_slots))(
        states.recurrent,
        out,
        prepared,
        batch.starts,
        state_slots,
        state_slots.stride(0),
        LOG_CAPACITY=states.replay_log.shape[1],
        CHANNELS=qkv.shape[1],
        HEADS=value_heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        BLOCK_K=block_k,
        BLOCK_V=block_v,
        num_warps=1,
        maxnreg=255,  # left to choose, the assembler takes fewer and spills
        # Every row of every batch goes through one loop of one binary, so all are rounded alike.
        enable_fp_fusion=True,
    )


@triton.jit(do_not_specialize=["starts", "state_slots", "state_slot_stride"])
def _delta_rule_kernel(
    recurrent_states: tensor,
    out: tensor,
    prepared: tensor,
    starts: tensor,
    state_slots: tensor,
    state_slot_stride: tensor,
    LOG_CAPACITY: constexpr,
    CHANNELS: constexpr,
    HEADS: constexpr,
    KEY_SIZE: constexpr,
    VALUE_SIZE: constexpr,
    BLOCK_K: constexpr,
    BLOCK_V: constexpr,
) -> None:
    """Apply the gated delta rule a row at a time. Grid: (blocks of values, value heads, sequences)."""
    WIDTH: tl.constexpr = CHANNELS + 2 * HEADS
    KEY_CHANNELS: tl.constexpr = (CHANNELS - HEADS * VALUE_SIZE) // 2  # the queries have as many
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    start = tl.load(starts + sequence)
    end = tl.load(starts + sequence + 1)
    if start == end:
        return
    state_slot = state_slots + sequence * state_slot_stride
    source, slot, replayed, certain, snapshot, snapshot_after = load_state_slot(state_slot)
    prepared += (start + sequence * LOG_CAPACITY) * WIDTH
    out += (start - replayed) * HEADS * VALUE_SIZE

    # In this order of the state's rows, a thread needs runs of 4 neighbouring keys, which are one load each.
    k_in_runs = tl.arange(0, 4)[:, None] + 4 * tl.arange(0, BLOCK_K // 4)[None, :]
    k = k_in_runs.reshape(BLOCK_K)
    v = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    key_head = head // (HEADS * KEY_SIZE // KEY_CHANNELS)
    query_column = key_head * KEY_SIZE + k_in_runs
    state_offsets = (head * KEY_SIZE + k[:, None]) * VALUE_SIZE + v
    state_mask = (k < KEY_SIZE)[:, None] & (v < VALUE_SIZE)
    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if source >= 0:
        source_state = recurrent_states + source * HEADS * KEY_SIZE * VALUE_SIZE
        state = tl.load(source_state + state_offsets, state_mask, 0.0)

    # Phase 0 runs up to the snapshot, if there is one, phase 1 up to the last certain row, and phase 2 over
    # the draft tokens. They share one loop, so that a row gets the same instructions in any of them.
    first_row = tl.zeros((), tl.int32)
    for phase in range((snapshot < 0).to(tl.int32), 3):
        end_row = tl.where(phase == 0, snapshot_after, tl.where(phase == 1, certain, replayed + end - start))
        end_row = end_row.to(tl.int32)
        for row in tl.range(first_row, end_row, num_stages=4):
            inputs = prepared + row * WIDTH
            query = tl.load(inputs + query_column, k_in_runs < KEY_SIZE, 0.0).reshape(BLOCK_K)
            key = tl.load(inputs + KEY_CHANNELS + query_column, k_in_runs < KEY_SIZE, 0.0).reshape(BLOCK_K)
            value = tl.load(inputs + 2 * KEY_CHANNELS + head * VALUE_SIZE + v, v < VALUE_SIZE, 0.0)
            beta = tl.load(inputs + CHANNELS + head)
            decay = tl.load(inputs + CHANNELS + HEADS + head)

            state *= decay
            delta = (value - tl.sum(state * key[:, None], 0)) * beta
            state += key[:, None] * delta[None, :]

            out_width = tl.where(row < replayed, 0, VALUE_SIZE)  # a replayed row has no output
            tl.store(
                out + (row * HEADS + head) * VALUE_SIZE + v, tl.sum(state * query[:, None], 0), v < out_width
            )
        first_row = end_row
        destination = tl.where(phase == 0, snapshot, slot)
        if phase < 2:
            destination_state = recurrent_states + destination * HEADS * KEY_SIZE * VALUE_SIZE
            tl.store(destination_state + state_offsets, state, state_mask)
