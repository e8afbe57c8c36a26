"""What speculation did for one request, as its sender is told."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from leadout.engine.request import EngineOutput

_OVERRULED = " (at admission only: the reply then speculated)"


@dataclass
class SpeculationReport:
    """The decision at admission (`block_size` and `reason`), beside counts of what then happened.

    The two can differ: the planner may overrule the decision, and copied draft tokens need no drafter.
    """

    method: str | None
    block_size: int
    reason: str
    summary: str = "not finished"
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    copied: int = 0  # of those accepted
    drafted_per_position: list[int] = field(default_factory=list)
    accepted_per_position: list[int] = field(default_factory=list)

    def count_step(self, output: EngineOutput, accepted: int) -> None:
        """Count one decoding step, of whose draft tokens the reply kept `accepted`."""
        self.steps += 1
        self.drafted += output.drafted
        self.accepted += accepted
        if output.copied or output.predicted:
            self.copied += accepted
        for position in range(output.drafted):
            if position == len(self.drafted_per_position):
                self.drafted_per_position.append(0)
                self.accepted_per_position.append(0)
            self.drafted_per_position[position] += 1
            if position < accepted:
                self.accepted_per_position[position] += 1

    def summarize(self) -> None:
        """Put the counts into words, once they are final."""
        if not self.drafted:
            self.summary = "no draft tokens were verified"
            return
        tokens_per_step = (self.steps + self.accepted) / self.steps
        self.summary = (
            f"{self.accepted} of {self.drafted} draft tokens were accepted ({self.copied} copied), "
            f"for {tokens_per_step:.2f} tokens a step"
        )
        if not self.block_size and not self.reason.endswith(_OVERRULED):
            self.reason += _OVERRULED


def combine_reports(reports: Sequence[SpeculationReport]) -> SpeculationReport:
    """One report for several choices: the first one's decision, with the counts of all."""
    total = replace(reports[0])
    for report in reports[1:]:
        total.steps += report.steps
        total.drafted += report.drafted
        total.accepted += report.accepted
        total.copied += report.copied
        total.drafted_per_position = _add(total.drafted_per_position, report.drafted_per_position)
        total.accepted_per_position = _add(total.accepted_per_position, report.accepted_per_position)
    total.summarize()
    return total


def _add(counts: list[int], more: list[int]) -> list[int]:
    return [count + extra for count, extra in zip_longest(counts, more, fillvalue=0)]
