"""A model's tokenizer, with its chat template and the formats that the template implies."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from leadout.errors import ContextLengthError, InvalidRequestError, StartupError
from leadout.text import formats, infill
from leadout.text.chat_template import ChatTemplate
from leadout.text.control_tokens import ControlTokens, unescape
from leadout.text.slicing import encode_in_slices

_SLICE_LENGTH = 1 << 15  # characters
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
# A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 up.
_UNPRINTABLE_BYTES = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE_BYTES)}


class Tokenizer:
    """Converts between text and tokens for one model. Any thread may use it."""

    def __init__(
        self,
        folder: Path,
        *,
        chat_template: str | None = None,
        tool_call_parser: formats.ToolCallParser | None = None,
        reasoning_parser: formats.ReasoningParser | None = None,
        trust_remote_code: bool = False,
        allow_control_tokens: bool = False,
    ) -> None:
        self._tokenizer = _load(folder, trust_remote_code)
        added = self._tokenizer.added_tokens_decoder
        self.added_tokens: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special_tokens = frozenset(token.content for token in added.values() if token.special)
        self._is_byte_level = self._tokenizer.convert_tokens_to_string(["a", "Ġ", "b"]) == "a b"
        # Encoding also clears any saved truncation, which threads could not do side by side later.
        start_token = self._tokenizer.bos_token_id
        self.start_tokens = [start_token] if self._tokenizer.encode("")[:1] == [start_token] else []

        self.chat_template = ChatTemplate(self._tokenizer, chat_template)
        self.template = self.chat_template.source
        self.reasoning_format = formats.find_reasoning_format(self.template, reasoning_parser)
        self.tool_call_format = formats.find_tool_call_format(self.template, tool_call_parser)
        # Harmony is one format for both, so either setting chooses it.
        if self.reasoning_format is formats.HARMONY_ANALYSIS or self.tool_call_format is formats.HARMONY:
            self.reasoning_format = formats.HARMONY_ANALYSIS
            self.tool_call_format = formats.HARMONY
        if not self.tool_call_format and not self.chat_template.shows_tools:
            self.tool_call_format = formats.HERMES  # which the prompt will then explain

        self._infill_format = infill.find_infill_format(self.added_tokens)
        self.infill_end_tokens = frozenset(
            self.added_tokens[marker] for marker in infill.END_MARKERS if marker in self.added_tokens
        )
        markers = set() if allow_control_tokens else self._control_markers()
        self.control_tokens = ControlTokens(self._tokenizer, markers)

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    @property
    def end_token(self) -> int | None:
        return self._tokenizer.eos_token_id

    def encode(
        self, text: str, add_special_tokens: bool = True, *, limit: int | None = None, param: str = "prompt"
    ) -> list[int]:
        """Encode a raw prompt, in which control tokens are control tokens. It gets at most one start token.

        A text that is far over `limit` tokens is refused before all of it is read. Errors name `param`.
        """
        self._check(text, limit, param)
        tokens = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if add_special_tokens and self.start_tokens and tokens[1:2] == self.start_tokens:
            return tokens[1:]
        return tokens

    def encode_escaped(self, text: str, *, limit: int | None, param: str) -> list[int]:
        """Encode a prompt whose users' text went through `control_tokens.escape`. No start token is added."""
        self._check(unescape(text), limit, param)
        if limit is None:  # then nothing else bounds the memory
            return encode_in_slices(self.control_tokens.encode, text)
        return self.control_tokens.encode(text)

    def encode_infill(self, prefix: str, suffix: str, *, limit: int | None = None) -> list[int]:
        """Encode a prompt that asks for the text between `prefix` and `suffix`."""
        if not self._infill_format:
            raise InvalidRequestError("suffix needs a model with infill tokens, and this has none.", "suffix")
        self._check(suffix, limit, "suffix")
        escape = self.control_tokens.escape
        prompt = self._infill_format.prompt(escape(prefix), escape(suffix))
        return self.start_tokens + self.encode_escaped(prompt, limit=limit, param="prompt")

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        # Clean-up would rewrite text that has already been streamed.
        return self._tokenizer.decode(tokens, skip_special_tokens, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes, which may be part of a character. A padding id has none."""
        piece = self._tokenizer.convert_ids_to_tokens(token) or ""
        if piece in self.added_tokens:
            return piece.encode()
        if self._is_byte_level:
            return piece.translate(_TO_LATIN_1).encode("latin-1", errors="replace")
        byte = _BYTE_TOKEN.fullmatch(piece)
        if byte:
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def _check(self, text: str, limit: int | None, param: str) -> None:
        """Refuse a text that is not valid Unicode, or that is certainly longer than `limit` tokens."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{param} holds a lone surrogate, which is not text.", param) from error
        # Few tokens have six characters, so few of the texts that fit are tokenized twice.
        if limit is None or len(text) <= max(_SLICE_LENGTH, 6 * limit):
            return
        lower_bound = 0
        for start in range(0, len(text), _SLICE_LENGTH):
            lower_bound += len(self._tokenizer.encode(text[start : start + _SLICE_LENGTH])) - _TOKENS_PER_CUT
            if lower_bound > limit:
                message = f"This model's maximum context length is {limit} tokens, and the prompt has more."
                raise ContextLengthError(message, param)

    def _control_markers(self) -> set[str]:
        """Return the strings that give a prompt its structure.

        Some, such as Qwen's `<tool_call>`, are added tokens that are not special. Other added tokens, such as
        Gemma's `<table>`, are only vocabulary.
        """
        markers = set(self.special_tokens)
        for token in filter(_BRACKETED.fullmatch, self.added_tokens):
            if token in self.template or "|" in token or "\N{FULLWIDTH VERTICAL LINE}" in token:
                markers.add(token)
        for family in self.reasoning_format, self.tool_call_format:
            if family:
                markers.update((family.open, family.close))
        if self._infill_format:
            markers.update(self._infill_format.markers)
        return markers


def _load(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast
    from transformers.models.auto.tokenization_auto import get_tokenizer_config

    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise StartupError(f"{folder} has no tokenizer: tokenizer.json is missing.")
    try:
        # For some model types AutoTokenizer keeps only the vocabulary, and supplies the rest by itself.
        loader = PreTrainedTokenizerFast if get_tokenizer_config(folder).get("from_gguf") else AutoTokenizer
        tokenizer = loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # the Rust parser raises the base class
        raise StartupError(f"The tokenizer in {folder} cannot be read: {error}") from error
    tokenizer.model_max_length = 1 << 62  # the engine has its own limit, and a clearer message
    return tokenizer
