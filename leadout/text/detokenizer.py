"""Turns tokens into text as they arrive."""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_PROMPT_CONTEXT = 4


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
        text = self.rest()
        if text.endswith(_UNFINISHED):
            return ""
        if text:  # a skipped token is no context: the word after it would lose its space
            self._context = self._pending
        elif not self._decode(self._context):
            self._context = self._context[-_PROMPT_CONTEXT:] + self._pending
        self._pending = []
        return text

    def rest(self) -> str:
        """Whatever still waits, finished or not."""
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]
