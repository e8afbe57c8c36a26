"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_PROMPT_CONTEXT = 4
_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Detokenizer:
    """A token's text depends on the ones before it, so each is decoded behind a few of those."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._context = list(prompt[-_PROMPT_CONTEXT:])
        if decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """The text that this token completes. Part of a character waits for the rest."""
        self._pending.append(token)
        if not (text := self.rest()).endswith(_UNFINISHED):
            return self._release(len(self._pending), text)
        # In a long run of broken bytes, let go of a stretch that the last few tokens have not changed.
        if (count := len(self._pending) - _LONGEST_CHARACTER) > _LONGEST_CHARACTER:
            settled = self._after_context(self._pending[:count])
            if settled + self._decode(self._pending[count:]) == text:
                return self._release(count, settled)
        return ""

    def rest(self) -> str:
        """Whatever still waits, finished or not."""
        return self._after_context(self._pending)

    def _after_context(self, tokens: list[int]) -> str:
        return self._decode(self._context + tokens)[len(self._decode(self._context)) :]

    def _release(self, count: int, text: str) -> str:
        released, self._pending = self._pending[:count], self._pending[count:]
        if text:  # a skipped token is no context: the word after it would lose its space
            self._context = released
        elif not self._decode(self._context):
            self._context = self._context[-_PROMPT_CONTEXT:] + released
        return text
