"""Which outcomes of a step to draft for: the likeliest, as far as a budget of rows goes."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from leadout.policy.costs import CostCurve

NUM_CHOICES = 8  # of the drafter's tokens at each position, which are candidates for the target's

# Branches may make a pass this much longer than a pass of one row. Longer passes mean shorter blocks.
_MAX_SLOWDOWN = 1.4
_MIN_PROBABILITY = 1e-4  # below this, an outcome is not worth a row even if one is free
# The target picks a token that the drafter thought unlikely more often than the drafter expects.
_FLATTENING = 0.6


class Outcomes(NamedTuple):
    """Some outcomes of a step, for any of its sequences. Each field is [outcomes]."""

    sequences: np.ndarray  # indices in the step
    num_accepted: np.ndarray  # of the draft tokens
    tokens: np.ndarray  # that the target supplies after those


def likeliest_outcomes(
    blocks: Sequence[Sequence[int]], choices: np.ndarray, probabilities: np.ndarray, budget: int
) -> Outcomes:
    """Return up to `budget` of the likeliest outcomes of verifying `blocks`, over all of the sequences.

    `choices` are the drafter's best tokens, and `probabilities` are theirs. Both are [positions, choices],
    with a row for each draft token and one more after each block.
    """
    weights = probabilities**_FLATTENING
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1.0)
    draft_tokens = np.array([token for block in blocks for token in (*block, -1)])
    is_draft_token = choices == draft_tokens[:, None]
    acceptances = iter((weights * is_draft_token).sum(axis=1).tolist())

    # For each position: its sequence, the draft tokens before it, and the probability that all are accepted.
    sequences = []
    num_accepted = []
    survivals = []
    for index, block in enumerate(blocks):
        survival = 1.0
        for position in range(len(block) + 1):
            sequences.append(index)
            num_accepted.append(position)
            survivals.append(survival)
            survival *= next(acceptances)

    # Where the target supplies the draft token, the step goes on, so that is no outcome.
    likelihoods = (np.array(survivals)[:, None] * weights * ~is_draft_token).ravel()
    order = np.argsort(-likelihoods)[:budget]
    order = order[likelihoods[order] >= _MIN_PROBABILITY]
    positions = order // choices.shape[1]
    return Outcomes(np.array(sequences)[positions], np.array(num_accepted)[positions], choices.ravel()[order])


def row_budget(costs: CostCurve, context: int, max_rows: int) -> int:
    """The most branches that a pass should have, up to `max_rows`, if each attends to `context` tokens."""
    allowed_s = _MAX_SLOWDOWN * costs.seconds(1, context)
    return bisect_right(
        range(1, max_rows + 1), allowed_s, key=lambda rows: costs.seconds(rows, rows * context)
    )
