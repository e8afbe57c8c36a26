"""Gumbel-max sampling: argmax(logits / T + noise), among the tokens that top-k and top-p keep.

Once `top_k_top_p.py` has found each row's threshold, it takes two launches. Noise for a whole vocabulary is
too much work for one program, so the first finds the best token of each chunk of a row, and the second picks
the best of those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import SPLITMIX_GAMMA, SPLITMIX_MULTIPLIER_1, SPLITMIX_MULTIPLIER_2
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.top_k_top_p import find_thresholds, load_finite_logits
from leadout.kernels.interface import SamplingMetadata

_CHUNK = 1024  # tokens of the vocabulary for each program of the first launch

_GAMMA = tl.constexpr(SPLITMIX_GAMMA)
_MULTIPLIER_1 = tl.constexpr(SPLITMIX_MULTIPLIER_1)
_MULTIPLIER_2 = tl.constexpr(SPLITMIX_MULTIPLIER_2)
_INFINITY = tl.constexpr(float("inf"))


def sample(gpu: Gpu, logits: Tensor, metadata: SamplingMetadata) -> tuple[Tensor, Tensor]:
    """Sample from `logits`, [rows, vocab size]. Returns token ids and confidences, both [rows]."""
    num_rows, vocab_size = logits.shape
    num_chunks = triton.cdiv(vocab_size, _CHUNK)
    thresholds = find_thresholds(gpu, logits, metadata)
    token_ids = gpu.empty(num_rows, dtype=torch.int64)
    confidences = gpu.empty(num_rows)
    chunk_tokens = gpu.empty(num_rows, num_chunks, dtype=torch.int64)
    chunk_stats = gpu.empty(num_rows, num_chunks, 3)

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


# One binary however the logits lie in memory, since another could add them up in another order.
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
