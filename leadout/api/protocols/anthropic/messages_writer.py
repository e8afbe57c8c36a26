"""Writes a reply as a message of Anthropic's Messages, or as its stream of events."""

from typing import Any

from leadout.api.body import Json
from leadout.api.errors import ApiError
from leadout.api.protocols.adapter import ResponseContext, to_json
from leadout.api.protocols.block_writer import Block, BlockWriter
from leadout.engine.request import TokenLogprobs
from leadout.text.tool_arguments import parse_arguments

# Nothing checks a thinking block's signature here, but some clients drop a block that has none.
_SIGNATURE = "leadout"


class MessagesWriter(BlockWriter):
    """Writes a reply as a message of Anthropic's Messages, with a content block for each `Block`."""

    def __init__(self, context: ResponseContext) -> None:
        super().__init__(context)
        self._started = False

    def begin(self) -> str:
        return ""  # message_start carries the usage, and cache hits are known only with the first token

    def keep_alive(self) -> str:
        self._emit("ping")
        return self._take_outbox()

    def fail(self, error: ApiError) -> str:
        self._outbox.append(error.anthropic_body())
        return self._take_outbox()

    def whole(self) -> str:
        message = self._empty_message() | self._stop_fields()
        message["content"] = [_content_block(block) for block in self._blocks]
        message["speculation"] = self._context.speculation()
        return to_json(message)

    def _on_block_start(self, block: Block) -> None:
        content_block = _content_block(block)
        if block.kind == "reasoning":
            content_block["signature"] = ""
        self._emit("content_block_start", index=block.index, content_block=content_block)

    def _on_block_delta(self, block: Block, text: str, logprobs: list[TokenLogprobs]) -> None:
        if block.kind == "text":
            delta = {"type": "text_delta", "text": text}
        elif block.kind == "reasoning":
            delta = {"type": "thinking_delta", "thinking": text}
        else:
            delta = {"type": "input_json_delta", "partial_json": text}
        self._emit("content_block_delta", index=block.index, delta=delta)

    def _on_block_stop(self, block: Block) -> None:
        if block.kind == "reasoning":
            self._emit(
                "content_block_delta",
                index=block.index,
                delta={"type": "signature_delta", "signature": _SIGNATURE},
            )
        self._emit("content_block_stop", index=block.index)

    def _on_finish(self) -> None:
        self._emit(
            "message_delta",
            delta=self._stop_fields(),
            usage=self._usage(),
            speculation=self._context.speculation(),
        )
        self._emit("message_stop")

    def _emit(self, event_type: str, **fields: Any) -> None:
        """Queue an event, after the message_start that must open the stream."""
        if not self._started:
            self._started = True
            self._outbox.append({"type": "message_start", "message": self._empty_message()})
        self._outbox.append({"type": event_type, **fields})

    def _empty_message(self) -> Json:
        return {
            "id": f"msg_{self._context.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop_fields(self) -> Json:
        return {"stop_reason": self._stop_reason(), "stop_sequence": self._reply.stop_string}

    def _stop_reason(self) -> str:
        reply = self._reply
        if reply.stop_string is not None:
            return "stop_sequence"
        if reply.finish_reason == "stop":
            return "tool_use" if reply.tool_calls else "end_turn"
        if len(reply.request.prompt) + len(reply.tokens) >= self._context.max_model_len:
            return "model_context_window_exceeded"
        return "max_tokens"

    def _usage(self) -> Json:
        """Return the token counts so far. Unlike OpenAI's, Anthropic's input_tokens omits cached ones."""
        reply = self._reply
        return {
            "input_tokens": len(reply.request.prompt) - reply.cached_tokens,
            "cache_read_input_tokens": reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(reply.tokens),
            "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
        }


def _content_block(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": parse_arguments(block.text)}
