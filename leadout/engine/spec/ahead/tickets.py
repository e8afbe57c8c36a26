"""What a target remembers of the rounds that it has sent."""

from dataclasses import dataclass
from typing import NamedTuple

from leadout.engine.spec.ahead.messages import Block, Blocks


@dataclass(eq=False)
class SentRound:
    """A round that has been sent, and the best answer to it so far."""

    is_verifying: bool
    pick_at: float  # when its blocks are needed
    times_out_at: float
    blocks: Blocks | None = None
    picked_from: Blocks | None = None  # the answer that the device was given, which a fuller one may follow

    @property
    def is_final(self) -> bool:
        return self.blocks is not None and self.blocks.is_final

    def note_answer(self, blocks: Blocks) -> None:
        """Keep the fullest answer, whatever their order."""
        if self.blocks is None or (not self.is_final and blocks.sizes.sum() >= self.blocks.sizes.sum()):
            self.blocks = blocks


class Ticket(NamedTuple):
    """A sequence's place in the latest round that it was part of."""

    round: SentRound
    request_index: int
    length: int  # of the sequence, when the round was sent

    def find_block(self, tokens: list[int], as_picked: bool = False) -> Block | None:
        """The block that follows the sequence's `tokens`, in the best answer or else in the device's."""
        blocks = self.round.picked_from if as_picked else self.round.blocks
        return blocks.find(self.request_index, len(tokens), tokens[-1]) if blocks else None
