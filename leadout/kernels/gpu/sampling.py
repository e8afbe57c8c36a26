"""Gumbel-max sampling: argmax(logits / T + noise), among the tokens that top-k and top-p keep.

It takes three launches. The first finds each row's threshold for top-k and top-p, with no sort. Noise for a
whole vocabulary is too much work for one program, so the second finds the best token of each chunk of a
row, and the third picks the best of those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import SPLITMIX_GAMMA, SPLITMIX_MULTIPLIER_1, SPLITMIX_MULTIPLIER_2
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import SamplingMetadata

_CHUNK = 2048  # tokens of the vocabulary for each program of the second launch
_THRESHOLD_BLOCK = 4096

_GAMMA = tl.constexpr(SPLITMIX_GAMMA)
_MULTIPLIER_1 = tl.constexpr(SPLITMIX_MULTIPLIER_1)
_MULTIPLIER_2 = tl.constexpr(SPLITMIX_MULTIPLIER_2)
_MAX_LOGIT = tl.constexpr(2.0**100)
_INFINITY = tl.constexpr(float("inf"))


def sample(gpu: Gpu, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
    """Sample from `logits`, [rows, vocab size]. Returns token ids and confidences, both [rows]."""
    num_rows, vocab_size = logits.shape
    num_chunks = triton.cdiv(vocab_size, _CHUNK)
    thresholds = gpu.empty(num_rows)
    token_ids = gpu.empty(num_rows, dtype=torch.int64)
    confidences = gpu.empty(num_rows)
    chunk_tokens = gpu.empty(num_rows, num_chunks, dtype=torch.int64)
    chunk_stats = gpu.empty(num_rows, num_chunks, 3)

    gpu.launch(_top_k_top_p_kernel, num_rows)(
        logits,
        logits.stride(0),
        vocab_size,
        metadata.temperatures,
        metadata.top_ks,
        metadata.top_ps,
        thresholds,
        BLOCK=_THRESHOLD_BLOCK,
        num_warps=16,
    )
    gpu.launch(_chunk_argmax_kernel, num_rows, num_chunks)(
        logits,
        logits.stride(0),
        vocab_size,
        metadata.temperatures,
        metadata.seeds,
        metadata.positions,
        thresholds,
        chunk_tokens,
        chunk_stats,
        CHUNK=_CHUNK,
    )
    gpu.launch(_merge_chunks_kernel, num_rows)(
        chunk_tokens,
        chunk_stats,
        metadata.temperatures,
        token_ids,
        confidences,
        num_chunks,
        BLOCK_CHUNKS=triton.next_power_of_2(num_chunks),
        num_warps=1,
    )
    return token_ids, confidences


@triton.jit
def load_finite_logits(logits: tensor, token: tensor, vocab_size: tensor) -> tensor:
    """Load logits as float32, clamped to finite values, with -inf beyond the vocabulary.

    Even from a broken model, a search among them then ends, and a token is sampled. NaN counts as lowest.
    """
    logit = tl.load(logits + token, token < vocab_size, 0.0).to(tl.float32)
    finite = tl.where(logit > -_MAX_LOGIT, tl.minimum(logit, _MAX_LOGIT), -_MAX_LOGIT)
    return tl.where(token < vocab_size, finite, -_INFINITY)


# One binary however the logits lie in memory, since another could add them up in another order.
@triton.jit(do_not_specialize=["logits", "logits_stride"])
def _top_k_top_p_kernel(
    logits: tensor,
    logits_stride: tensor,
    vocab_size: tensor,
    temperatures: tensor,
    top_ks: tensor,
    top_ps: tensor,
    thresholds: tensor,
    BLOCK: constexpr,
) -> None:
    """Find the smallest logit that top-k and then top-p keep. Grid: (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_p = tl.load(top_ps + row)
    threshold = tl.full((), -_MAX_LOGIT, tl.float32)
    has_top_k = (top_k > 0) & (top_k < vocab_size)
    logits += row * logits_stride
    if (temperature > 0) & (has_top_k | (top_p < 1)):
        _, _, peak = _mass_from_pivot(logits, vocab_size, _INFINITY, 0.0, 0.0, BLOCK)
        if has_top_k:  # at a scale of 0, every token has a mass of 1
            count = top_k.to(tl.float32)
            threshold = _threshold_for_mass(logits, vocab_size, threshold, peak, 0.0, count, BLOCK)
        if top_p < 1:
            scale = 1 / temperature
            kept_mass, _, _ = _mass_from_pivot(logits, vocab_size, threshold, peak, scale, BLOCK)
            wanted_mass = top_p * kept_mass
            threshold = _threshold_for_mass(logits, vocab_size, threshold, peak, scale, wanted_mass, BLOCK)
    tl.store(thresholds + row, threshold)


@triton.jit
def _threshold_for_mass(
    logits: tensor,
    vocab_size: tensor,
    low: tensor,
    peak: tensor,
    scale: tensor,
    wanted_mass: tensor,
    BLOCK: constexpr,
) -> tensor:
    """Return the largest logit, from `low` to `peak`, that has at least `wanted_mass` from it up.

    It is a bisection whose bounds jump to logits that really occur.
    """
    high = peak
    while low < high:
        middle = (low + high) * 0.5
        pivot = tl.where(middle > low, middle, high)  # the middle of neighbouring floats may round down
        mass, above_pivot, below_pivot = _mass_from_pivot(logits, vocab_size, pivot, peak, scale, BLOCK)
        low = tl.where(mass >= wanted_mass, above_pivot, low)
        high = tl.where(mass >= wanted_mass, high, below_pivot)
    return low


@triton.jit
def _mass_from_pivot(
    logits: tensor, vocab_size: tensor, pivot: tensor, peak: tensor, scale: tensor, BLOCK: constexpr
) -> tuple[tensor, ...]:
    """Sum exp((logit - peak) * scale) over the logits from `pivot` up.

    Also returns the smallest of those logits, and the largest of the rest.
    """
    mass = tl.zeros((BLOCK,), tl.float32)
    smallest_above = mass + _INFINITY
    largest_below = mass - _INFINITY
    for start in tl.range(0, vocab_size, BLOCK, num_stages=4):
        logit = load_finite_logits(logits, start + tl.arange(0, BLOCK), vocab_size)
        is_above = logit >= pivot
        mass += tl.where(is_above, tl.exp((logit - peak) * scale), 0.0)
        smallest_above = tl.where(is_above, tl.minimum(smallest_above, logit), smallest_above)
        largest_below = tl.where(is_above, largest_below, tl.maximum(largest_below, logit))
    return tl.sum(mass), tl.min(smallest_above), tl.max(largest_below)


@triton.jit(do_not_specialize=["logits", "logits_stride"])
def _chunk_argmax_kernel(
    logits: tensor,
    logits_stride: tensor,
    vocab_size: tensor,
    temperatures: tensor,
    seeds: tensor,
    positions: tensor,
    thresholds: tensor,
    chunk_tokens: tensor,
    chunk_stats: tensor,
    CHUNK: constexpr,
) -> None:
    """Find the token with the best noisy score in one chunk of a row. Grid: (rows, chunks).

    A chunk's stats are its largest logit, its best score, and its sum of exp(score - best score). Scores are
    relative to that logit, since a low temperature would otherwise round their noise away.
    """
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    logit = load_finite_logits(logits + row * logits_stride, token, vocab_size)
    temperature = tl.load(temperatures + row)
    peak = tl.max(logit)
    score = logit - peak
    if temperature > 0:
        noise = gumbel_noise(tl.load(seeds + row), tl.load(positions + row), token)
        score = tl.where(logit >= tl.load(thresholds + row), score / temperature + noise, -_INFINITY)
    best_score = tl.max(score)
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(chunk_tokens + chunk, tl.min(tl.where(score == best_score, token, vocab_size)))
    tl.store(chunk_stats + 3 * chunk, peak)
    tl.store(chunk_stats + 3 * chunk + 1, best_score)
    exp_sum = tl.sum(tl.where(score > -_INFINITY, tl.exp(score - best_score), 0.0))
    tl.store(chunk_stats + 3 * chunk + 2, exp_sum)


@triton.jit
def _merge_chunks_kernel(
    chunk_tokens: tensor,
    chunk_stats: tensor,
    temperatures: tensor,
    token_ids: tensor,
    confidences: tensor,
    num_chunks: tensor,
    BLOCK_CHUNKS: constexpr,
) -> None:
    """Pick the best of a row's chunks, with the lower token id on a tie. Grid: (rows,)."""
    row = tl.program_id(0)
    chunk_in_row = tl.arange(0, BLOCK_CHUNKS)
    chunk = row * num_chunks + chunk_in_row
    mask = chunk_in_row < num_chunks
    temperature = tl.load(temperatures + row)
    peak = tl.load(chunk_stats + 3 * chunk, mask, -_INFINITY)
    score = tl.load(chunk_stats + 3 * chunk + 1, mask, 0.0)
    score += (peak - tl.max(peak)) / tl.where(temperature > 0, temperature, 1.0)
    best_score = tl.max(score)
    exp_sum = tl.load(chunk_stats + 3 * chunk + 2, mask, 0.0)
    token = tl.load(chunk_tokens + chunk, mask, 0)
    tl.store(token_ids + row, tl.min(tl.where(score == best_score, token, 2**31 - 1)))
    tl.store(confidences + row, 1 / tl.sum(exp_sum * tl.exp(score - best_score)))


@triton.jit
def gumbel_noise(seed: tensor, position: tensor, token: tensor) -> tensor:
    """Return the tokens' noise for one seed and position, in float32. `constants.py` gives the formula."""
    stream = _splitmix(_splitmix(seed.to(tl.uint64)) + position.to(tl.uint64) * _GAMMA)
    bits = (_splitmix(stream + token.to(tl.uint64) * _GAMMA) >> 32).to(tl.uint32)
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    # The winners' uniforms are too near 1 for a float32, so their logarithm is a series in 1 - uniform.
    gap = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = gap * (1 + gap * (1 / 2 + gap * (1 / 3 + gap * (1 / 4 + gap * (1 / 5)))))
    return -tl.log(tl.where(gap < 1 / 16, series, -tl.log(uniform)))


@triton.jit
def _splitmix(word: tensor) -> tensor:
    """Scramble uint64 words with SplitMix64's finalizer."""
    word = (word ^ (word >> 30)) * _MULTIPLIER_1
    word = (word ^ (word >> 27)) * _MULTIPLIER_2
    return word ^ (word >> 31)
