"""Gumbel-max sampling: argmax(logits / T + noise), among the tokens that top-k and top-p keep."""

import math

import numpy as np
from numba import prange

from leadout.kernels.constants import SPLITMIX_GAMMA, SPLITMIX_MULTIPLIER_1, SPLITMIX_MULTIPLIER_2
from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import Pointer, at
from leadout.kernels.cpu.vector import max_of, softmax_numerators

Array = np.ndarray
_GAMMA = np.uint64(SPLITMIX_GAMMA)
_MULTIPLIER_1 = np.uint64(SPLITMIX_MULTIPLIER_1)
_MULTIPLIER_2 = np.uint64(SPLITMIX_MULTIPLIER_2)

# Upper bounds on the noise, which spare most tokens its two logarithms.
_USUAL_UNIFORM = 0.99
_USUAL_MAX_NOISE = 4.61  # for a uniform number below _USUAL_UNIFORM
_MAX_NOISE = 22.9  # for any 32-bit uniform number
# A score this far below the best so far cannot win, and hardly changes the winner's confidence.
_NEGLIGIBLE_GAP = 12.0


@kernel
def sample(
    logits: Array, temperatures: Array, top_ks: Array, top_ps: Array, seeds: Array, positions: Array
) -> tuple[Array, Array]:
    """Sample from `logits`, [rows, vocab size]. Returns token ids and confidences, both [rows]."""
    num_rows, vocab_size = logits.shape
    token_ids = np.empty(num_rows, np.int64)
    confidences = np.empty(num_rows, np.float32)
    for row in prange(num_rows):
        row_logits = at(logits, row)
        if temperatures[row] == 0:
            token_ids[row], confidences[row] = _greedy(row_logits, vocab_size)
        else:
            stream = _splitmix(_splitmix(np.uint64(seeds[row])) + np.uint64(positions[row]) * _GAMMA)
            scale = 1 / np.float64(temperatures[row])
            threshold = _top_k_top_p_threshold(row_logits, vocab_size, scale, top_ks[row], top_ps[row])
            token_ids[row], confidences[row] = _gumbel_argmax(
                row_logits, vocab_size, scale, threshold, stream
            )
    return token_ids, confidences


@helper
def _greedy(logits: Pointer, vocab_size: int) -> tuple[int, float]:
    """Return the likeliest token and its probability."""
    numerators = np.empty(vocab_size, np.float32)
    denominator = softmax_numerators(logits, vocab_size, 1.0, at(numerators, 0))
    token = _argmax(logits, vocab_size)
    return token, numerators[token] / denominator


@helper
def _argmax(logits: Pointer, vocab_size: int) -> int:
    """Return the first token with the largest logit."""
    peak = max_of(logits, vocab_size)
    for token in range(vocab_size):
        if logits[token] == peak:
            return token
    return 0  # a broken model's logits may all be NaN


@helper
def _top_k_top_p_threshold(logits: Pointer, vocab_size: int, scale: float, top_k: int, top_p: float) -> float:
    """Return the smallest logit that top-k and then top-p keep. `scale` is 1 / temperature."""
    masses = np.empty(vocab_size, np.float32)
    threshold = -math.inf
    if 0 < top_k < vocab_size:
        masses.fill(1)
        threshold = _threshold_for_mass(logits, masses, threshold, top_k)
    if top_p < 1:
        softmax_numerators(logits, vocab_size, scale, at(masses, 0))
        kept_mass = 0.0
        for token in range(vocab_size):
            kept_mass += masses[token] if logits[token] >= threshold else 0.0
        threshold = _threshold_for_mass(logits, masses, threshold, top_p * kept_mass)
    return threshold


@helper
def _threshold_for_mass(logits: Pointer, masses: Array, threshold: float, wanted_mass: float) -> float:
    """Return the smallest logit, from `threshold` up, that has less than `wanted_mass` above it.

    It is a weighted quickselect. Candidates are filtered by always writing and then advancing the count by
    a comparison, because a branch on random logits would be mispredicted half of the time.
    """
    candidates = np.empty(len(masses), np.int32)
    num_candidates = 0
    for token in range(len(masses)):
        candidates[num_candidates] = token
        num_candidates += logits[token] >= threshold

    while num_candidates:
        pivot = logits[candidates[num_candidates // 2]]
        mass_above = 0.0
        mass_at_pivot = 0.0
        for token in candidates[:num_candidates]:
            mass_above += masses[token] if logits[token] > pivot else 0.0
            mass_at_pivot += masses[token] if logits[token] == pivot else 0.0
        keep_pivot = mass_above < wanted_mass
        if keep_pivot:
            threshold = pivot
            wanted_mass = wanted_mass - mass_above - mass_at_pivot

        previous_count = num_candidates
        num_candidates = 0
        for token in candidates[:previous_count]:
            candidates[num_candidates] = token
            num_candidates += logits[token] < pivot if keep_pivot else logits[token] > pivot
    return threshold


@helper
def _gumbel_argmax(
    logits: Pointer, vocab_size: int, scale: float, threshold: float, stream: np.uint64
) -> tuple[int, float]:
    """Return the token with the best noisy score, and its probability under the softmax of those scores."""
    # Starting from the likeliest token lets most of the others be skipped.
    likeliest = _argmax(logits, vocab_size)
    peak = np.float64(logits[likeliest])
    winner = likeliest
    best_score = _gumbel(_uniform(stream, likeliest))
    denominator = 1.0  # of an online softmax: the sum of exp(score - best_score)
    for token in range(vocab_size):
        if token == likeliest or logits[token] < threshold:
            continue
        score = (logits[token] - peak) * scale
        uniform = _uniform(stream, token)
        max_noise = _USUAL_MAX_NOISE if uniform < _USUAL_UNIFORM else _MAX_NOISE
        if score + max_noise < best_score - _NEGLIGIBLE_GAP:
            continue
        score += _gumbel(uniform)
        if score > best_score:
            denominator = denominator * math.exp(best_score - score) + 1
            winner = token
            best_score = score
        else:
            denominator += math.exp(score - best_score)
    return winner, 1 / denominator


@helper
def _gumbel(uniform: float) -> float:
    """Turn a uniform number into Gumbel noise."""
    return -math.log(-math.log(uniform))


@helper
def _uniform(stream: np.uint64, token: int) -> np.float64:
    """Return a token's uniform number, in (0, 1), from the noise stream of one seed and position."""
    bits = _splitmix(stream + np.uint64(token) * _GAMMA) >> np.uint64(32)
    return (bits + 0.5) / 2.0**32


@helper
def _splitmix(word: np.uint64) -> np.uint64:
    """Scramble a word with SplitMix64's finalizer."""
    word = (word ^ (word >> np.uint64(30))) * _MULTIPLIER_1
    word = (word ^ (word >> np.uint64(27))) * _MULTIPLIER_2
    return word ^ (word >> np.uint64(31))
