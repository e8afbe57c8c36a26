"""Turns tokens into text as they arrive.

`tokenizers.decoders.DecodeStream` does not fit here. It cannot flush an unfinished character, it stalls on a
run of invalid bytes, and it raises when a byte-fallback token changes text that it has already returned.
"""

from collections.abc import Callable, Sequence

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # what a part of a character decodes to
_CONTEXT_TOKENS = 4
_MAX_TOKENS_PER_CHARACTER = 4  # one for each byte


class Detokenizer:
    """Decodes a reply one token at a time.

    A token's text depends on the tokens before it, so each is decoded behind a few of those, its context.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._context = list(prompt[-_CONTEXT_TOKENS:])
        if decode(self._context).endswith(_UNFINISHED):
            self._context = []
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Return the text that this token completes. Part of a character waits for the rest of it."""
        self._pending.append(token)
        text = self.rest()
        if not text.endswith(_UNFINISHED):
            return self._release(len(self._pending), text)
        # In a long run of invalid bytes, release a stretch that the last few tokens have not changed.
        count = len(self._pending) - _MAX_TOKENS_PER_CHARACTER
        if count > _MAX_TOKENS_PER_CHARACTER:
            settled = self._decode_after_context(self._pending[:count])
            if settled + self._decode(self._pending[count:]) == text:
                return self._release(count, settled)
        return ""

    def rest(self) -> str:
        """Return the text of the tokens that are held back, even if its last character is unfinished."""
        return self._decode_after_context(self._pending)

    def _decode_after_context(self, tokens: list[int]) -> str:
        context_length = len(self._decode(self._context))
        return self._decode(self._context + tokens)[context_length:]

    def _release(self, count: int, text: str) -> str:
        """Stop holding the first `count` pending tokens, and return `text`, which they decode to."""
        released = self._pending[:count]
        self._pending = self._pending[count:]
        # A skipped special token cannot be the whole context: the word after it would lose its space.
        if text:
            self._context = released
        elif not self._decode(self._context):
            self._context = self._context[-_CONTEXT_TOKENS:] + released
        return text
