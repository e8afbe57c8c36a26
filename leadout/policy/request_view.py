"""The decoding requests of a step, as the planner sees them."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from leadout.policy.traffic import Traffic


class RequestView(NamedTuple):
    """A decoding request, as the planner sees it."""

    draft_limit: int  # the most tokens that the drafter could make for it in this step
    context: int
    lag: int  # tokens that the drafter has yet to prefill
    generated: int
    left: int  # tokens until its length limit
    copy_limit: int = 0  # the most tokens that could be copied from its context
    match_length: int = 0  # of the n-gram that those would follow
    position_bias: float = 0.0  # from the drafter's `RequestBias`, like the next
    confidence_bias: float = 0.0
    copy_bias: float = 0.0


class RequestArrays:
    """The fields of several `RequestView`s, as an array for each."""

    def __init__(self, views: Sequence[RequestView], traffic: Traffic) -> None:
        columns = np.fromiter(chain.from_iterable(views), np.float64).reshape(len(views), -1).T
        (
            self.draft_limits,
            self.contexts,
            self.lags,
            self.generated,
            self.left,
            self.copy_limits,
            self.match_lengths,
            self.position_biases,
            self.confidence_biases,
            self.copy_biases,
        ) = columns
        self.weights = traffic.weights(self.left)
        self.luck = traffic.luck_of_slowest(self.left)
