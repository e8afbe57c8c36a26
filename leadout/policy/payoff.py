"""What speculation has been worth: lately, and over a time long enough to give up on a drafter."""

import logging

logger = logging.getLogger(__name__)

_LONG_TIME_S = 600.0  # of decoding; an idle server proves nothing
_LEAST_SAVING = 0.01
_HALF_LIFE_S = 10.0  # of decoding


class RecentStats:
    """Fading sums over the last steps, for the operator to read."""

    def __init__(self) -> None:
        self._sums = [0.0] * 5

    def note_step(self, blocks: int, guesses: int, accepted: int, seconds: float, plain: float) -> None:
        """`plain` is what the step's tokens would have taken with no guesses."""
        kept, news = 0.5 ** (seconds / _HALF_LIFE_S), (blocks, guesses, accepted, seconds, plain)
        self._sums = [total * kept + new for total, new in zip(self._sums, news, strict=True)]

    def figures(self) -> dict[str, float | None]:
        blocks, guesses, accepted, seconds, plain = self._sums
        return {
            "block_size": guesses / blocks if blocks else None,
            "acceptance": accepted / guesses if guesses >= 1 else None,
            "speedup": plain / seconds if seconds else None,
        }


class Payoff:
    def __init__(self) -> None:
        self._spent = self._saved = 0.0

    def note_step(self, seconds: float, saved: float) -> None:
        """`saved` is what the drafter's accepted guesses would have taken, less what all of them cost."""
        self._spent += seconds
        self._saved += saved
        if self._spent < _LONG_TIME_S:
            return
        if self._saved < _LEAST_SAVING * self._spent:
            logger.warning(
                "The drafter has not paid for itself: it saved %+.1f s in the last %.0f s of decoding. "
                "Try another drafter, or remove speculative_config to free its memory.",
                self._saved,
                self._spent,
            )
        self._spent = self._saved = 0.0
