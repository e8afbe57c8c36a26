"""A model's tokenizer and chat template."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from leadout.errors import InvalidRequestError, StartupError
from leadout.text import formats

_SLICE = 1 << 15  # characters
_TOKENS_PER_CUT = 64  # more than cutting a text in two can add
_PROBE = {"name": "leadout_probe", "description": "", "parameters": {"type": "object", "properties": {}}}
# A byte-level vocabulary spells the printable bytes as themselves, and the others from U+0100 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    def __init__(
        self,
        folder: Path,
        *,
        chat_template: str | None = None,
        tool_call_parser: formats.ToolCallParser | None = None,
        reasoning_parser: formats.ReasoningParser | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        from transformers import AutoTokenizer

        if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise StartupError(f"{folder} has no tokenizer: tokenizer.json is missing.")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception as error:  # the Rust parser raises the base class
            raise StartupError(f"The tokenizer in {folder} cannot be read: {error}") from error
        self._tokenizer.model_max_length = 1 << 62  # the engine has its own limit, and a clearer message
        self._tokenizer.encode("")  # clears any saved truncation now, since threads cannot do it side by side
        added = self._tokenizer.added_tokens_decoder
        self.added_tokens: dict[str, int] = {token.content: index for index, token in added.items()}
        self.special_tokens = frozenset(token.content for token in added.values() if token.special)
        self._byte_level = self._tokenizer.convert_tokens_to_string(["a", "Ġ", "b"]) == "a b"

        if chat_template:
            self._tokenizer.chat_template = _read_template(chat_template)
        templates = self._tokenizer.chat_template
        self.template: str = "".join(templates.values()) if isinstance(templates, dict) else templates or ""
        self.shows_tools = self._probe_template()
        self.thinking = formats.thinking_format(self.template, reasoning_parser)
        self.calling = formats.calling_format(self.template, tool_call_parser)
        # One format, with two names.
        if self.thinking is formats.HARMONY_ANALYSIS or self.calling is formats.HARMONY:
            self.thinking, self.calling = formats.HARMONY_ANALYSIS, formats.HARMONY
        if not (self.calling or self.shows_tools):
            self.calling = formats.HERMES  # which the prompt will then explain

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    @property
    def end_token(self) -> int | None:
        return self._tokenizer.eos_token_id

    def encode(
        self, text: str, add_special_tokens: bool = True, *, limit: int | None = None, param: str = "prompt"
    ) -> list[int]:
        """A long text that is well over `limit` tokens is refused before the rest of it is read."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{param} holds a lone surrogate, which is not text.", param) from error
        if limit is not None and len(text) > max(_SLICE, 6 * limit):  # so that few texts are read twice
            least = 0
            for start in range(0, len(text), _SLICE):
                least += len(self._tokenizer.encode(text[start : start + _SLICE])) - _TOKENS_PER_CUT
                if least > limit:
                    raise InvalidRequestError(
                        f"This model's maximum context length is {limit} tokens, and the prompt has more.",
                        param,
                    )
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        # Clean-up would rewrite text that has already been streamed.
        return self._tokenizer.decode(tokens, skip_special_tokens, clean_up_tokenization_spaces=False)

    def token_bytes(self, token: int) -> bytes:
        """They may be part of a character. An id that only pads the model's vocabulary has none."""
        spelling = self._tokenizer.convert_ids_to_tokens(token) or ""
        if spelling in self.added_tokens:
            return spelling.encode()
        if self._byte_level:
            return spelling.translate(_TO_LATIN_1).encode("latin-1", errors="replace")
        if re.fullmatch(r"<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return spelling.replace("▁", " ").encode()

    def render(
        self, messages: Sequence[Any], tools: Sequence[Any], variables: Mapping[str, Any], **options: bool
    ) -> str:
        """The chat template's text. `variables` are a request's `chat_template_kwargs`."""
        if not self.template:
            raise InvalidRequestError("This model has no chat template. Use /v1/completions.", "messages")
        ours = {*inspect.signature(self._tokenizer.apply_chat_template).parameters} - {"documents"}
        if taken := variables.keys() & {
            *ours,
            "messages",
            "conversations",
            *self._tokenizer.special_tokens_map,
        }:
            raise InvalidRequestError(
                f"chat_template_kwargs cannot set {min(taken)}.", "chat_template_kwargs"
            )
        try:
            return self._apply(messages, tools, **variables, **options)
        except Exception as error:  # a template is a program, and can fail in any way
            param = "messages"
            with suppress(Exception):  # the fault is in the first thing that it cannot be rendered with
                self._apply(messages, None, **options)
                param = "tools"
                self._apply(messages, tools, **options)
                param = "chat_template_kwargs"
            raise InvalidRequestError(
                f"The chat template refused the {param}: {error!s:.300}", param
            ) from error

    def _apply(self, messages: Sequence[Any], tools: Sequence[Any] | None, /, **options: Any) -> str:
        text = self._tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **options)
        text.encode()  # fails on a lone surrogate
        return text

    def _probe_template(self) -> bool:
        """Whether the template tells the model of its tools."""
        try:
            text = self._apply(
                [{"role": "user", "content": "Hi"}], [{"type": "function", "function": _PROBE}]
            )
        except TemplateSyntaxError as error:
            raise StartupError(f"The chat template is invalid at line {error.lineno}: {error}") from error
        except Exception:  # each request will be told why
            return True
        return "leadout_probe" in text


def _read_template(setting: str) -> str:
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text("utf-8")
    except (OSError, ValueError) as error:
        raise StartupError(f"chat_template is neither a template nor a readable file: {error}") from error
