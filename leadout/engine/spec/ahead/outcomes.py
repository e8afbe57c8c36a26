"""Which outcomes of a step to draft for: the likeliest, as far as a budget of rows goes."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leadout.policy.costs import CostCurve

NUM_CHOICES = 8  # of the drafter's tokens at each position, which are candidates for the target's

# Branches may make a pass this much longer than a pass of one row. Longer passes mean shorter blocks.
_MAX_SLOWDOWN = 1.3
_MIN_PROBABILITY = 2e-4  # below this, an outcome is not worth a row even if one is free
# No draft token is sure to be accepted, or to be rejected.
_MIN_ACCEPTANCE = 0.05
_MAX_ACCEPTANCE = 0.98

# How often the target's token is the drafter's first choice, its second, and so on: about a power law.
_BY_RANK = np.arange(1, NUM_CHOICES + 2) ** -2.7
_AFTER_BLOCK = _BY_RANK[:-1] / _BY_RANK.sum()
_AFTER_REJECTION = _BY_RANK[1:] / _BY_RANK[1:].sum()


class Outcomes(NamedTuple):
    """Some outcomes of a step, for any of its sequences. Each field is [outcomes].

    The target's token is named by its rank, so that branches can be forked before the drafter has found it.
    """

    sequences: np.ndarray  # indices in the step
    num_accepted: np.ndarray  # of the draft tokens
    ranks: np.ndarray  # from 0, among the drafter's choices for the next position but its draft token


def likeliest_outcomes(confidences: Sequence[Sequence[float]], budget: int) -> Outcomes:
    """Return up to `budget` of a step's likeliest outcomes, over all of its sequences.

    `confidences` has the drafter's own for each token of each sequence's block.
    """
    # For each position: its sequence, the draft tokens before it, and how likely the step is to end there.
    sequences = []
    num_accepted: list[int] = []
    endings = []
    by_rank = []
    for index, block in enumerate(confidences):
        survival = 1.0
        for confidence in block:
            acceptance = min(_MAX_ACCEPTANCE, max(_MIN_ACCEPTANCE, confidence))  # in this order for NaN
            endings.append(survival * (1 - acceptance))
            survival *= acceptance
        endings.append(survival)
        sequences += [index] * (len(block) + 1)
        num_accepted += range(len(block) + 1)
        by_rank += [_AFTER_REJECTION] * len(block) + [_AFTER_BLOCK]

    probabilities = (np.array(endings)[:, None] * by_rank).ravel()
    order = np.argsort(-probabilities)[:budget]
    positions, ranks = np.divmod(order[probabilities[order] >= _MIN_PROBABILITY], NUM_CHOICES)
    return Outcomes(np.array(sequences)[positions], np.array(num_accepted)[positions], ranks)


def row_budget(costs: CostCurve, context: int, max_rows: int) -> int:
    """The most branches that a pass should have, up to `max_rows`, if each attends to `context` tokens."""

    def pass_seconds(rows: int) -> float:
        return costs.draft_seconds(0, rows, rows * context)

    return bisect_right(range(1, max_rows + 1), _MAX_SLOWDOWN * pass_seconds(1), key=pass_seconds)
