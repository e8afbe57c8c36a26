"""A model's tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from leadout.errors import InvalidRequestError, StartupError


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise StartupError(f"{folder} has no tokenizer: tokenizer.json is missing.")
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the Rust parser raises the base class
            raise StartupError(f"The tokenizer in {folder} cannot be read: {error}") from error
        self._tokenizer.model_max_length = 1 << 62  # the engine has its own limit, and a clearer message

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    @property
    def end_token(self) -> int | None:
        return self._tokenizer.eos_token_id

    def encode(self, prompt: str) -> list[int]:
        return self._encode(prompt, "prompt", add_special_tokens=True)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if self._tokenizer.chat_template is None:
            raise InvalidRequestError("This model has no chat template. Use /v1/completions.", "messages")
        try:
            text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except (TemplateError, TypeError) as error:
            raise InvalidRequestError(
                f"The chat template refused the messages: {error}", "messages"
            ) from error
        return self._encode(text, "messages", add_special_tokens=False)  # the template has written them

    def decode(self, tokens: Sequence[int]) -> str:
        # Clean-up would rewrite text that has already been streamed.
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _encode(self, text: str, param: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"{param} holds a lone surrogate, which is not text.", param) from error
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
