"""The step kernels in plain Python, for the other back ends to be checked against."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import StateSlot
from leadout.kernels.step import (
    BAN,
    LONGEST_MATCH,
    NUM_SAMPLES,
    POSITION_OFFSET,
    ROW,
    InputFormat,
    PassInputs,
    PenaltyState,
    RowTable,
    SequenceState,
)


class ReferenceStepKernels:
    """See `StepKernels`. Unlike the others, these read tensors on the host."""

    def prepare_inputs(
        self, state: SequenceState, runs: Tensor, input_format: InputFormat, inputs: PassInputs
    ) -> None:
        ring_size = input_format.ring_size
        for tensor in (inputs.token_ids, inputs.positions, inputs.logits_indices, *inputs.sampling):
            tensor.zero_()
        inputs.sampling.top_ps.fill_(1)
        inputs.hidden_state_indices.fill_(len(state.num_tokens) * ring_size)
        inputs.starts[0] = 0

        token = 0
        first_sample = 0
        for run, columns in enumerate(runs.tolist()):
            row, max_start, start_offset, max_end, end_offset, position_offset, num_samples = columns
            num_tokens = int(state.num_tokens[row])
            masked = input_format.mask_token >= 0
            if not masked:
                end_offset = min(end_offset, int(state.num_draft_tokens[row]))
            indices = range(min(max_start, num_tokens + start_offset), min(max_end, num_tokens + end_offset))

            for index in indices:
                token_id = int(state.token_ids[row, index])
                if masked and index >= num_tokens:
                    token_id = input_format.mask_token
                inputs.token_ids[token] = token_id if token_id < input_format.vocab_size else 0
                inputs.positions[token] = index - position_offset
                place_in_ring = (index + input_format.hidden_state_offset) % ring_size
                inputs.hidden_state_indices[token] = row * ring_size + place_in_ring
                token += 1
            inputs.starts[run + 1 :] = token

            sampled_indices = indices[max(len(indices) - num_samples, 0) :]
            for sample, index in enumerate(sampled_indices, first_sample):
                inputs.logits_indices[sample] = token - (indices.stop - index)
                inputs.sampling.temperatures[sample] = state.temperatures[row]
                inputs.sampling.top_ks[sample] = state.top_ks[row]
                inputs.sampling.top_ps[sample] = state.top_ps[row]
                inputs.sampling.seeds[sample] = state.seeds[row]
                inputs.sampling.positions[sample] = index + input_format.sample_offset
            first_sample += num_samples

    def prepare_pages(
        self, runs: Tensor, inputs: PassInputs, all_tables: Tensor, slots: Tensor, page_tables: Tensor
    ) -> None:
        slots.fill_(-1)
        page_tables.zero_()
        for run, row in enumerate(runs[:, ROW].tolist()):
            tokens = slice(*inputs.starts[run : run + 2].tolist())
            positions = inputs.positions[tokens]
            if len(positions):
                page_tables[run] = all_tables[row, : page_tables.shape[1]]
                slots[tokens] = page_tables[run, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    def prepare_states(
        self, state: SequenceState, runs: Tensor, state_runs: Tensor, inputs: PassInputs, state_slots: Tensor
    ) -> None:
        state_slots.zero_()
        for run, (source, slot, max_stored, snapshot, snapshot_length) in enumerate(state_runs.tolist()):
            positions = inputs.positions[inputs.starts[run] : inputs.starts[run + 1]].tolist()
            if not positions:
                continue
            num_certain = int(state.num_tokens[runs[run, ROW]] - runs[run, POSITION_OFFSET])
            stored_before = min(max_stored, num_certain)
            stored_after = min(positions[-1] + 1, num_certain)
            entry = StateSlot(source, slot, positions[0] - stored_before, stored_after - stored_before)
            if snapshot >= 0 and stored_before < snapshot_length <= stored_after:
                entry = entry._replace(snapshot=snapshot, snapshot_after=snapshot_length - stored_before)
            state_slots[run] = torch.tensor(entry)

    def append_drafts(
        self, state: SequenceState, runs: Tensor, inputs: PassInputs, sampled: Tensor, confidences: Tensor
    ) -> None:
        for row, samples in _new_samples(state, runs, inputs):
            for position, sample in samples.items():
                depth = position - int(state.num_tokens[row])
                state.token_ids[row, position] = sampled[sample]
                state.draft_token_ids[row, depth] = sampled[sample]
                state.draft_confidences[row, depth] = confidences[sample]
                state.num_draft_tokens[row] = depth + 1

    def accept(self, state: SequenceState, runs: Tensor, inputs: PassInputs, sampled: Tensor) -> None:
        for row, samples in _new_samples(state, runs, inputs):
            state.num_verified[row] = max(len(samples) - 1, 0)
            state.num_draft_tokens[row] = 0
            for position, sample in samples.items():
                agrees = bool(state.token_ids[row, position] == sampled[sample])
                state.token_ids[row, position] = sampled[sample]
                state.num_tokens[row] = position + 1
                if not agrees:
                    break

    def match_context(self, state: SequenceState, runs: Tensor, min_length: int, max_length: int) -> None:
        longest = max(max_length, LONGEST_MATCH)
        for row in runs[runs[:, NUM_SAMPLES] > 0, ROW].tolist():
            tokens = state.token_ids[row, : state.num_tokens[row]].tolist()
            lengths = {start: _match_length(tokens, start, longest) for start in range(1, len(tokens))}
            ranked = [(min(length, max_length), start) for start, length in lengths.items()]
            length, start = max(ranked, default=(0, 0))
            found = length >= min_length
            state.match_starts[row] = start if found else 0
            state.match_lengths[row] = lengths[start] if found else 0

    def copy_rows(self, table: RowTable, copies: Tensor) -> None:
        for tensor in table.tensors:
            for source, destination in copies.tolist():
                tensor[destination] = tensor[source]

    def apply_penalties(
        self, state: SequenceState, penalties: PenaltyState, rows: Tensor, positions: Tensor, logits: Tensor
    ) -> None:
        for row, position, scores in zip(rows.tolist(), positions.tolist(), logits, strict=True):
            if row < 0:
                continue
            prompt_length, _, num_biases, _, _ = penalties.lengths[row].tolist()
            num_known = int(state.num_tokens[row] + state.num_draft_tokens[row])
            history = state.token_ids[row, : min(position, num_known)].tolist()
            for token, bias in zip(
                penalties.bias_tokens[row, :num_biases], penalties.biases[row], strict=False
            ):
                if token < len(scores):
                    scores[token] += bias

            repetition, frequency, presence = penalties.factors[row]
            counts = Counter(history[prompt_length:])
            for token in {token for token in history if token < len(scores)}:
                repeated = scores[token] / repetition if scores[token] > 0 else scores[token] * repetition
                scores[token] = repeated - (frequency * counts[token] + presence * min(counts[token], 1))

            for token in _banned_tokens(penalties, row, position, history):
                if token < len(scores):
                    scores[token] += BAN


def _banned_tokens(penalties: PenaltyState, row: int, position: int, history: list[int]) -> Iterator[int]:
    """The end tokens of a reply that is too short, and each token that would complete a bad word."""
    prompt_length, min_length, _, num_end_tokens, num_banned = penalties.lengths[row].tolist()
    tokens = penalties.banned_tokens[row, :num_banned].tolist()
    if position < min_length:
        yield from tokens[:num_end_tokens]
    for last in range(num_end_tokens, num_banned):
        length = int(penalties.word_lengths[row, last])
        prefix = tokens[last - length + 1 : last]
        start = position - len(prefix)
        if length == 1 or (length > 1 and start >= prompt_length and history[start:] == prefix):
            yield tokens[last]


def _new_samples(
    state: SequenceState, runs: Tensor, inputs: PassInputs
) -> Iterator[tuple[int, dict[int, int]]]:
    """Each run's row, and its samples that lie beyond the sequence's tokens, by their positions."""
    positions = inputs.sampling.positions.tolist()
    first_sample = 0
    for row, num_samples in runs[:, [ROW, NUM_SAMPLES]].tolist():
        samples = range(first_sample, first_sample + num_samples)
        num_tokens = int(state.num_tokens[row])
        if num_samples:
            yield row, {positions[sample]: sample for sample in samples if positions[sample] >= num_tokens}
        first_sample += num_samples


def _match_length(tokens: list[int], start: int, longest: int) -> int:
    """How many of the tokens just before `start` equal the last ones, up to `longest`."""
    length = 0
    while length < min(start, longest) and tokens[start - 1 - length] == tokens[-1 - length]:
        length += 1
    return length
