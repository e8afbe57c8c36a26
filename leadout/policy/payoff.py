"""What speculation has been worth: recently, and over a time long enough to give up on a drafter."""

import logging
import operator
from dataclasses import astuple, dataclass

logger = logging.getLogger(__name__)

# Both count time spent decoding, since an idle server proves nothing.
_HALF_LIFE_S = 10.0
_REVIEW_PERIOD_S = 600.0
_MIN_SAVING = 0.01  # of the period


@dataclass
class RecentStats:
    """Exponentially fading sums over the last steps, for the operator to read."""

    blocks: float = 0.0
    verified: float = 0.0  # draft tokens
    accepted: float = 0.0
    seconds: float = 0.0
    plain_seconds: float = 0.0  # that as many tokens would have taken without speculation

    def note_step(
        self, blocks: int, verified: int, accepted: int, seconds: float, plain_seconds: float
    ) -> None:
        """Fade the sums by a step's `seconds`, and add the step. `blocks` is its number of decodes."""
        kept = 0.5 ** (seconds / _HALF_LIFE_S)
        self.blocks = kept * self.blocks + blocks
        self.verified = kept * self.verified + verified
        self.accepted = kept * self.accepted + accepted
        self.seconds = kept * self.seconds + seconds
        self.plain_seconds = kept * self.plain_seconds + plain_seconds

    def figures(self) -> dict[str, float | None]:
        """The fields of `/status`. Each is None until there is something to measure."""
        return {
            "block_size": self.verified / self.blocks if self.blocks else None,
            "acceptance": self.accepted / self.verified if self.verified >= 1 else None,
            "speedup": self.plain_seconds / self.seconds if self.seconds else None,
        }


@dataclass
class ServiceCounts:
    """What one version of the drafter has done for the requests that were allowed to speculate."""

    decodes: int = 0
    drafter_tokens: int = 0  # that were accepted
    other_tokens: int = 0  # that were accepted, and came from the context, a grammar or a prediction
    # Blocks whose first token was compared with the true one, and those in which it was right. Unlike the
    # tokens of a step, their ratio does not depend on the block sizes, and so not on the load.
    graded_blocks: int = 0
    right_blocks: int = 0

    def __add__(self, other: "ServiceCounts") -> "ServiceCounts":
        return ServiceCounts(*map(operator.add, astuple(self), astuple(other)))


class Payoff:
    """Logs a warning after each long period in which the drafter saved next to nothing."""

    def __init__(self) -> None:
        self._spent_s = 0.0
        self._saved_s = 0.0

    def note_step(self, seconds: float, saved_s: float) -> None:
        """Add a step of `seconds`, and review the drafter if a period has ended.

        `saved_s` is the time that its accepted tokens would have taken without it, less what drafting and
        verifying cost. It is negative if the drafter lost time.
        """
        self._spent_s += seconds
        self._saved_s += saved_s
        if self._spent_s < _REVIEW_PERIOD_S:
            return
        if self._saved_s < _MIN_SAVING * self._spent_s:
            logger.warning(
                "The drafter has not paid for itself: it saved %+.1f s in the last %.0f s of decoding. "
                "Try another drafter, or remove speculative_config to free its memory.",
                self._saved_s,
                self._spent_s,
            )
        self._spent_s = 0.0
        self._saved_s = 0.0
