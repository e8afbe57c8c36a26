"""Sending tokens to experts, and adding up what comes back. The products themselves are `matmul`'s."""

import numpy as np
from numba import prange

from leadout.kernels.cpu.compiler import helper, kernel
from leadout.kernels.cpu.memory import at
from leadout.kernels.cpu.vector import exponentiate

Array = np.ndarray


@kernel
def route(logits: Array, chosen: int, renormalise: bool) -> tuple[Array, Array]:
    tokens, count = logits.shape
    experts, weights = np.empty((tokens, chosen), np.int64), np.empty((tokens, chosen), np.float32)
    shares = np.empty((tokens, count), np.float32)
    for token in prange(tokens):
        _rank(logits, token, experts)
        everyone, kept = exponentiate(at(logits, token), count, 1.0, at(shares, token)), 0.0
        for rank in range(chosen):
            kept += shares[token, experts[token, rank]]
        for rank in range(chosen):
            weights[token, rank] = shares[token, experts[token, rank]] / (kept if renormalise else everyone)
    return experts, weights


@helper
def _rank(logits: Array, token: int, experts: Array) -> None:
    """An insertion sort that keeps only the best."""
    row, best, chosen = at(logits, token), at(experts, token), experts.shape[1]
    for expert in range(logits.shape[1]):
        rank = min(expert, chosen)
        while rank > 0 and row[expert] > row[best[rank - 1]]:
            if rank < chosen:
                best[rank] = best[rank - 1]
            rank -= 1
        if rank < chosen:
            best[rank] = expert


def group(experts: Array) -> tuple[Array, Array, Array]:
    """The routes in order of expert, each route's place in that order, and the groups for `multiply`."""
    order, counts = experts.argsort(axis=None, kind="stable"), np.bincount(experts.ravel())
    (touched,), ends = counts.nonzero(), counts.cumsum()
    return order, order.argsort(), np.stack([touched, (ends - counts)[touched], ends[touched]], axis=1)


@kernel
def combine(products: Array, weights: Array) -> Array:
    tokens, chosen = weights.shape
    out = np.zeros((tokens, products.shape[1]), np.float32)
    for token in prange(tokens):
        for rank in range(chosen):
            product, weight, total = at(products, token * chosen + rank), weights[token, rank], at(out, token)
            for i in range(products.shape[1]):
                total[i] += weight * product[i]
    return out
