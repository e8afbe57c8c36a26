"""One choice in the shapes of the OpenAI API: a chat message, or a completion."""

import codecs
from collections.abc import Sequence

from leadout.api.bodies import Json
from leadout.engine.reply import Reply, ReplyDelta
from leadout.engine.request import TokenLogprobs
from leadout.text.parser import ToolCall, merge_tool_calls
from leadout.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0  # OpenAI's, since JSON has no infinity


class ChatChoice:
    def __init__(self, reply: Reply, tokenizer: Tokenizer, streamed: bool) -> None:
        self.reply, self._tokenizer, self._streamed = reply, tokenizer, streamed
        self._calls_started = 0

    def opening(self) -> Json | None:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def ending(self) -> Json:
        return {"delta": {}, "logprobs": None}

    def write(self, piece: ReplyDelta) -> Json:
        message: Json = {"content": piece.content}
        if not piece.content and (piece.reasoning or piece.tool_calls):
            message["content"] = None
        if piece.reasoning:  # vLLM's name, and that of SGLang and llama.cpp
            message |= {"reasoning": piece.reasoning, "reasoning_content": piece.reasoning}
        if piece.tool_calls:
            message["tool_calls"] = [self._call(call) for call in merge_tool_calls(piece.tool_calls)]
        scored = self.reply.request.logprobs is not None
        logprobs = {"content": [*map(self._entry, piece.logprobs)]} if scored else None
        content = {"delta": message} if self._streamed else {"message": {"role": "assistant"} | message}
        return content | {"logprobs": logprobs}

    def _call(self, call: ToolCall) -> Json:
        """Clients join every string in a call's chunks, so only the first has its id and name."""
        if call.index < self._calls_started:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        self._calls_started += 1
        first = {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        return first | ({"index": call.index} if self._streamed else {})

    def _entry(self, score: TokenLogprobs) -> Json:
        def described(token: int, logprob: float) -> Json:
            spelt = self._tokenizer.token_bytes(token)
            return {"token": token_name(spelt), "logprob": max(_LEAST_LOGPROB, logprob), "bytes": [*spelt]}

        return described(*score[:2]) | {"top_logprobs": [described(*each) for each in score.top]}


class TextChoice:
    """`echo` is the prompt's text, if that is to come first."""

    def __init__(self, reply: Reply, tokenizer: Tokenizer, echo: str | None) -> None:
        self.reply, self._tokenizer, self._echo = reply, tokenizer, echo
        self._offset, self._decoder = 0, codecs.getincrementaldecoder("utf-8")("replace")

    def opening(self) -> Json | None:
        return None

    def ending(self) -> Json:
        return self.write(ReplyDelta()) if self._echo is not None else {"text": "", "logprobs": None}

    def write(self, piece: ReplyDelta) -> Json:
        request, (echo, self._echo) = self.reply.request, (self._echo, None)
        text = (echo or "") + piece.content
        if request.logprobs is None:
            return {"text": text, "logprobs": None}
        scores = piece.logprobs if echo is None else [*self.reply.prompt_logprobs, *piece.logprobs]
        return {"text": text, "logprobs": self._columns([] if echo is None else request.prompt[:1], scores)}

    def _columns(self, unscored: list[int], scores: Sequence[TokenLogprobs]) -> Json:
        """A prompt's first token has no score, since nothing came before it."""
        spellings = [*map(self._tokenizer.token_bytes, [*unscored, *(score.token for score in scores)])]
        offsets, blanks = [], [None] * len(unscored)
        for spelt in spellings:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(spelt))
        return {
            "tokens": [*map(token_name, spellings)],
            "token_logprobs": [*blanks, *(max(_LEAST_LOGPROB, score.logprob) for score in scores)],
            "top_logprobs": [*blanks, *map(self._alternatives, scores)],
            "text_offset": offsets,
        }

    def _alternatives(self, score: TokenLogprobs) -> dict[str, float]:
        listed: dict[str, float] = {}
        for token, logprob in (*score.top, score[:2]):
            listed.setdefault(token_name(self._tokenizer.token_bytes(token)), max(_LEAST_LOGPROB, logprob))
        return listed


def token_name(spelt: bytes) -> str:
    """Part of a character is written as OpenAI writes it, which keeps such tokens apart."""
    try:
        return spelt.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
