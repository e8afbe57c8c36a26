"""Finds the smallest logit that top-k and top-p keep, with one sweep of the vocabulary and no sort.

The sweep runs on the whole GPU, and finds the largest logit of each small group of tokens. The groups with
the largest of those hold all the likeliest tokens, so one program can search among them in its registers.
Only if a row keeps more tokens than they are sure to hold does that program search the whole row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import SamplingMetadata

GROUP_SIZE = 32  # tokens
CANDIDATE_GROUPS = 256  # so, but for ties, the candidates include this many of the likeliest tokens
_GROUPS_PER_PROGRAM = 32
_SEARCH_BLOCK = 2048  # logits, in a search of the whole row

_MAX_LOGIT = tl.constexpr(2.0**100)
_INFINITY = tl.constexpr(float("inf"))


def find_thresholds(gpu: Gpu, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """Return the smallest logit that each row of `logits`, [rows, vocab size], keeps."""
    num_rows, vocab_size = logits.shape
    num_groups = triton.cdiv(vocab_size, GROUP_SIZE)
    block_groups = triton.next_power_of_2(num_groups)
    num_candidates = min(CANDIDATE_GROUPS, block_groups)
    group_peaks = gpu.empty(num_rows, num_groups)
    group_masses = gpu.empty(num_rows, num_groups)
    candidate_groups = gpu.empty(num_rows, num_candidates, dtype=torch.int32)
    thresholds = gpu.empty(num_rows)
    row_arguments = (
        logits,
        logits.stride(0),
        vocab_size,
        metadata.temperatures,
        metadata.top_ks,
        metadata.top_ps,
    )

    gpu.launch(_group_peaks_kernel, num_rows, triton.cdiv(num_groups, _GROUPS_PER_PROGRAM))(
        *row_arguments, group_peaks, group_masses, GROUP_SIZE=GROUP_SIZE, BLOCK_GROUPS=_GROUPS_PER_PROGRAM
    )
    gpu.launch(_top_k_top_p_kernel, num_rows)(
        *row_arguments,
        group_peaks,
        group_masses,
        candidate_groups,
        thresholds,
        GROUP_SIZE=GROUP_SIZE,
        BLOCK_GROUPS=block_groups,
        CANDIDATE_GROUPS=num_candidates,
        SEARCH_BLOCK=_SEARCH_BLOCK,
        num_warps=16,
    )
    return thresholds


@triton.jit
def load_finite_logits(logits: tensor, token: tensor, vocab_size: tensor) -> tensor:
    """Load logits as float32, clamped to finite values, with -inf beyond the vocabulary.

    Even from a broken model, a search among them then ends, and a token is sampled. NaN counts as lowest.
    """
    logit = tl.load(logits + token, token < vocab_size, 0.0).to(tl.float32)
    finite = tl.where(logit > -_MAX_LOGIT, tl.minimum(logit, _MAX_LOGIT), -_MAX_LOGIT)
    return tl.where(token < vocab_size, finite, -_INFINITY)


@triton.jit
def _load_settings(
    row: tensor, vocab_size: tensor, temperatures: tensor, top_ks: tensor, top_ps: tensor
) -> tuple[tensor, ...]:
    """Return whether a row drops any token, and then its 1 / temperature, its top-k or 0, and its top-p."""
    temperature = tl.load(temperatures + row)
    top_k = tl.load(top_ks + row)
    top_k = tl.where(top_k < vocab_size, top_k, 0).to(tl.float32)
    top_p = tl.load(top_ps + row)
    drops_tokens = (temperature > 0) & ((top_k > 0) | (top_p < 1))
    return drops_tokens, 1 / temperature, top_k, top_p


# One binary however the logits lie in memory, since another could add them up in another order.
@triton.jit(do_not_specialize=["logits", "logits_stride", "temperatures", "top_ks", "top_ps"])
def _group_peaks_kernel(
    logits: tensor,
    logits_stride: tensor,
    vocab_size: tensor,
    temperatures: tensor,
    top_ks: tensor,
    top_ps: tensor,
    group_peaks: tensor,
    group_masses: tensor,
    GROUP_SIZE: constexpr,
    BLOCK_GROUPS: constexpr,
) -> None:
    """Find each group's largest logit, and its sum of exp((logit - largest) / T). Grid: (rows, chunks)."""
    row = tl.program_id(0).to(tl.int64)
    drops_tokens, scale, _, _ = _load_settings(row, vocab_size, temperatures, top_ks, top_ps)
    if drops_tokens:
        num_groups = tl.cdiv(vocab_size, GROUP_SIZE)
        group = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
        token = group[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
        logit = load_finite_logits(logits + row * logits_stride, token, vocab_size)
        peak = tl.max(logit, 1)
        mass = tl.sum(tl.exp((logit - peak[:, None]) * scale), 1)
        tl.store(group_peaks + row * num_groups + group, peak, group < num_groups)
        tl.store(group_masses + row * num_groups + group, mass, group < num_groups)


@triton.jit(do_not_specialize=["logits", "logits_stride", "temperatures", "top_ks", "top_ps"])
def _top_k_top_p_kernel(
    logits: tensor,
    logits_stride: tensor,
    vocab_size: tensor,
    temperatures: tensor,
    top_ks: tensor,
    top_ps: tensor,
    group_peaks: tensor,
    group_masses: tensor,
    candidate_groups: tensor,
    thresholds: tensor,
    GROUP_SIZE: constexpr,
    BLOCK_GROUPS: constexpr,
    CANDIDATE_GROUPS: constexpr,
    SEARCH_BLOCK: constexpr,
) -> None:
    """Find the smallest logit that top-k and then top-p keep. Grid: (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * logits_stride
    drops_tokens, scale, top_k, top_p = _load_settings(row, vocab_size, temperatures, top_ks, top_ps)
    threshold = tl.full((), -_MAX_LOGIT, tl.float32)
    if drops_tokens:
        num_groups = tl.cdiv(vocab_size, GROUP_SIZE)
        group = tl.arange(0, BLOCK_GROUPS)
        peaks = tl.load(group_peaks + row * num_groups + group, group < num_groups, -_INFINITY)
        masses = tl.load(group_masses + row * num_groups + group, group < num_groups, 0.0)
        peak = tl.max(peaks)
        row_mass = tl.sum(masses * tl.exp((peaks - peak) * scale))

        # At most CANDIDATE_GROUPS groups reach above this floor. At a scale of 0, every mass is 1.
        floor = _threshold_for_mass(peaks, vocab_size, threshold, peak, 0.0, CANDIDATE_GROUPS + 1, None)
        chosen_groups = _list_groups(
            peaks > floor, candidate_groups + row * CANDIDATE_GROUPS, CANDIDATE_GROUPS
        )
        token = chosen_groups[:, None] * GROUP_SIZE + tl.arange(0, GROUP_SIZE)[None, :]
        candidates = load_finite_logits(logits, token, vocab_size)
        candidates = tl.where(candidates > floor, candidates, -_INFINITY)

        if top_k > 0:
            are_enough = tl.sum((candidates > floor).to(tl.float32)) >= top_k
        else:
            are_enough = (
                _mass_from_pivot(candidates, vocab_size, floor, peak, scale, None)[0] >= top_p * row_mass
            )
        # With the lowest floor, every token that a grammar or a bias has not ruled out is a candidate.
        if are_enough | (floor == -_MAX_LOGIT):
            threshold = _search(candidates, vocab_size, peak, row_mass, scale, top_k, top_p, None)
        else:
            threshold = _search(logits, vocab_size, peak, row_mass, scale, top_k, top_p, SEARCH_BLOCK)
    tl.store(thresholds + row, threshold)


@triton.jit
def _list_groups(is_chosen: tensor, scratch: tensor, LENGTH: constexpr) -> tensor:
    """Return the indices of the chosen groups, [LENGTH], followed by one that is beyond the vocabulary."""
    ones = is_chosen.to(tl.int32)
    tl.store(scratch + tl.cumsum(ones, 0) - 1, tl.arange(0, is_chosen.shape[0]), is_chosen)
    tl.debug_barrier()  # one thread is about to read what another has written
    rank = tl.arange(0, LENGTH)
    return tl.load(scratch + rank, rank < tl.sum(ones), is_chosen.shape[0])


@triton.jit
def _search(
    logits: tensor,
    vocab_size: tensor,
    peak: tensor,
    row_mass: tensor,
    scale: tensor,
    top_k: tensor,
    top_p: tensor,
    BLOCK: constexpr,
) -> tensor:
    """Return the smallest logit that top-k and then top-p keep, among `logits` that include all of those.

    `logits` are values if BLOCK is None. Otherwise it points to a row, which is read BLOCK at a time.
    """
    threshold = tl.full((), -_MAX_LOGIT, tl.float32)
    kept_mass = row_mass
    if top_k > 0:
        threshold = _threshold_for_mass(logits, vocab_size, threshold, peak, 0.0, top_k, BLOCK)
        kept_mass = _mass_from_pivot(logits, vocab_size, threshold, peak, scale, BLOCK)[0]
    if top_p < 1:
        threshold = _threshold_for_mass(logits, vocab_size, threshold, peak, scale, top_p * kept_mass, BLOCK)
    return threshold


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
    """Return the largest logit, from `low` to `peak`, that has at least `wanted_mass` from it up, or `low`.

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
    if BLOCK is None:
        mass, smallest_above, largest_below = _compare_with_pivot(logits, pivot, peak, scale)
    else:
        mass = tl.zeros((BLOCK,), tl.float32)
        smallest_above = mass + _INFINITY
        largest_below = mass - _INFINITY
        for start in tl.range(0, vocab_size, BLOCK, num_stages=4):
            logit = load_finite_logits(logits, start + tl.arange(0, BLOCK), vocab_size)
            block_mass, above, below = _compare_with_pivot(logit, pivot, peak, scale)
            mass += block_mass
            smallest_above = tl.minimum(smallest_above, above)
            largest_below = tl.maximum(largest_below, below)
    return tl.sum(mass), tl.min(smallest_above), tl.max(largest_below)


@triton.jit
def _compare_with_pivot(logit: tensor, pivot: tensor, peak: tensor, scale: tensor) -> tuple[tensor, ...]:
    """Return what each logit adds to the sum, the minimum and the maximum of `_mass_from_pivot`."""
    is_above = logit >= pivot
    mass = tl.where(is_above, tl.exp((logit - peak) * scale), 0.0)
    return mass, tl.where(is_above, logit, _INFINITY), tl.where(is_above, -_INFINITY, logit)
