"""A drafter that works ahead on its own GPU, as the simulator sees it: the target never waits for it."""

from typing import NamedTuple

from leadout.policy.costs import CostCurve

# With this many branches for each sequence, this share of steps finds a block ready.
_BRANCHES_PER_SEQUENCE = 6
HIT_RATE = 0.75


class AheadDrafter(NamedTuple):
    """How much a drafter prepares during one step of a target that is one of `num_targets` on it."""

    costs: CostCurve
    num_targets: int

    def passes_per_step(self, num_drafting: int, context_length: int, step_s: float) -> float:
        """The passes that fit in a step. Every target's branches are rows of each pass."""
        rows = num_drafting * self.num_targets * _BRANCHES_PER_SEQUENCE
        pass_s = self.costs.seconds(rows, rows * context_length, rows * context_length)
        return step_s / pass_s

    def longest_block(self, num_drafting: int, context_length: int, step_s: float) -> int:
        """The most draft tokens that are ready in time. The first pass only finds the likely outcomes."""
        return max(int(self.passes_per_step(num_drafting, context_length, step_s)) - 1, 0)

    def share_of_steps(self, block_size: int, num_drafting: int, context_length: int, step_s: float) -> float:
        """The share of steps in which a sequence with a fixed block size runs. It sits out the others."""
        steps_to_draft = (block_size + 1) / self.passes_per_step(num_drafting, context_length, step_s)
        steps_after_hit = max(steps_to_draft, 1.0)
        steps_after_miss = 1 + max(steps_to_draft, 1.0)
        return 1 / (HIT_RATE * steps_after_hit + (1 - HIT_RATE) * steps_after_miss)
