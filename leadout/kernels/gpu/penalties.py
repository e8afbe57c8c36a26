"""Biases, penalties and bans, in Triton. See `StepKernels.apply_penalties`.

What a request asks for is only data, so one CUDA graph serves any mix of options. The atomics add integers,
or one constant, so their order cannot change a bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels import step
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.step import PenaltyState, SequenceState

_PROGRAMS_PER_HISTORY = 8
_BLOCK = tl.constexpr(1024)
_VOCABULARY_CHUNK = tl.constexpr(4096)
# A token's count has one bit for the prompt, and its occurrences in the reply above that.
_IN_PROMPT = tl.constexpr(1)
_IN_REPLY = tl.constexpr(2)

_PROMPT_LENGTH = tl.constexpr(step.PROMPT_LENGTH)
_MIN_LENGTH = tl.constexpr(step.MIN_LENGTH)
_NUM_BIASES = tl.constexpr(step.NUM_BIASES)
_NUM_END_TOKENS = tl.constexpr(step.NUM_END_TOKENS)
_NUM_BANNED_TOKENS = tl.constexpr(step.NUM_BANNED_TOKENS)
_NUM_LENGTH_COLUMNS = tl.constexpr(step.NUM_LENGTH_COLUMNS)
_REPETITION = tl.constexpr(step.REPETITION)
_FREQUENCY = tl.constexpr(step.FREQUENCY)
_PRESENCE = tl.constexpr(step.PRESENCE)
_NUM_FACTOR_COLUMNS = tl.constexpr(step.NUM_FACTOR_COLUMNS)
_BAN = tl.constexpr(step.BAN)


def apply_penalties(
    gpu: Gpu, state: SequenceState, penalties: PenaltyState, rows: Tensor, positions: Tensor, logits: Tensor
) -> None:
    """Change `logits` in place. Each of the three launches needs all of the one before to have ended."""
    num_samples, vocab_size = logits.shape
    counts = gpu.empty(num_samples, vocab_size, dtype=torch.int32).zero_()
    history = (
        positions,
        state.token_ids,
        state.token_ids.stride(0),
        state.num_tokens,
        state.num_draft_tokens,
    )
    gpu.launch(_bias_and_count, num_samples, _PROGRAMS_PER_HISTORY)(
        logits,
        counts,
        vocab_size,
        rows,
        *history,
        penalties.lengths,
        penalties.factors,
        penalties.bias_tokens,
        penalties.biases,
        penalties.biases.stride(0),
    )
    gpu.launch(_penalize, num_samples, triton.cdiv(vocab_size, _VOCABULARY_CHUNK.value))(
        logits, counts, vocab_size, rows, penalties.factors
    )
    gpu.launch(_ban, num_samples)(
        logits,
        vocab_size,
        rows,
        *history,
        penalties.lengths,
        penalties.banned_tokens,
        penalties.word_lengths,
        penalties.word_lengths.stride(0),
    )


@triton.jit
def _length_column(lengths: tensor, row: tensor, COLUMN: constexpr) -> tensor:
    return tl.load(lengths + row * _NUM_LENGTH_COLUMNS + COLUMN).to(tl.int32)


@triton.jit
def _history_length(position: tensor, row: tensor, num_tokens: tensor, num_draft_tokens: tensor) -> tensor:
    """How many of a sequence's tokens and draft tokens come before `position`."""
    return tl.minimum(position, tl.load(num_tokens + row) + tl.load(num_draft_tokens + row)).to(tl.int32)


@triton.jit(do_not_specialize=["token_stride"])
def _bias_and_count(
    logits: tensor,
    counts: tensor,
    vocab_size: tensor,
    rows: tensor,
    positions: tensor,
    token_ids: tensor,
    token_stride: tensor,
    num_tokens: tensor,
    num_draft_tokens: tensor,
    lengths: tensor,
    factors: tensor,
    bias_tokens: tensor,
    biases: tensor,
    bias_stride: tensor,
) -> None:
    """Grid: (samples, programs), where a sample's programs take the blocks of each list by turns."""
    sample = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + sample)
    if row < 0:
        return
    own_start = tl.program_id(1) * _BLOCK
    stride = tl.num_programs(1) * _BLOCK

    num_biases = _length_column(lengths, row, _NUM_BIASES)
    for first in range(own_start, num_biases, stride):
        index = first + tl.arange(0, _BLOCK)
        token = tl.load(bias_tokens + row * bias_stride + index, index < num_biases, vocab_size)
        exists = token < vocab_size
        bias = tl.load(biases + row * bias_stride + index, exists, 0.0)
        places = logits + sample * vocab_size + token
        tl.store(places, tl.load(places, exists, 0.0) + bias, exists)

    prompt_length = _length_column(lengths, row, _PROMPT_LENGTH)
    end = _history_length(tl.load(positions + sample), row, num_tokens, num_draft_tokens)
    # Only the repetition penalty looks at the prompt.
    start = tl.where(tl.load(factors + row * _NUM_FACTOR_COLUMNS + _REPETITION) == 1.0, prompt_length, 0)
    for first in range(start + own_start, end, stride):
        index = first + tl.arange(0, _BLOCK)
        token = tl.load(token_ids + row * token_stride + index, index < end, vocab_size)
        exists = token < vocab_size
        token_counts = counts + sample * vocab_size + token
        ones = tl.full((_BLOCK,), 1, tl.int32)
        tl.atomic_or(token_counts, ones * _IN_PROMPT, exists & (index < prompt_length), sem="relaxed")
        tl.atomic_add(token_counts, ones * _IN_REPLY, exists & (index >= prompt_length), sem="relaxed")


@triton.jit
def _penalize(logits: tensor, counts: tensor, vocab_size: tensor, rows: tensor, factors: tensor) -> None:
    """Grid: (samples, chunks of the vocabulary)."""
    sample = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + sample)
    if row < 0:
        return
    token = tl.program_id(1) * _VOCABULARY_CHUNK + tl.arange(0, _VOCABULARY_CHUNK)
    count = tl.load(counts + sample * vocab_size + token, token < vocab_size, 0)
    is_seen = count > 0
    places = logits + sample * vocab_size + token
    logit = tl.load(places, is_seen, 0.0)

    row_factors = factors + row * _NUM_FACTOR_COLUMNS
    repetition = tl.load(row_factors + _REPETITION) + tl.zeros_like(logit)
    repeated = tl.where(logit > 0, tl.math.div_rn(logit, repetition), logit * repetition)
    occurrences = (count // _IN_REPLY).to(tl.float32)
    penalty = tl.load(row_factors + _FREQUENCY) * occurrences + tl.load(row_factors + _PRESENCE)
    tl.store(places, tl.where(occurrences > 0, repeated - penalty, repeated), is_seen)


@triton.jit(do_not_specialize=["token_stride"])
def _ban(
    logits: tensor,
    vocab_size: tensor,
    rows: tensor,
    positions: tensor,
    token_ids: tensor,
    token_stride: tensor,
    num_tokens: tensor,
    num_draft_tokens: tensor,
    lengths: tensor,
    banned_tokens: tensor,
    word_lengths: tensor,
    banned_stride: tensor,
) -> None:
    """Grid: (samples,). Each lane takes one banned token, and acts if that is the last of its word."""
    sample = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + sample)
    if row < 0:
        return
    position = tl.load(positions + sample)
    history_length = _history_length(position, row, num_tokens, num_draft_tokens)
    prompt_length = _length_column(lengths, row, _PROMPT_LENGTH)
    may_end = position >= _length_column(lengths, row, _MIN_LENGTH)
    start = tl.where(may_end, _length_column(lengths, row, _NUM_END_TOKENS), 0)
    end = _length_column(lengths, row, _NUM_BANNED_TOKENS)

    for first in range(start, end, _BLOCK):
        last = first + tl.arange(0, _BLOCK)
        last_tokens = banned_tokens + row * banned_stride + last
        token = tl.load(last_tokens, last < end, 0)
        word_length = tl.load(word_lengths + row * banned_stride + last, last < end, 0)
        is_banned = (word_length > 0) & (token < vocab_size)
        for back in range(1, tl.max(word_length)):
            is_in_reply = (position - back >= prompt_length) & (position - back < history_length)
            earlier = tl.load(token_ids + row * token_stride + position - back, is_in_reply, -1)
            # Beyond its word's start, a lane matches anything.
            is_in_word = back < word_length
            matches = tl.load(last_tokens - back, is_in_word, 0) == earlier
            is_banned = is_banned & (matches | ~is_in_word)
        bans = tl.full((_BLOCK,), _BAN, tl.float32)
        tl.atomic_add(logits + sample * vocab_size + token, bans, is_banned, sem="relaxed")
