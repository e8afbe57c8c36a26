"""Biases, penalties and bans on the CPU. See `StepKernels.apply_penalties`."""

import numpy as np

from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.step import (
    BAN,
    FREQUENCY,
    MIN_LENGTH,
    NUM_BANNED_TOKENS,
    NUM_BIASES,
    NUM_END_TOKENS,
    PRESENCE,
    PROMPT_LENGTH,
    REPETITION,
)

Array = np.ndarray


@kernel
def apply_penalties(
    logits: Array,
    rows: Array,
    positions: Array,
    token_ids: Array,
    num_tokens: Array,
    num_draft_tokens: Array,
    lengths: Array,
    factors: Array,
    bias_tokens: Array,
    biases: Array,
    banned_tokens: Array,
    word_lengths: Array,
) -> None:
    for sample in range(len(rows)):
        row = rows[sample]
        if row < 0:
            continue
        scores = logits[sample]
        history = token_ids[row, : min(positions[sample], num_tokens[row] + num_draft_tokens[row])]
        for index in range(lengths[row, NUM_BIASES]):
            if bias_tokens[row, index] < len(scores):
                scores[bias_tokens[row, index]] += biases[row, index]
        _penalize(scores, history, lengths[row, PROMPT_LENGTH], factors[row])
        _ban(scores, history, positions[sample], lengths[row], banned_tokens[row], word_lengths[row])


@helper
def _penalize(scores: Array, history: Array, prompt_length: int, factors: Array) -> None:
    """Penalise each token of `history` once, by how often the reply has it."""
    if factors[REPETITION] == 1 and factors[FREQUENCY] == 0 and factors[PRESENCE] == 0:
        return
    counts = np.zeros(len(scores), np.float32)
    for token in history[prompt_length:]:
        if token < len(scores):
            counts[token] += 1
    for token in history:
        if token >= len(scores) or counts[token] < 0:
            continue
        if scores[token] > 0:
            scores[token] /= factors[REPETITION]
        else:
            scores[token] *= factors[REPETITION]
        if counts[token] > 0:
            scores[token] -= factors[FREQUENCY] * counts[token] + factors[PRESENCE]
        counts[token] = -1  # marks it as done


@helper
def _ban(
    scores: Array, history: Array, position: int, lengths: Array, banned_tokens: Array, word_lengths: Array
) -> None:
    """Ban the end tokens of a reply that is too short, and each token that would complete a bad word."""
    for last in range(lengths[NUM_BANNED_TOKENS]):
        is_banned = word_lengths[last] > 0 and banned_tokens[last] < len(scores)
        if last < lengths[NUM_END_TOKENS] and position >= lengths[MIN_LENGTH]:
            is_banned = False
        for back in range(1, word_lengths[last]):
            is_in_reply = lengths[PROMPT_LENGTH] <= position - back < len(history)
            if not is_in_reply or history[position - back] != banned_tokens[last - back]:
                is_banned = False
                break
        if is_banned:
            scores[banned_tokens[last]] += np.float32(BAN)
