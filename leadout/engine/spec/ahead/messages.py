"""What passes between a target and a drafter that works ahead."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from leadout.engine.request import LogitsOptions, Sampling
from leadout.policy.costs import CostCurve


class AheadRequest(NamedTuple):
    """One sequence's part in a `DraftRound`."""

    request_id: str
    tokens: list[int]  # all of them so far, from the target's end. The drafter is given only the new ones.
    block: list[int]  # the draft tokens that the target is verifying
    confidences: list[float]  # in each of those
    sampling: Sampling
    cache_salt: str = ""
    logits_options: LogitsOptions | None = None


class DraftRound(NamedTuple):
    """From a target: prepare the blocks that follow a step, which is starting now."""

    id: int
    requests: list[AheadRequest]
    block_size: int  # the most tokens to draft. With 0, the drafter only prefills, and does not answer.
    min_block_size: int = 0  # to draft however long that takes
    seconds: float = math.inf  # from now until the target picks its blocks
    # If false, the sequences are sitting out. Their outcomes are certain, and their blocks follow `tokens`.
    is_verifying: bool = True


class Block(NamedTuple):
    """Some draft tokens in a row, and the drafter's confidence in each."""

    tokens: list[int]
    confidences: list[float]


class Blocks(NamedTuple):
    """From a drafter: a round's blocks as far as they have come. Another follows each of its passes."""

    round_id: int
    request_indices: np.ndarray  # [branches] in the round's `requests`
    lengths: np.ndarray  # [branches] of the sequence, after the outcome
    last_tokens: np.ndarray  # [branches] of the sequence, likewise
    sizes: np.ndarray  # [branches] of the blocks
    tokens: np.ndarray  # [branches, the largest size]
    confidences: np.ndarray  # [branches, the largest size]
    is_final: bool

    @classmethod
    def none(cls, round_id: int) -> "Blocks":
        """The final answer to a round for which nothing was drafted."""
        empty = np.zeros(0, np.int64)
        return cls(round_id, empty, empty, empty, empty, empty.reshape(0, 0), np.zeros((0, 0)), is_final=True)

    @property
    def block_size(self) -> int:
        """The largest of `sizes`."""
        return self.tokens.shape[1]

    def find(self, request_index: int, length: int, last_token: int) -> Block | None:
        """Return the block for the outcome that left a request so long and so ending, if there is one."""
        is_true = self.request_indices == request_index
        is_true &= self.lengths == length
        is_true &= self.last_tokens == last_token
        (branches,) = is_true.nonzero()
        if not len(branches):
            return None
        branch = branches[0]
        size = self.sizes[branch]
        return Block(self.tokens[branch, :size].tolist(), self.confidences[branch, :size].tolist())


class AheadClient(ABC):
    """A connection to a drafter that works ahead. No call blocks, except `receive` for its timeout."""

    costs: CostCurve  # of the drafter's passes

    @property
    @abstractmethod
    def is_connected(self) -> bool:
        """Whether there is a drafter to send to."""

    @property
    @abstractmethod
    def is_backed_up(self) -> bool:
        """Whether earlier messages are still waiting to be sent, because the drafter is not reading."""

    @abstractmethod
    def send(self, draft_round: DraftRound) -> None:
        """Send a round, or queue it."""

    @abstractmethod
    def receive(self, timeout_s: float) -> list[Blocks]:
        """Return the answers that have come, waiting up to `timeout_s` for the first."""

    @abstractmethod
    def release(self, request_id: str) -> None:
        """Have the drafter forget a request."""
