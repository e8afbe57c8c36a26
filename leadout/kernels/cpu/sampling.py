"""The one verification rule: argmax(logits / T + noise), among the tokens that top-k and top-p keep."""

import math
from typing import Any

import numpy as np
from numba import prange

from leadout.kernels.constants import MIX_FIRST, MIX_SECOND, STRIDE
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import at
from leadout.kernels.cpu.vector import exponentiate, largest

Array = np.ndarray
_STRIDE, _MIX_FIRST, _MIX_SECOND = np.uint64(STRIDE), np.uint64(MIX_FIRST), np.uint64(MIX_SECOND)

# The most noise that a uniform number below _USUAL, and that any 32-bit one, can give.
_USUAL, _USUAL_NOISE, _MOST_NOISE = 0.99, 4.61, 22.9
# A score this far below the leader's cannot win, and hardly changes the winner's share.
_HOPELESS = 12.0


@kernel
def sample(
    logits: Array, temperatures: Array, top_ks: Array, top_ps: Array, seeds: Array, positions: Array
) -> tuple[Array, Array]:
    rows, vocabulary = logits.shape
    tokens, shares = np.empty(rows, np.int64), np.empty(rows, np.float32)
    for row in prange(rows):
        if temperatures[row] == 0:
            tokens[row], shares[row] = _greedy(at(logits, row), vocabulary)
        else:
            stream = _mix(_mix(np.uint64(seeds[row])) + np.uint64(positions[row]) * _STRIDE)
            scale = 1 / np.float64(temperatures[row])
            floor = _floor(at(logits, row), vocabulary, scale, top_ks[row], top_ps[row])
            tokens[row], shares[row] = _noisy_argmax(at(logits, row), vocabulary, scale, floor, stream)
    return tokens, shares


@helper
def _greedy(logits: Any, vocabulary: int) -> tuple[int, float]:
    weights = np.empty(vocabulary, np.float32)
    total = exponentiate(logits, vocabulary, 1.0, at(weights, 0))
    token = _first_largest(logits, vocabulary)
    return token, weights[token] / total


@helper
def _first_largest(logits: Any, vocabulary: int) -> int:
    peak = largest(logits, vocabulary)
    for token in range(vocabulary):
        if logits[token] == peak:
            return token
    return 0  # a broken model's logits may all be NaN


@helper
def _floor(logits: Any, vocabulary: int, scale: float, top_k: int, top_p: float) -> float:
    """The smallest logit that is kept."""
    weights, floor = np.empty(vocabulary, np.float32), -math.inf
    if 0 < top_k < vocabulary:
        weights.fill(1)
        floor = _floor_by_weight(logits, weights, floor, top_k)
    if top_p < 1:
        exponentiate(logits, vocabulary, scale, at(weights, 0))
        kept = 0.0
        for token in range(vocabulary):
            kept += weights[token] if logits[token] >= floor else 0.0
        floor = _floor_by_weight(logits, weights, floor, top_p * kept)
    return floor


@helper
def _floor_by_weight(logits: Any, weights: Array, floor: float, enough: float) -> float:
    """The smallest logit, from `floor` up, with less than `enough` weight above it: a quickselect."""
    undecided, count = np.empty(len(weights), np.int32), 0
    for token in range(len(weights)):
        undecided[count] = token
        count += logits[token] >= floor
    while count:
        pivot, above, level = logits[undecided[count // 2]], 0.0, 0.0
        for token in undecided[:count]:
            above += weights[token] if logits[token] > pivot else 0.0
            level += weights[token] if logits[token] == pivot else 0.0
        keep_pivot = above < enough
        if keep_pivot:
            floor, enough = pivot, enough - above - level
        before, count = count, 0
        for token in undecided[:before]:
            undecided[count] = token
            count += logits[token] < pivot if keep_pivot else logits[token] > pivot
    return floor


@helper
def _noisy_argmax(logits: Any, vocabulary: int, scale: float, floor: float, stream: Any) -> tuple[int, float]:
    favourite = _first_largest(logits, vocabulary)
    peak = np.float64(logits[favourite])
    winner, best, weight = favourite, _gumbel(_uniform(stream, favourite)), 1.0
    for token in range(vocabulary):
        if token == favourite or logits[token] < floor:
            continue
        score, uniform = (logits[token] - peak) * scale, _uniform(stream, token)
        if score + (_USUAL_NOISE if uniform < _USUAL else _MOST_NOISE) < best - _HOPELESS:
            continue
        score += _gumbel(uniform)
        if score > best:
            winner, best, weight = token, score, weight * math.exp(best - score) + 1
        else:
            weight += math.exp(score - best)
    return winner, 1 / weight


@helper
def _gumbel(uniform: float) -> float:
    return -math.log(-math.log(uniform))


@helper
def _uniform(stream: Any, token: int) -> float:
    return ((_mix(stream + np.uint64(token) * _STRIDE) >> np.uint64(32)) + 0.5) / 2.0**32


@helper
def _mix(word: Any) -> Any:
    word = (word ^ (word >> np.uint64(30))) * _MIX_FIRST
    word = (word ^ (word >> np.uint64(27))) * _MIX_SECOND
    return word ^ (word >> np.uint64(31))
