"""Guesses that the text will go on as it did the last time that it looked like this."""

from collections.abc import Sequence
from itertools import cycle, islice

from leadout.engine.spec.interface import Ask, Draft
from leadout.policy.costs import CostCurve

_LONGEST_CREDITED = 32


class NgramDrafter:
    def __init__(self, lengths: range) -> None:
        self.costs = CostCurve.free()
        self._lengths = lengths
        self._texts: dict[str, str] = {}  # a character for each token, because str.rfind is fast

    def propose(self, asks: Sequence[Ask]) -> list[Draft]:
        return [self._look_up(ask) for ask in asks]

    def release(self, request_id: str) -> None:
        self._texts.pop(request_id, None)

    def _look_up(self, ask: Ask) -> Draft:
        text = self._texts.get(ask.request_id, "")
        text = self._texts[ask.request_id] = text + "".join(map(chr, ask.tokens[len(text) :]))
        for length in reversed(self._lengths):
            if (start := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                continue
            end = start + length
            while length < min(end, _LONGEST_CREDITED) and text[end - length - 1] == text[-length - 1]:
                length += 1
            # A match that runs into the present repeats with that period.
            guesses = [*islice(cycle(ask.tokens[end : end + ask.block_size]), ask.block_size)]
            return Draft(
                guesses, [matched / (matched + 2) for matched in range(length, length + len(guesses))]
            )
        return Draft()
