"""MoE routing, and the weighted sum of the experts' outputs. The matmuls themselves are in `matmul.py`."""

import numpy as np
from numba import prange

from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import at
from leadout.kernels.cpu.vector import softmax_numerators

Array = np.ndarray


@kernel
def route(logits: Array, top_k: int, renormalize: bool) -> tuple[Array, Array]:
    """Choose experts from `logits`, [tokens, experts]. Returns ids and weights, both [tokens, top_k]."""
    num_tokens, num_experts = logits.shape
    topk_ids = np.empty((num_tokens, top_k), np.int64)
    topk_weights = np.empty((num_tokens, top_k), np.float32)
    numerators = np.empty((num_tokens, num_experts), np.float32)
    for token in prange(num_tokens):
        _select_top_k(logits, token, topk_ids)
        sum_of_all = softmax_numerators(at(logits, token), num_experts, 1.0, at(numerators, token))
        sum_of_chosen = 0.0
        for rank in range(top_k):
            sum_of_chosen += numerators[token, topk_ids[token, rank]]
        denominator = sum_of_chosen if renormalize else sum_of_all
        for rank in range(top_k):
            topk_weights[token, rank] = numerators[token, topk_ids[token, rank]] / denominator
    return topk_ids, topk_weights


@helper
def _select_top_k(logits: Array, token: int, topk_ids: Array) -> None:
    """Fill one token's row of `topk_ids`, by an insertion sort that keeps only the best."""
    row = at(logits, token)
    best = at(topk_ids, token)
    top_k = topk_ids.shape[1]
    for expert in range(logits.shape[1]):
        rank = min(expert, top_k)
        while rank > 0 and row[expert] > row[best[rank - 1]]:
            if rank < top_k:
                best[rank] = best[rank - 1]
            rank -= 1
        if rank < top_k:
            best[rank] = expert


def sort_by_expert(topk_ids: Array) -> tuple[Array, Array, Array]:
    """Sort the routes of `topk_ids`, [tokens, top_k], by expert.

    Returns the routes in sorted order, each route's index in that order, and the matmul's segments:
    (expert, first row, end row) for each expert in use.
    """
    sorted_routes = topk_ids.argsort(axis=None, kind="stable")
    counts = np.bincount(topk_ids.ravel())
    ends = counts.cumsum()
    starts = ends - counts
    (in_use,) = counts.nonzero()
    segments = np.stack([in_use, starts[in_use], ends[in_use]], axis=1)
    return sorted_routes, sorted_routes.argsort(), segments


@kernel
def combine(expert_outputs: Array, topk_weights: Array) -> Array:
    """Add up each token's weighted routes, in order: [tokens * top_k, width] -> [tokens, width]."""
    num_tokens, top_k = topk_weights.shape
    width = expert_outputs.shape[1]
    out = np.zeros((num_tokens, width), np.float32)
    for token in prange(num_tokens):
        total = at(out, token)
        for rank in range(top_k):
            expert_output = at(expert_outputs, token * top_k + rank)
            weight = topk_weights[token, rank]
            for i in range(width):
                total[i] += weight * expert_output[i]
    return out
