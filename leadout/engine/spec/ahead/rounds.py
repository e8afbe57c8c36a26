"""A round's progress in the drafter, from its arrival to its last answer."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from leadout.engine.spec.ahead.branches import Branches
from leadout.engine.spec.ahead.messages import Blocks, DraftRound
from leadout.engine.spec.ahead.outcomes import Outcomes
from leadout.engine.spec.ahead.trunks import Trunk


class Member(NamedTuple):
    """One request of a round."""

    request_index: int  # in the round's message
    trunk: Trunk
    num_tokens: int  # that the trunk had when the round arrived, without its newest
    newest: int
    block: list[int]  # that the target is verifying
    confidences: list[float]  # in each of its tokens

    @property
    def is_current(self) -> bool:
        """Whether the trunk is still there, and has not moved on since the round arrived."""
        return not self.trunk.is_removed and len(self.trunk.tokens) == self.num_tokens


class Answer(NamedTuple):
    """Blocks, and the target to send them to."""

    target: Hashable
    blocks: Blocks


@dataclass(eq=False)
class ActiveRound:
    """A round that the drafter has yet to finish.

    Its first pass runs its trunks over the blocks that are being verified, which gives each branch the
    token that it starts with. Each later pass adds a draft token to every branch.
    """

    target: Hashable
    message: DraftRound
    members: list[Member]
    deadline: float
    block_size: int  # the most tokens to draft

    outcomes: Outcomes | None = None  # one for each branch, from when its first pass is planned
    is_closed: bool = False  # it has had its final answer, so any pass in flight is ignored
    branches: Branches | None = None  # from the fork until its last pass is launched
    branch_trunks: list[Trunk] = field(default_factory=list)
    num_passes: int = 0  # launched on its branches
    num_launched: int = 0  # tokens of each block, with those in flight
    blocks: Blocks = field(init=False)

    def __post_init__(self) -> None:
        self.blocks = Blocks.none(self.message.id)

    def wants_token(self, ready_at: float) -> bool:
        """Whether to draft one more token for each block, which the target could have by `ready_at`."""
        if self.num_launched >= self.block_size:
            return False
        return self.num_launched < self.message.min_block_size or ready_at <= self.deadline

    def start_blocks(self, first_tokens: np.ndarray, confidences: np.ndarray) -> None:
        """Make an empty block for each outcome, given the token that each branch starts with, [branches].

        If the sequences are sitting out, their outcomes are past, and those tokens begin the blocks.
        """
        assert self.outcomes is not None
        members = [self.members[index] for index in self.outcomes.sequences.tolist()]
        request_indices = np.array([member.request_index for member in members])
        lengths = np.array([member.num_tokens + 1 for member in members])
        if self.message.is_verifying:
            lengths += self.outcomes.num_accepted + 1
            last_tokens = first_tokens
        else:
            last_tokens = np.array([member.newest for member in members])
        empty = np.zeros((len(members), 0), np.float32)
        self.blocks = Blocks(
            self.message.id, request_indices, lengths, last_tokens, empty.astype(np.int64), empty, False
        )
        if not self.message.is_verifying:
            self.append(first_tokens, confidences)

    def append(self, tokens: np.ndarray, confidences: np.ndarray) -> None:
        """Add a draft token to each block. Both arguments are [branches]."""
        self.blocks = self.blocks._replace(
            tokens=np.column_stack([self.blocks.tokens, tokens]),
            confidences=np.column_stack([self.blocks.confidences, confidences]),
        )

    def answer(self) -> Answer:
        """The blocks so far, for the round's target."""
        return Answer(self.target, self.blocks._replace(is_final=self.is_closed))
