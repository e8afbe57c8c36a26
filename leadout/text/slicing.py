"""Encodes a very long text in slices, since a tokenizer takes hundreds of bytes of memory for each token."""

import re
from collections.abc import Callable, Iterator
from itertools import islice

Encode = Callable[[str], list[int]]  # which must add no special tokens

_SLICE_LENGTH = 1 << 16  # characters
_CONTEXT_LENGTH = 256  # characters on each side of a cut, which is more than any token has
_CUTS_TO_TRY = 16
_WORD_END = re.compile(r"\w(?=\W)")


def encode_in_slices(encode: Encode, text: str) -> list[int]:
    """Return `encode(text)`, having passed it only a slice at a time.

    Each slice is encoded behind the end of the one before, since a text's start may be treated specially.
    """
    tokens: list[int] = []
    start = 0
    for end in _slice_ends(encode, text):
        context = text[max(start - _CONTEXT_LENGTH, 0) : start]
        num_context_tokens = len(encode(context)) if context else 0
        tokens += encode(context + text[start:end])[num_context_tokens:]
        start = end
    return tokens


def _slice_ends(encode: Encode, text: str) -> Iterator[int]:
    """Yield where to cut, and last the text's end. A stretch with no safe place is left whole."""
    for earliest in range(_SLICE_LENGTH, len(text), _SLICE_LENGTH):
        word_ends = _WORD_END.finditer(text, earliest, earliest + _SLICE_LENGTH)
        for word_end in islice(word_ends, _CUTS_TO_TRY):
            if _is_safe_cut(encode, text, word_end.end()):
                yield word_end.end()
                break
    yield len(text)


def _is_safe_cut(encode: Encode, text: str, cut: int) -> bool:
    """Whether the tokens before a place are the same with and without the text after it."""
    context = text[max(cut - _CONTEXT_LENGTH, 0) : cut]
    alone = encode(context)
    return encode(context + text[cut : cut + _CONTEXT_LENGTH])[: len(alone)] == alone
