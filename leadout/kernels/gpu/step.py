"""The step kernels that follow a pass, in Triton. `step_inputs.py` has those that precede one.

Each has one program for each run, or for each row that it copies. No size is a constant or is specialised,
so each compiles only once.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor

from leadout.kernels import step
from leadout.kernels.gpu import penalties as penalty_kernels
from leadout.kernels.gpu import step_inputs
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.step_inputs import BLOCK, NUM_SAMPLES, ROW, first_sample_of, run_column
from leadout.kernels.step import InputFormat, PassInputs, PenaltyState, RowTable, SequenceState

_SEARCH_BLOCK = tl.constexpr(2048)
_COPY_BLOCK = tl.constexpr(1024)
_NO_POSITION = tl.constexpr(2**31 - 1)


class GpuStepKernels:
    """See `StepKernels`."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def prepare_inputs(
        self, state: SequenceState, runs: Tensor, input_format: InputFormat, inputs: PassInputs
    ) -> None:
        step_inputs.prepare_inputs(self._gpu, state, runs, input_format, inputs)

    def prepare_pages(
        self, runs: Tensor, inputs: PassInputs, all_tables: Tensor, slots: Tensor, page_tables: Tensor
    ) -> None:
        step_inputs.prepare_pages(self._gpu, runs, inputs, all_tables, slots, page_tables)

    def prepare_states(
        self, state: SequenceState, runs: Tensor, state_runs: Tensor, inputs: PassInputs, state_slots: Tensor
    ) -> None:
        step_inputs.prepare_states(self._gpu, state, runs, state_runs, inputs, state_slots)

    def append_drafts(
        self, state: SequenceState, runs: Tensor, inputs: PassInputs, sampled: Tensor, confidences: Tensor
    ) -> None:
        self._gpu.launch(_append_drafts, len(runs))(
            runs,
            inputs.sampling.positions,
            sampled,
            confidences,
            state.token_ids,
            state.token_ids.stride(0),
            state.num_tokens,
            state.num_draft_tokens,
            state.draft_token_ids,
            state.draft_confidences,
            state.draft_token_ids.stride(0),
        )

    def accept(self, state: SequenceState, runs: Tensor, inputs: PassInputs, sampled: Tensor) -> None:
        self._gpu.launch(_accept, len(runs))(
            runs,
            inputs.sampling.positions,
            sampled,
            state.token_ids,
            state.token_ids.stride(0),
            state.num_tokens,
            state.num_draft_tokens,
            state.num_verified,
        )

    def match_context(self, state: SequenceState, runs: Tensor, min_length: int, max_length: int) -> None:
        self._gpu.launch(_match_context, len(runs))(
            runs,
            state.token_ids,
            state.token_ids.stride(0),
            state.num_tokens,
            state.match_starts,
            state.match_lengths,
            min_length,
            max_length,
            max(max_length, step.LONGEST_MATCH),
            num_warps=8,
        )

    def copy_rows(self, table: RowTable, copies: Tensor) -> None:
        self._gpu.launch(_copy_rows, len(copies), len(table.layout))(table.layout, copies)

    def apply_penalties(
        self, state: SequenceState, penalties: PenaltyState, rows: Tensor, positions: Tensor, logits: Tensor
    ) -> None:
        penalty_kernels.apply_penalties(self._gpu, state, penalties, rows, positions, logits)


@triton.jit
def _last_samples(runs: tensor, run: tensor, positions: tensor) -> tuple[tensor, tensor]:
    """The indices and positions of a run's last BLOCK samples, which include all that are new.

    A lane beyond the run's samples has position 0, like padding.
    """
    first_sample = first_sample_of(runs, run)
    samples = first_sample + run_column(runs, run, NUM_SAMPLES) - BLOCK + tl.arange(0, BLOCK)
    return samples, tl.load(positions + samples, samples >= first_sample, 0)


@triton.jit(do_not_specialize=["token_stride", "draft_stride"])
def _append_drafts(
    runs: tensor,
    positions: tensor,
    sampled: tensor,
    confidences: tensor,
    token_ids: tensor,
    token_stride: tensor,
    num_tokens: tensor,
    num_draft_tokens: tensor,
    draft_token_ids: tensor,
    draft_confidences: tensor,
    draft_stride: tensor,
) -> None:
    run = tl.program_id(0)
    if run_column(runs, run, NUM_SAMPLES) == 0:
        return
    row = run_column(runs, run, ROW)
    samples, position = _last_samples(runs, run, positions)
    depth = position - tl.load(num_tokens + row)
    is_new = depth >= 0
    token = tl.load(sampled + samples, is_new, 0)
    tl.store(token_ids + row * token_stride + position, token.to(tl.int32), is_new)
    tl.store(draft_token_ids + row * draft_stride + depth, token, is_new)
    tl.store(draft_confidences + row * draft_stride + depth, tl.load(confidences + samples, is_new), is_new)
    deepest = tl.max(depth)
    tl.store(num_draft_tokens + row, deepest + 1, deepest >= 0)


@triton.jit(do_not_specialize=["token_stride"])
def _accept(
    runs: tensor,
    positions: tensor,
    sampled: tensor,
    token_ids: tensor,
    token_stride: tensor,
    num_tokens: tensor,
    num_draft_tokens: tensor,
    num_verified: tensor,
) -> None:
    run = tl.program_id(0)
    if run_column(runs, run, NUM_SAMPLES) == 0:
        return
    row = run_column(runs, run, ROW)
    samples, position = _last_samples(runs, run, positions)
    old_length = tl.load(num_tokens + row)
    is_new = position >= old_length
    token = tl.load(sampled + samples, is_new, 0)
    places = token_ids + row * token_stride + position
    differs = is_new & (tl.load(places, is_new, 0) != token)
    last_position = tl.maximum(tl.max(position), old_length - 1)
    last_kept = tl.minimum(tl.min(tl.where(differs, position, _NO_POSITION)), last_position)
    tl.debug_barrier()  # every thread has read the old length and the draft tokens
    tl.store(places, token.to(tl.int32), is_new & (position <= last_kept))
    tl.store(num_tokens + row, last_kept + 1)
    tl.store(num_verified + row, tl.maximum(tl.sum(is_new.to(tl.int64)) - 1, 0))
    tl.store(num_draft_tokens + row, 0)


@triton.jit(do_not_specialize=["token_stride", "min_length", "max_length", "longest_reported"])
def _match_context(
    runs: tensor,
    token_ids: tensor,
    token_stride: tensor,
    num_tokens: tensor,
    match_starts: tensor,
    match_lengths: tensor,
    min_length: tensor,
    max_length: tensor,
    longest_reported: tensor,
) -> None:
    run = tl.program_id(0)
    if run_column(runs, run, NUM_SAMPLES) > 0:
        row = run_column(runs, run, ROW)
        tokens = token_ids + row * token_stride
        end = tl.load(num_tokens + row).to(tl.int32)

        # A key has the match's length above its start, so the largest is the longest and then the latest.
        best_keys = tl.zeros((_SEARCH_BLOCK,), tl.int64)
        for first in range(0, end, _SEARCH_BLOCK):
            starts = first + tl.arange(0, _SEARCH_BLOCK)
            matching = starts < end
            lengths = tl.zeros((_SEARCH_BLOCK,), tl.int64)
            for back in range(1, tl.minimum(max_length, end) + 1):
                earlier = tl.load(tokens + starts - back, matching & (starts >= back), -1)
                matching = earlier == tl.load(tokens + end - back)
                lengths += matching.to(tl.int64)
            keys = tl.where(lengths >= min_length, (lengths << 32) + starts, 0)
            best_keys = tl.maximum(best_keys, keys)
        start = (tl.max(best_keys) & _NO_POSITION).to(tl.int32)

        longest = tl.minimum(start, longest_reported)
        length = longest
        for first in range(0, longest, BLOCK):
            same = first + tl.arange(0, BLOCK)
            inside = same < longest
            ours = tl.load(tokens + end - 1 - same, inside, 0)
            theirs = tl.load(tokens + start - 1 - same, inside, 0)
            length = tl.minimum(length, tl.min(tl.where(ours != theirs, same, longest)))
        tl.store(match_starts + row, start)
        tl.store(match_lengths + row, length)


@triton.jit
def _copy_rows(layout: tensor, copies: tensor) -> None:
    source = tl.load(copies + 2 * tl.program_id(0))
    destination = tl.load(copies + 2 * tl.program_id(0) + 1)
    words = tl.load(layout + 2 * tl.program_id(1)).to(tl.pointer_type(tl.int32))
    num_words = tl.load(layout + 2 * tl.program_id(1) + 1)
    for start in range(0, num_words, _COPY_BLOCK):
        offsets = start + tl.arange(0, _COPY_BLOCK)
        in_row = offsets < num_words
        block = tl.load(words + source * num_words + offsets, in_row)
        tl.store(words + destination * num_words + offsets, block, in_row)
