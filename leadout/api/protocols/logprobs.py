"""Logprobs in the JSON shapes of OpenAI's APIs and of vLLM's."""

import codecs
from collections.abc import Sequence

from leadout.api.body import Json
from leadout.engine.completion import logprobs_by_token
from leadout.engine.request import TokenLogprobs
from leadout.text.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


def token_name(token_bytes: bytes) -> str:
    """A token as text. Part of a character is written as OpenAI writes it, which keeps such tokens apart."""
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def chat_logprobs(entries: Sequence[TokenLogprobs], tokenizer: Tokenizer) -> list[Json]:
    """An object for each token, as Chat Completions and Responses list them."""

    def describe(token: int, logprob: float) -> Json:
        token_bytes = tokenizer.token_bytes(token)
        return {
            "token": token_name(token_bytes),
            "logprob": max(_MIN_LOGPROB, logprob),
            "bytes": list(token_bytes),
        }

    described = []
    for entry in entries:
        top_logprobs = [describe(token, logprob) for token, logprob in entry.top]
        described.append(describe(entry.token, entry.logprob) | {"top_logprobs": top_logprobs})
    return described


def vllm_prompt_logprobs(
    entries: Sequence[TokenLogprobs], tokenizer: Tokenizer
) -> list[dict[int, Json] | None]:
    """For each prompt token, an object keyed by token id. The first token has none."""

    def decode_token(token: int) -> str:
        return token_name(tokenizer.token_bytes(token))

    positions: list[dict[int, Json] | None] = [None]
    for entry in entries:
        position = {}
        for token, logprob in logprobs_by_token(entry, decode_token).items():
            position[token] = logprob._asdict() | {"logprob": max(_MIN_LOGPROB, logprob.logprob)}
        positions.append(position)
    return positions


class CompletionLogprobs:
    """Writes one choice's logprobs as the parallel lists of Completions. Offsets run on across chunks."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def columns(self, entries: Sequence[TokenLogprobs], first_prompt_token: int | None = None) -> Json:
        """The lists for these tokens. An echoed prompt's first token leads them, with no logprob."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if first_prompt_token is not None:
            self._add_row(columns, first_prompt_token, None, None)
        for entry in entries:
            self._add_row(columns, entry.token, max(_MIN_LOGPROB, entry.logprob), self._alternatives(entry))
        return columns

    def _add_row(
        self, columns: Json, token: int, logprob: float | None, top: dict[str, float] | None
    ) -> None:
        token_bytes = self._tokenizer.token_bytes(token)
        columns["tokens"].append(token_name(token_bytes))
        columns["token_logprobs"].append(logprob)
        columns["top_logprobs"].append(top)
        columns["text_offset"].append(self._offset)
        self._offset += len(self._decoder.decode(token_bytes))

    def _alternatives(self, entry: TokenLogprobs) -> dict[str, float]:
        alternatives: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token, entry.logprob)):
            name = token_name(self._tokenizer.token_bytes(token))
            alternatives.setdefault(name, max(_MIN_LOGPROB, logprob))
        return alternatives
