"""The step kernels that build a pass's inputs, in Triton. See `StepKernels`.

No size is a constant or is specialised, so each kernel compiles only once.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels import step
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import StateSlot
from leadout.kernels.step import InputFormat, PassInputs, SequenceState

BLOCK = tl.constexpr(128)  # more than the largest block of draft tokens
ROW = tl.constexpr(step.ROW)
NUM_SAMPLES = tl.constexpr(step.NUM_SAMPLES)
_MAX_START = tl.constexpr(step.MAX_START)
_START_OFFSET = tl.constexpr(step.START_OFFSET)
_MAX_END = tl.constexpr(step.MAX_END)
_END_OFFSET = tl.constexpr(step.END_OFFSET)
_POSITION_OFFSET = tl.constexpr(step.POSITION_OFFSET)
_NUM_RUN_COLUMNS = tl.constexpr(step.NUM_RUN_COLUMNS)
_SOURCE = tl.constexpr(step.SOURCE)
_SLOT = tl.constexpr(step.SLOT)
_MAX_STORED = tl.constexpr(step.MAX_STORED)
_SNAPSHOT = tl.constexpr(step.SNAPSHOT)
_SNAPSHOT_LENGTH = tl.constexpr(step.SNAPSHOT_LENGTH)
_NUM_STATE_COLUMNS = tl.constexpr(step.NUM_STATE_COLUMNS)
_STATE_SLOT_FIELDS = tl.constexpr(len(StateSlot._fields))
_PAGE_SIZE = tl.constexpr(PAGE_SIZE)
_TABLE_BLOCK = tl.constexpr(1024)


def prepare_inputs(
    gpu: Gpu, state: SequenceState, runs: Tensor, input_format: InputFormat, inputs: PassInputs
) -> None:
    """One program fills each run's part of the inputs, and one more fills the padding."""
    gpu.launch(_prepare_inputs, len(runs) + 1)(
        runs,
        state.token_ids,
        state.num_tokens,
        state.num_draft_tokens,
        state.temperatures,
        state.top_ks,
        state.top_ps,
        state.seeds,
        inputs.token_ids,
        inputs.positions,
        inputs.hidden_state_indices,
        inputs.starts,
        inputs.logits_indices,
        *inputs.sampling,
        state.token_ids.stride(0),
        len(state.num_tokens),
        len(inputs.token_ids),
        len(inputs.starts),
        len(inputs.logits_indices),
        *input_format,
    )


def prepare_pages(
    gpu: Gpu, runs: Tensor, inputs: PassInputs, all_tables: Tensor, slots: Tensor, page_tables: Tensor
) -> None:
    """One program for each sequence, padding included."""
    gpu.launch(_prepare_pages, len(page_tables))(
        runs,
        inputs.starts,
        inputs.positions,
        all_tables,
        slots,
        page_tables,
        all_tables.stride(0),
        page_tables.shape[1],
        len(slots),
    )


def prepare_states(
    gpu: Gpu, state: SequenceState, runs: Tensor, state_runs: Tensor, inputs: PassInputs, state_slots: Tensor
) -> None:
    """One program for each sequence, padding included."""
    gpu.launch(_prepare_states, len(state_slots))(
        runs, state_runs, state.num_tokens, inputs.starts, inputs.positions, state_slots, num_warps=1
    )


@triton.jit
def run_column(runs: tensor, run: tensor, COLUMN: constexpr) -> tensor:
    return tl.load(runs + run * _NUM_RUN_COLUMNS + COLUMN)


@triton.jit
def first_sample_of(runs: tensor, run: tensor) -> tensor:
    """The number of samples that are set aside for the runs before this one."""
    totals = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, run, BLOCK):
        earlier = first + tl.arange(0, BLOCK)
        totals += tl.load(runs + earlier * _NUM_RUN_COLUMNS + NUM_SAMPLES, earlier < run, 0)
    return tl.sum(totals)


@triton.jit
def _resolve(
    runs: tensor, run: tensor, num_tokens: tensor, num_draft_tokens: tensor, mask_token: tensor
) -> tuple[tensor, tensor]:
    """The index of the first token of a run, or of each of several, and its number of tokens."""
    row = run_column(runs, run, ROW)
    length = tl.load(num_tokens + row)
    end_offset = run_column(runs, run, _END_OFFSET)
    end_offset = tl.where(mask_token < 0, tl.minimum(end_offset, tl.load(num_draft_tokens + row)), end_offset)
    start = tl.minimum(run_column(runs, run, _MAX_START), length + run_column(runs, run, _START_OFFSET))
    end = tl.minimum(run_column(runs, run, _MAX_END), length + end_offset)
    return start, tl.maximum(end - start, 0)


@triton.jit(
    do_not_specialize=[
        "token_stride",
        "num_rows",
        "padded_tokens",
        "padded_starts",
        "padded_samples",
        *InputFormat._fields,
    ]
)
def _prepare_inputs(
    runs: tensor,
    all_token_ids: tensor,
    num_tokens: tensor,
    num_draft_tokens: tensor,
    row_temperatures: tensor,
    row_top_ks: tensor,
    row_top_ps: tensor,
    row_seeds: tensor,
    token_ids: tensor,
    positions: tensor,
    hidden_state_indices: tensor,
    starts: tensor,
    logits_indices: tensor,
    temperatures: tensor,
    top_ks: tensor,
    top_ps: tensor,
    seeds: tensor,
    sample_positions: tensor,
    token_stride: tensor,
    num_rows: tensor,
    padded_tokens: tensor,
    padded_starts: tensor,
    padded_samples: tensor,
    vocab_size: tensor,
    mask_token: tensor,
    sample_offset: tensor,
    hidden_state_offset: tensor,
    ring_size: tensor,
) -> None:
    run = tl.program_id(0)
    totals = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, run, BLOCK):
        earlier = first + tl.arange(0, BLOCK)
        _, counts = _resolve(runs, tl.minimum(earlier, run - 1), num_tokens, num_draft_tokens, mask_token)
        totals += tl.where(earlier < run, counts, 0)
    first_token = tl.sum(totals)
    first_sample = first_sample_of(runs, run)

    # The padding is treated as one more run, which has no tokens and owns all the entries that are left.
    is_padding = run == tl.num_programs(0) - 1
    described = tl.where(is_padding, 0, run)
    row = run_column(runs, described, ROW)
    start, count = _resolve(runs, described, num_tokens, num_draft_tokens, mask_token)
    count = tl.where(is_padding, 0, count)
    own_tokens = tl.where(is_padding, padded_tokens - first_token, count)
    own_starts = tl.where(is_padding, padded_starts - run, 1)
    own_samples = tl.where(
        is_padding, padded_samples - first_sample, run_column(runs, described, NUM_SAMPLES)
    )

    for first in range(0, own_starts, BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        tl.store(starts + run + offsets, first_token, offsets < own_starts)

    first_masked = tl.where(mask_token >= 0, tl.load(num_tokens + row), start + count)
    position_offset = run_column(runs, described, _POSITION_OFFSET)
    for first in range(0, own_tokens.to(tl.int32), BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        owned = offsets < own_tokens
        real = offsets < count
        index = start + offsets
        token = tl.load(all_token_ids + row * token_stride + index, real, 0)
        token = tl.where(real & (index >= first_masked), mask_token, token)
        in_ring = row * ring_size + (index + hidden_state_offset + ring_size) % ring_size
        tl.store(token_ids + first_token + offsets, tl.where(token < vocab_size, token, 0), owned)
        tl.store(positions + first_token + offsets, tl.where(real, index - position_offset, 0), owned)
        in_buffer = tl.where(real, in_ring, num_rows * ring_size)
        tl.store(hidden_state_indices + first_token + offsets, in_buffer, owned)

    num_real = tl.minimum(own_samples, count)
    for first in range(0, own_samples.to(tl.int32), BLOCK):
        offsets = first + tl.arange(0, BLOCK)
        owned = offsets < own_samples
        real = offsets < num_real
        sample = first_sample + offsets
        in_run = count - num_real + offsets
        tl.store(logits_indices + sample, tl.where(real, first_token + in_run, 0), owned)
        tl.store(temperatures + sample, tl.where(real, tl.load(row_temperatures + row), 0.0), owned)
        tl.store(top_ks + sample, tl.where(real, tl.load(row_top_ks + row), 0), owned)
        tl.store(top_ps + sample, tl.where(real, tl.load(row_top_ps + row), 1.0), owned)
        tl.store(seeds + sample, tl.where(real, tl.load(row_seeds + row), 0), owned)
        tl.store(sample_positions + sample, tl.where(real, start + in_run + sample_offset, 0), owned)


@triton.jit(do_not_specialize=["table_stride", "width", "padded_tokens"])
def _prepare_pages(
    runs: tensor,
    starts: tensor,
    positions: tensor,
    all_tables: tensor,
    slots: tensor,
    page_tables: tensor,
    table_stride: tensor,
    width: tensor,
    padded_tokens: tensor,
) -> None:
    run = tl.program_id(0)
    first_token = tl.load(starts + run).to(tl.int32)
    end_token = tl.load(starts + run + 1).to(tl.int32)
    has_tokens = end_token > first_token
    table = all_tables + tl.load(runs + run * _NUM_RUN_COLUMNS + ROW, has_tokens, 0) * table_stride
    for first in range(0, width, _TABLE_BLOCK):
        columns = first + tl.arange(0, _TABLE_BLOCK)
        pages = tl.load(table + columns, columns < tl.where(has_tokens, width, 0), 0)
        tl.store(page_tables + run.to(tl.int64) * width + columns, pages, columns < width)

    # The last program also marks the padding tokens, which follow its own.
    end_owned = tl.where(run == tl.num_programs(0) - 1, padded_tokens, end_token)
    for first in range(first_token, end_owned, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        real = tokens < end_token
        position = tl.load(positions + tokens, real, 0)
        page = tl.load(table + position // _PAGE_SIZE, real, 0).to(tl.int64)
        tl.store(
            slots + tokens, tl.where(real, page * _PAGE_SIZE + position % _PAGE_SIZE, -1), tokens < end_owned
        )


@triton.jit
def _prepare_states(
    runs: tensor,
    state_runs: tensor,
    num_tokens: tensor,
    starts: tensor,
    positions: tensor,
    state_slots: tensor,
) -> None:
    run = tl.program_id(0)
    first_token = tl.load(starts + run)
    count = tl.load(starts + run + 1) - first_token
    entry = state_slots + run * _STATE_SLOT_FIELDS
    if count > 0:
        columns = state_runs + run * _NUM_STATE_COLUMNS
        start = tl.load(positions + first_token)
        length = tl.load(num_tokens + run_column(runs, run, ROW))
        num_certain = length - run_column(runs, run, _POSITION_OFFSET)
        stored_before = tl.minimum(tl.load(columns + _MAX_STORED), num_certain)
        stored_after = tl.minimum(start + count, num_certain)
        snapshot = tl.load(columns + _SNAPSHOT)
        snapshot_length = tl.load(columns + _SNAPSHOT_LENGTH)
        takes_snapshot = (
            (snapshot >= 0) & (stored_before < snapshot_length) & (snapshot_length <= stored_after)
        )
        # In the order of `StateSlot`'s fields.
        tl.store(entry, tl.load(columns + _SOURCE))
        tl.store(entry + 1, tl.load(columns + _SLOT))
        tl.store(entry + 2, start - stored_before)
        tl.store(entry + 3, stored_after - stored_before)
        tl.store(entry + 4, tl.where(takes_snapshot, snapshot, -1))
        tl.store(entry + 5, tl.where(takes_snapshot, snapshot_length - stored_before, 0))
    else:
        for field in tl.static_range(_STATE_SLOT_FIELDS):
            tl.store(entry + field, 0)
