"""The one verification rule: argmax(logits / T + noise), among the tokens that top-k and top-p keep.

Noise for a whole vocabulary is too much work for one program, so each chunk of a row puts a token forward.
"""

import triton
import triton.language as tl
from torch import Tensor, int64
from triton.language import constexpr, tensor

from leadout.kernels.constants import SPLITMIX_GAMMA, SPLITMIX_MULTIPLIER_1, SPLITMIX_MULTIPLIER_2
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import SamplingMetadata

_STRIDE = tl.constexpr(SPLITMIX_GAMMA)
_MIX_FIRST = tl.constexpr(SPLITMIX_MULTIPLIER_1)
_MIX_SECOND = tl.constexpr(SPLITMIX_MULTIPLIER_2)
_LIMIT, _INFINITY = tl.constexpr(2.0**100), tl.constexpr(float("inf"))
_CHUNK, _SWEEP = 2048, 4096
# One binary wherever the logits lie in memory, since another could add them up in another order.
_over_logits = triton.jit(do_not_specialize=["logits", "stride"])


def sample(gpu: Gpu, logits: Tensor, draws: SamplingMetadata) -> tuple[Tensor, Tensor]:
    (rows, vocabulary), (temperatures, top_ks, top_ps, seeds, positions) = logits.shape, draws
    source, chunks = (logits, logits.stride(0), vocabulary, temperatures), triton.cdiv(vocabulary, _CHUNK)
    floors, tokens, shares = gpu.empty(rows), gpu.empty(rows, dtype=int64), gpu.empty(rows)
    finalists, results = gpu.empty(rows, chunks, dtype=int64), gpu.empty(rows, chunks, 3)
    gpu.launch(_find_floors, rows)(*source, top_ks, top_ps, floors, _SWEEP, num_warps=16)
    gpu.launch(_nominate, rows, chunks)(*source, seeds, positions, floors, finalists, results, _CHUNK)
    gpu.launch(_elect, rows)(
        finalists, results, temperatures, tokens, shares, chunks, triton.next_power_of_2(chunks), num_warps=1
    )
    return tokens, shares


@triton.jit
def read_logits(logits: tensor, token: tensor, vocabulary: tensor) -> tensor:
    """Finite within the vocabulary, even from a broken model, so that a search ends and a token is drawn."""
    logit = tl.load(logits + token, token < vocabulary, 0.0).to(tl.float32)
    return tl.where(
        token < vocabulary, tl.where(logit > -_LIMIT, tl.minimum(logit, _LIMIT), -_LIMIT), -_INFINITY
    )


@_over_logits
def _find_floors(
    logits: tensor,
    stride: tensor,
    vocabulary: tensor,
    temperatures: tensor,
    top_ks: tensor,
    top_ps: tensor,
    floors: tensor,
    BLOCK: constexpr,
) -> None:
    """The smallest logit that each row keeps."""
    row = tl.program_id(0).to(tl.int64)
    temperature, top_k, top_p = tl.load(temperatures + row), tl.load(top_ks + row), tl.load(top_ps + row)
    floor, counts = tl.full((), -_LIMIT, tl.float32), (top_k > 0) & (top_k < vocabulary)
    logits += row * stride
    if (temperature > 0) & (counts | (top_p < 1)):
        _, _, peak = _weigh(logits, vocabulary, _INFINITY, 0.0, 0.0, BLOCK)
        if counts:  # at a scale of 0, every token weighs 1
            floor = _floor_by_weight(logits, vocabulary, floor, peak, 0.0, top_k.to(tl.float32), BLOCK)
        if top_p < 1:
            kept, _, _ = _weigh(logits, vocabulary, floor, peak, 1 / temperature, BLOCK)
            floor = _floor_by_weight(logits, vocabulary, floor, peak, 1 / temperature, top_p * kept, BLOCK)
    tl.store(floors + row, floor)


@triton.jit
def _floor_by_weight(
    logits: tensor, count: tensor, low: tensor, peak: tensor, scale: tensor, enough: tensor, BLOCK: constexpr
) -> tensor:
    """The largest logit with `enough` weight from it up: a bisection whose bounds jump to real logits."""
    high = peak
    while low < high:
        middle = (low + high) * 0.5
        weight, above, below = _weigh(logits, count, tl.where(middle > low, middle, high), peak, scale, BLOCK)
        low, high = tl.where(weight >= enough, above, low), tl.where(weight >= enough, high, below)
    return low


@triton.jit
def _weigh(
    logits: tensor, vocabulary: tensor, pivot: tensor, peak: tensor, scale: tensor, BLOCK: constexpr
) -> tuple[tensor, ...]:
    """The weight of the logits from `pivot` up, the smallest of those, and the largest of the rest."""
    weight = tl.zeros((BLOCK,), tl.float32)
    above, below = weight + _INFINITY, weight - _INFINITY
    for start in tl.range(0, vocabulary, BLOCK, num_stages=4):
        logit = read_logits(logits, start + tl.arange(0, BLOCK), vocabulary)
        weight += tl.where(logit >= pivot, tl.exp((logit - peak) * scale), 0.0)
        above = tl.where(logit >= pivot, tl.minimum(above, logit), above)
        below = tl.where(logit >= pivot, below, tl.maximum(below, logit))
    return tl.sum(weight), tl.min(above), tl.max(below)


@_over_logits
def _nominate(
    logits: tensor,
    stride: tensor,
    vocabulary: tensor,
    temperatures: tensor,
    seeds: tensor,
    positions: tensor,
    floors: tensor,
    finalists: tensor,
    results: tensor,
    CHUNK: constexpr,
) -> None:
    """Scores count from the chunk's largest logit, or a low temperature would round their noise away."""
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    logit, temperature = read_logits(logits + row * stride, token, vocabulary), tl.load(temperatures + row)
    peak = tl.max(logit)
    score = logit - peak
    if temperature > 0:
        noise = _gumbel_noise(tl.load(seeds + row), tl.load(positions + row), token)
        score = tl.where(logit >= tl.load(floors + row), score / temperature + noise, -_INFINITY)
    best, at = tl.max(score), row * tl.num_programs(1) + tl.program_id(1)
    tl.store(finalists + at, tl.min(tl.where(score == best, token, vocabulary)))
    tl.store(results + 3 * at, peak)
    tl.store(results + 3 * at + 1, best)
    tl.store(results + 3 * at + 2, tl.sum(tl.where(score > -_INFINITY, tl.exp(score - best), 0.0)))


@triton.jit
def _elect(
    finalists: tensor,
    results: tensor,
    temperatures: tensor,
    tokens: tensor,
    shares: tensor,
    chunks: tensor,
    CHUNKS: constexpr,
) -> None:
    row, chunk = tl.program_id(0), tl.arange(0, CHUNKS)
    at, inside, temperature = row * chunks + chunk, chunk < chunks, tl.load(temperatures + row)
    peak, score = tl.load(results + 3 * at, inside, -_INFINITY), tl.load(results + 3 * at + 1, inside, 0.0)
    score += (peak - tl.max(peak)) / tl.where(temperature > 0, temperature, 1.0)
    best, weight = tl.max(score), tl.load(results + 3 * at + 2, inside, 0.0)
    tl.store(tokens + row, tl.min(tl.where(score == best, tl.load(finalists + at, inside, 0), 2**31 - 1)))
    tl.store(shares + row, 1 / tl.sum(weight * tl.exp(score - best)))


@triton.jit
def _gumbel_noise(seed: tensor, position: tensor, token: tensor) -> tensor:
    stream = _mix(_mix(seed.to(tl.uint64)) + position.to(tl.uint64) * _STRIDE)
    bits = (_mix(stream + token.to(tl.uint64) * _STRIDE) >> 32).to(tl.uint32)
    uniform, gap = (
        (bits.to(tl.float32) + 0.5) * 2.0**-32,
        ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32,
    )
    # The winners' uniforms are too near 1 for a float32, so their logarithm is a series in the gap.
    series = gap * (1 + gap * (1 / 2 + gap * (1 / 3 + gap * (1 / 4 + gap * (1 / 5)))))
    return -tl.log(tl.where(gap < 1 / 16, series, -tl.log(uniform)))


@triton.jit
def _mix(word: tensor) -> tensor:
    word = (word ^ (word >> 30)) * _MIX_FIRST
    word = (word ^ (word >> 27)) * _MIX_SECOND
    return word ^ (word >> 31)
