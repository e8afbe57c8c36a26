"""The step kernels for the CPU. See `StepKernels`."""

import numpy as np
from torch import Tensor

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import from_address
from leadout.kernels.cpu.penalties import apply_penalties
from leadout.kernels.step import (
    END_OFFSET,
    LONGEST_MATCH,
    MAX_END,
    MAX_START,
    MAX_STORED,
    NUM_SAMPLES,
    POSITION_OFFSET,
    ROW,
    SLOT,
    SNAPSHOT,
    SNAPSHOT_LENGTH,
    SOURCE,
    START_OFFSET,
    InputFormat,
    PassInputs,
    PenaltyState,
    RowTable,
    SequenceState,
)

Array = np.ndarray


class CpuStepKernels:
    """Hands torch's tensors to Numba's kernels, without copying them."""

    def prepare_inputs(
        self, state: SequenceState, runs: Tensor, input_format: InputFormat, inputs: PassInputs
    ) -> None:
        run_array = runs.numpy()
        starts = inputs.starts.numpy()
        ends = _prepare_tokens(
            run_array,
            *_arrays(state.token_ids, state.num_tokens, state.num_draft_tokens),
            *_arrays(inputs.token_ids, inputs.positions, inputs.hidden_state_indices),
            starts,
            input_format.vocab_size,
            input_format.mask_token,
            input_format.hidden_state_offset,
            input_format.ring_size,
        )
        _prepare_samples(
            run_array,
            starts,
            ends,
            *_arrays(state.temperatures, state.top_ks, state.top_ps, state.seeds),
            *_arrays(inputs.logits_indices, *inputs.sampling),
            input_format.sample_offset,
        )

    def prepare_pages(
        self, runs: Tensor, inputs: PassInputs, all_tables: Tensor, slots: Tensor, page_tables: Tensor
    ) -> None:
        _prepare_pages(*_arrays(runs, inputs.starts, inputs.positions, all_tables, slots, page_tables))

    def prepare_states(
        self, state: SequenceState, runs: Tensor, state_runs: Tensor, inputs: PassInputs, state_slots: Tensor
    ) -> None:
        _prepare_states(
            *_arrays(runs, state_runs, state.num_tokens, inputs.starts, inputs.positions, state_slots)
        )

    def append_drafts(
        self, state: SequenceState, runs: Tensor, inputs: PassInputs, sampled: Tensor, confidences: Tensor
    ) -> None:
        _append_drafts(
            *_arrays(runs, inputs.sampling.positions, sampled, confidences),
            *_arrays(state.token_ids, state.num_tokens, state.num_draft_tokens),
            *_arrays(state.draft_token_ids, state.draft_confidences),
        )

    def accept(self, state: SequenceState, runs: Tensor, inputs: PassInputs, sampled: Tensor) -> None:
        _accept(
            *_arrays(runs, inputs.sampling.positions, sampled),
            *_arrays(state.token_ids, state.num_tokens, state.num_draft_tokens, state.num_verified),
        )

    def match_context(self, state: SequenceState, runs: Tensor, min_length: int, max_length: int) -> None:
        _match_context(
            *_arrays(runs, state.token_ids, state.num_tokens, state.match_starts, state.match_lengths),
            min_length,
            max_length,
        )

    def copy_rows(self, table: RowTable, copies: Tensor) -> None:
        _copy_rows(table.layout.numpy(), copies.numpy())

    def apply_penalties(
        self, state: SequenceState, penalties: PenaltyState, rows: Tensor, positions: Tensor, logits: Tensor
    ) -> None:
        apply_penalties(
            *_arrays(logits, rows, positions, state.token_ids, state.num_tokens, state.num_draft_tokens),
            *_arrays(*penalties),
        )


def _arrays(*tensors: Tensor) -> list[Array]:
    return [tensor.numpy() for tensor in tensors]


@kernel
def _prepare_tokens(
    runs: Array,
    all_token_ids: Array,
    num_tokens: Array,
    num_draft_tokens: Array,
    token_ids: Array,
    positions: Array,
    hidden_state_indices: Array,
    starts: Array,
    vocab_size: int,
    mask_token: int,
    hidden_state_offset: int,
    ring_size: int,
) -> Array:
    """Fill the inputs that have an entry for each token, and `starts`. Returns where each run ends."""
    ends = np.empty(len(runs), np.int64)
    token = 0
    for run in range(len(runs)):
        row = runs[run, ROW]
        end_offset = runs[run, END_OFFSET]
        if mask_token < 0:
            end_offset = min(end_offset, num_draft_tokens[row])
        start = min(runs[run, MAX_START], num_tokens[row] + runs[run, START_OFFSET])
        ends[run] = min(runs[run, MAX_END], num_tokens[row] + end_offset)
        starts[run] = token
        for index in range(start, ends[run]):
            token_id = all_token_ids[row, index]
            if mask_token >= 0 and index >= num_tokens[row]:
                token_id = mask_token
            token_ids[token] = token_id if token_id < vocab_size else 0
            positions[token] = index - runs[run, POSITION_OFFSET]
            hidden_state_indices[token] = row * ring_size + (index + hidden_state_offset) % ring_size
            token += 1
    starts[len(runs) :] = token
    token_ids[token:] = 0
    positions[token:] = 0
    hidden_state_indices[token:] = len(num_tokens) * ring_size
    return ends


@kernel
def _prepare_samples(
    runs: Array,
    starts: Array,
    ends: Array,
    row_temperatures: Array,
    row_top_ks: Array,
    row_top_ps: Array,
    row_seeds: Array,
    logits_indices: Array,
    temperatures: Array,
    top_ks: Array,
    top_ps: Array,
    seeds: Array,
    positions: Array,
    sample_offset: int,
) -> None:
    """Fill the inputs that have an entry for each sample."""
    logits_indices[:] = 0
    temperatures[:] = 0
    top_ks[:] = 0
    top_ps[:] = 1
    seeds[:] = 0
    positions[:] = 0
    first_sample = 0
    for run in range(len(runs)):
        row = runs[run, ROW]
        count = min(runs[run, NUM_SAMPLES], starts[run + 1] - starts[run])
        for offset in range(count):
            sample = first_sample + offset
            logits_indices[sample] = starts[run + 1] - count + offset
            temperatures[sample] = row_temperatures[row]
            top_ks[sample] = row_top_ks[row]
            top_ps[sample] = row_top_ps[row]
            seeds[sample] = row_seeds[row]
            positions[sample] = ends[run] - count + offset + sample_offset
        first_sample += runs[run, NUM_SAMPLES]


@kernel
def _prepare_pages(
    runs: Array, starts: Array, positions: Array, all_tables: Array, slots: Array, page_tables: Array
) -> None:
    slots[:] = -1
    page_tables[:] = 0
    for run in range(len(runs)):
        if starts[run] == starts[run + 1]:
            continue
        for column in range(page_tables.shape[1]):
            page_tables[run, column] = all_tables[runs[run, ROW], column]
        for token in range(starts[run], starts[run + 1]):
            page = page_tables[run, positions[token] // PAGE_SIZE]
            slots[token] = page * PAGE_SIZE + positions[token] % PAGE_SIZE


@kernel
def _prepare_states(
    runs: Array, state_runs: Array, num_tokens: Array, starts: Array, positions: Array, state_slots: Array
) -> None:
    state_slots[:] = 0
    for run in range(len(runs)):
        if starts[run] == starts[run + 1]:
            continue
        num_certain = num_tokens[runs[run, ROW]] - runs[run, POSITION_OFFSET]
        stored_before = min(state_runs[run, MAX_STORED], num_certain)
        stored_after = min(positions[starts[run + 1] - 1] + 1, num_certain)
        snapshot_length = state_runs[run, SNAPSHOT_LENGTH]
        takes_snapshot = state_runs[run, SNAPSHOT] >= 0 and stored_before < snapshot_length <= stored_after
        # The columns are the fields of `StateSlot`.
        state_slots[run, 0] = state_runs[run, SOURCE]
        state_slots[run, 1] = state_runs[run, SLOT]
        state_slots[run, 2] = positions[starts[run]] - stored_before
        state_slots[run, 3] = stored_after - stored_before
        state_slots[run, 4] = state_runs[run, SNAPSHOT] if takes_snapshot else -1
        state_slots[run, 5] = snapshot_length - stored_before if takes_snapshot else 0


@kernel
def _append_drafts(
    runs: Array,
    positions: Array,
    sampled: Array,
    confidences: Array,
    token_ids: Array,
    num_tokens: Array,
    num_draft_tokens: Array,
    draft_token_ids: Array,
    draft_confidences: Array,
) -> None:
    first_sample = 0
    for run in range(len(runs)):
        row = runs[run, ROW]
        for sample in range(first_sample, first_sample + runs[run, NUM_SAMPLES]):
            depth = positions[sample] - num_tokens[row]
            if depth >= 0:
                token_ids[row, positions[sample]] = sampled[sample]
                draft_token_ids[row, depth] = sampled[sample]
                draft_confidences[row, depth] = confidences[sample]
                num_draft_tokens[row] = depth + 1
        first_sample += runs[run, NUM_SAMPLES]


@kernel
def _accept(
    runs: Array,
    positions: Array,
    sampled: Array,
    token_ids: Array,
    num_tokens: Array,
    num_draft_tokens: Array,
    num_verified: Array,
) -> None:
    first_sample = 0
    for run in range(len(runs)):
        if runs[run, NUM_SAMPLES] == 0:
            continue
        row = runs[run, ROW]
        old_length = num_tokens[row]
        num_new_samples = 0
        agreed = True
        for sample in range(first_sample, first_sample + runs[run, NUM_SAMPLES]):
            position = positions[sample]
            if position < old_length:
                continue
            num_new_samples += 1
            if agreed:
                agreed = token_ids[row, position] == sampled[sample]
                token_ids[row, position] = sampled[sample]
                num_tokens[row] = position + 1
        num_verified[row] = max(num_new_samples - 1, 0)
        num_draft_tokens[row] = 0
        first_sample += runs[run, NUM_SAMPLES]


@kernel
def _match_context(
    runs: Array,
    token_ids: Array,
    num_tokens: Array,
    match_starts: Array,
    match_lengths: Array,
    min_length: int,
    max_length: int,
) -> None:
    for run in range(len(runs)):
        if runs[run, NUM_SAMPLES] == 0:
            continue
        row = runs[run, ROW]
        tokens = token_ids[row, : num_tokens[row]]
        best_start = 0
        best_length = min_length - 1
        for start in range(len(tokens) - 1, 0, -1):
            length = _match_length(tokens, start, max_length)
            if length > best_length:
                best_start = start
                best_length = length
            if best_length == max_length:
                break
        match_starts[row] = best_start
        match_lengths[row] = _match_length(tokens, best_start, max(max_length, LONGEST_MATCH))


@helper
def _match_length(tokens: Array, start: int, longest: int) -> int:
    """How many of the tokens just before `start` equal the last ones, up to `longest`."""
    length = 0
    while length < min(start, longest) and tokens[start - 1 - length] == tokens[len(tokens) - 1 - length]:
        length += 1
    return length


@kernel
def _copy_rows(layout: Array, copies: Array) -> None:
    for address, num_words in layout:
        words = from_address(address, np.int32)
        for source, destination in copies:
            for word in range(num_words):
                words[destination * num_words + word] = words[source * num_words + word]
