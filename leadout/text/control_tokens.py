"""Keeps control tokens that a user typed as text, such as `<|im_end|>`, from acting as control tokens.

Before a message goes to the chat template, a random mark is put after the first character of each control
token in it. The template then cannot recognize the token, and neither can the tokenizer. Encoding removes the
marks, and turns only the unmarked control tokens, which the template wrote, into their ids.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from typing import Any

import tokenizers

# Both are letters and digits, so that they survive any filter of a template's. Neither is ever shown.
_TYPED_MARK = f"t{secrets.token_hex(6)}"
_REAL_MARK = f"r{secrets.token_hex(6)}"


def unescape(text: str) -> str:
    """Return escaped text as it was typed."""
    return text.replace(_TYPED_MARK, "")


class ControlTokens:
    """Escapes one tokenizer's control tokens, and encodes text in which some are escaped.

    `markers` are the strings to escape. Those that are not tokens are only hidden from the template.
    """

    def __init__(self, tokenizer: Any, markers: Iterable[str]) -> None:
        self._tokenizer = tokenizer
        self._markers = frozenset(markers) - {""}
        added = tokenizer.added_tokens_decoder
        self._ids = {token.content: index for index, token in added.items() if token.content in self._markers}

    def escape(self, value: Any, keep: Iterable[str] = ()) -> Any:
        """Return a copy of a JSON value with the control tokens in its strings escaped.

        Tokens that are part of one of the markers in `keep` are left as they are.
        """
        pattern = _typed_pattern(self._markers, tuple(keep))
        return _escape(value, pattern)

    def encode(self, text: str) -> list[int]:
        """Encode a rendered prompt, without adding any start token."""
        if _TYPED_MARK not in text:
            return self._tokenizer.encode(text, add_special_tokens=False)
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            return self._encode_by_parts(text)
        backend, original_ids = self._renamed_backend
        renamed = unescape(self._real_pattern.sub(rf"\g<0>{_REAL_MARK}", text))
        # A vocabulary may hold a control token as an ordinary piece too, which then has to be spelt out.
        spellings = {index: content for content, index in self._ids.items()}
        spellings.pop(self._tokenizer.unk_token_id, None)
        tokens = []
        for token in backend.encode(renamed, add_special_tokens=False).ids:
            if token in original_ids:
                tokens.append(original_ids[token])
            elif token in spellings:
                for character in spellings[token]:
                    tokens += [piece.id for piece in backend.model.tokenize(character)]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _real_pattern(self) -> re.Pattern[str]:
        """Matches a control token that is not escaped."""
        return re.compile(f"({_any_of(self._ids)})(?!{_TYPED_MARK})")

    @cached_property
    def _renamed_backend(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer whose control tokens have names that nobody can type, and its added tokens' true ids.

        One pass with it treats spaces next to control tokens as the original does. Encoding the parts of a
        prompt one by one would not.
        """
        original = self._tokenizer.backend_tokenizer
        backend = tokenizers.Tokenizer(original.model)
        backend.normalizer = original.normalizer
        backend.pre_tokenizer = original.pre_tokenizer
        added = {}
        for index, token in self._tokenizer.added_tokens_decoder.items():
            added[index] = tokenizers.AddedToken(
                token.content + _REAL_MARK if token.content in self._ids else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
        backend.add_tokens(list(added.values()))
        new_ids = {token.content: index for index, token in backend.get_added_tokens_decoder().items()}
        return backend, {new_ids[token.content]: index for index, token in added.items()}

    def _encode_by_parts(self, text: str) -> list[int]:
        """Encode with a tokenizer that is written in Python, and so cannot be renamed."""
        tokens = []
        for position, part in enumerate(self._real_pattern.split(text)):
            if position % 2:
                tokens.append(self._ids[part])
            else:
                plain = unescape(part)
                tokens += self._tokenizer.encode(plain, add_special_tokens=False, split_special_tokens=True)
        return tokens


def _escape(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub(rf"\g<0>{_TYPED_MARK}", value)
    if isinstance(value, Mapping):
        return {_escape(key, pattern): _escape(item, pattern) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escape(item, pattern) for item in value]
    return value


@cache
def _typed_pattern(markers: frozenset[str], keep: tuple[str, ...]) -> re.Pattern[str]:
    """Match only the first character of a marker, so that overlapping markers are all found."""
    endings: dict[str, list[str]] = {}
    for marker in markers:
        if not any(marker in kept for kept in keep):
            endings.setdefault(marker[0], []).append(marker[1:])
    branches = [f"{re.escape(first)}(?={_any_of(rest)})" for first, rest in endings.items()]
    return re.compile("|".join(branches) or "(?!)")


def _any_of(words: Iterable[str]) -> str:
    """Return a regex for the longest of `words`. It is a trie, since a tokenizer may have thousands."""
    endings: dict[str, list[str]] = {}
    for word in words:
        endings.setdefault(word[:1], []).append(word[1:])
    branches = [re.escape(first) + _any_of(rest) for first, rest in endings.items() if first]
    if "" in endings:
        branches.append("")
    if not branches:
        return "(?!)"
    if len(branches) == 1:
        return branches[0]
    return f"(?:{'|'.join(branches)})"
