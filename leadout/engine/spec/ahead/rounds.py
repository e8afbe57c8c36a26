"""A round's progress in the drafter, from its arrival to its last answer."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from leadout.engine.spec.ahead.branches import Branches
from leadout.engine.spec.ahead.messages import Block, Blocks, DraftRound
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
    tail: Block  # how the drafter went on from that block, too late for the target

    @property
    def draft_tokens(self) -> list[int]:
        """What the round's first pass runs after the newest token."""
        return self.block + self.tail.tokens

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

    Between the final answer and the next round there is time for a few more, a block's "tail". If the target
    accepts that block and supplies the first token of its tail, the rest is a head start on the next block.
    """

    target: Hashable
    message: DraftRound
    members: list[Member]
    deadline: float
    block_size: int  # the most tokens to draft

    outcomes: Outcomes | None = None  # one for each branch, from when its first pass is planned
    is_answered: bool = False  # it has had its final answer
    is_closed: bool = False  # so any pass in flight is ignored
    branches: Branches | None = None  # from the fork until its last pass is launched
    branch_trunks: list[Trunk] = field(default_factory=list)
    num_passes: int = 0  # launched on its branches
    num_launched: int = 0  # tokens of each block, with those in flight and without any head start
    num_collected: int = 0  # of those
    num_in_time: int | None = None  # of those, for the target. It is set once the last is launched.
    blocks: Blocks = field(init=False)  # with their tails, and room for more

    def __post_init__(self) -> None:
        self.blocks = Blocks.none(self.message.id)

    def wants_token(self, ready_at: float) -> bool:
        """Whether to draft one more token for each block, which the target could have by `ready_at`."""
        if self.num_launched >= self.block_size:
            return False
        return self.num_launched < self.message.min_block_size or ready_at <= self.deadline

    def head_starts(self) -> np.ndarray:
        """How many tokens each branch begins with, [branches]. The one that follows a tail has its length."""
        assert self.outcomes is not None
        sequences, num_accepted, ranks = self.outcomes
        block_sizes = np.array([len(member.block) for member in self.members])
        tail_sizes = np.array([len(member.tail.tokens) for member in self.members])
        follows_tail = (num_accepted == block_sizes[sequences]) & (ranks == 0)
        return tail_sizes[sequences] * follows_tail

    def start_blocks(self, first_tokens: np.ndarray, confidences: np.ndarray) -> None:
        """Begin a block for each outcome, given the token that each branch starts with, [branches].

        If the sequences are sitting out, their outcomes are past, and those tokens begin the blocks.
        """
        assert self.outcomes is not None
        members = [self.members[index] for index in self.outcomes.sequences.tolist()]
        request_indices = np.array([member.request_index for member in members])
        lengths = np.array([member.num_tokens + 1 for member in members])
        if self.message.is_verifying:
            lengths += self.outcomes.num_accepted + 1
            last_tokens = first_tokens.copy()
        else:
            last_tokens = np.array([member.newest for member in members])
        sizes = self.head_starts()
        shape = (len(members), sizes.max() + self.block_size)
        blocks = Blocks(
            self.message.id,
            request_indices,
            lengths,
            last_tokens,
            sizes,
            tokens=np.zeros(shape, np.int64),
            confidences=np.zeros(shape, np.float32),
            is_final=False,
        )
        for branch in sizes.nonzero()[0].tolist():
            tail = members[branch].tail
            blocks.last_tokens[branch] = tail.tokens[0]
            blocks.tokens[branch, : sizes[branch]] = [*tail.tokens[1:], first_tokens[branch]]
            blocks.confidences[branch, : sizes[branch]] = [*tail.confidences[1:], confidences[branch]]
        self.blocks = blocks
        if not self.message.is_verifying:
            self.append(first_tokens, confidences)

    def append(self, tokens: np.ndarray, confidences: np.ndarray) -> None:
        """Add a draft token to each block. Both arguments are [branches]."""
        blocks = self.blocks
        places = np.arange(len(tokens)), blocks.sizes
        blocks.tokens[places] = tokens
        blocks.confidences[places] = confidences
        self.blocks = blocks._replace(sizes=blocks.sizes + 1)
        self.num_collected += 1

    def tail_after(self, trunk: Trunk, block: list[int]) -> Block:
        """The tokens that were drafted beyond a block, which the target now verifies for a trunk."""
        for member in self.members:
            if member.trunk is trunk:
                drafted = self.blocks.find(member.request_index, len(trunk.tokens) + 1, trunk.newest[0])
                if drafted and drafted.tokens[: len(block)] == block:
                    return Block(drafted.tokens[len(block) :], drafted.confidences[len(block) :])
        return Block([], [])

    def answer(self) -> Answer:
        """The blocks so far, for the round's target."""
        sizes = np.minimum(self.blocks.sizes, self.block_size)
        largest = sizes.max(initial=0)
        blocks = self.blocks._replace(
            sizes=sizes,
            tokens=self.blocks.tokens[:, :largest].copy(),
            confidences=self.blocks.confidences[:, :largest].copy(),
            is_final=self.is_answered,
        )
        return Answer(self.target, blocks)
