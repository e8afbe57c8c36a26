"""Notices a drafter that has not paid for itself for a long time."""

import logging

logger = logging.getLogger(__name__)

_LONG_TIME_S = 600.0  # of decoding; an idle server proves nothing
_LEAST_SAVING = 0.01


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
