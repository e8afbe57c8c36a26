"""The adapter for OpenAI's Chat Completions."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import Field

from leadout.api.body import Body, Integer, Items, Json
from leadout.api.generation_request import Conversation, GenerationRequest
from leadout.api.protocols.adapter import MAX_TOOLS, ResponseContext, ResponseWriter
from leadout.api.protocols.logprobs import chat_logprobs
from leadout.api.protocols.openai_body import NO_LIMIT, OpenAIBody
from leadout.api.protocols.openai_writer import OpenAIWriter
from leadout.engine.reply_events import (
    NewToken,
    ReasoningDelta,
    ReplyEvent,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
)
from leadout.engine.request import TokenLogprobs
from leadout.engine.sampling_params import MAX_LOGPROBS
from leadout.errors import InvalidRequestError
from leadout.text.messages import MAX_MESSAGES

_TEMPLATE_OPTIONS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning_effort",
    "documents",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)


class ConversationFields(Body):
    """The fields that the chat template reads. `chat_prompt` checks the messages and the tools."""

    messages: Items[Json] | None = Field(None, max_length=MAX_MESSAGES)
    tools: Items[Json] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    documents: Items[Json] | None = None
    chat_template_kwargs: Json | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None

    def conversation(self) -> Conversation:
        options = self.given(*_TEMPLATE_OPTIONS)
        return Conversation(self.messages or [], options, bool(self.add_special_tokens))


class ChatBody(OpenAIBody, ConversationFields):
    """Answer a conversation, as OpenAI's Chat Completions does."""

    max_completion_tokens: Integer | None = Field(None, ge=NO_LIMIT, lt=2**63)
    logprobs: bool | None = None
    top_logprobs: Integer | None = Field(None, ge=0, le=MAX_LOGPROBS)
    include_reasoning: bool | None = None

    @classmethod
    def from_translation(cls, fields: Mapping[str, Any]) -> Self:
        """The chat that another protocol's body amounts to. That body has checked the fields' types."""
        return cls.model_construct(**{name: value for name, value in fields.items() if value is not None})

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        logprobs = None
        if self.logprobs:
            logprobs = self.top_logprobs or 0
        return self._build_request([self.conversation()], max_tokens=self._max_tokens(), logprobs=logprobs)

    def writer(self, context: ResponseContext) -> ResponseWriter:
        return ChatWriter(self, context)

    def _max_tokens(self) -> int | None:
        name = "max_completion_tokens"
        limit = self.max_completion_tokens
        if limit is None:
            name = "max_tokens"
            limit = self._token_limit()
        if limit == 0:
            raise InvalidRequestError(f"{name} must be 1 or more, or -1 for no limit.", name)
        return None if limit == NO_LIMIT else limit


class ChatWriter(OpenAIWriter):
    """Writes each choice as an assistant's message."""

    def __init__(self, body: ChatBody, context: ResponseContext) -> None:
        super().__init__(
            body, context, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
        )
        self._include_reasoning = body.include_reasoning is not False
        self._wants_logprobs = bool(body.logprobs)

    def _opening_chunks(self, index: int) -> list[Json]:
        chunk = self._chunk(index, {"delta": {"role": "assistant", "content": ""}, "logprobs": None})
        if len(self._opened) == 1:  # all choices have the same prompt
            chunk |= self._prompt_fields(index)
        return [chunk]

    def _choice_delta(self, index: int, events: Sequence[ReplyEvent]) -> Json | None:
        content = ""
        reasoning = ""
        calls: dict[int, Json] = {}
        logprobs = []
        for event in events:
            match event:
                case NewToken(logprobs=TokenLogprobs() as entry):
                    logprobs.append(entry)
                case TextDelta(text):
                    content += text
                case ReasoningDelta(text) if self._include_reasoning:
                    reasoning += text
                case ToolCallStart():
                    calls[event.index] = {"index": event.index} | _tool_call(event.id, event.name, "")
                case ToolCallDelta():
                    call = calls.setdefault(
                        event.index, {"index": event.index, "function": {"arguments": ""}}
                    )
                    call["function"]["arguments"] += event.text
        if not (content or reasoning or calls or logprobs):
            return None
        return {
            "delta": _message(content, reasoning, list(calls.values())),
            "logprobs": self._logprobs(logprobs),
        }

    def _empty_delta(self) -> Json:
        return {"delta": {}, "logprobs": None}

    def _whole_choice(self, index: int) -> Json:
        reply = self._context.replies[index]
        calls = [_tool_call(call.id, call.name, call.arguments) for call in reply.tool_calls]
        reasoning = reply.reasoning if self._include_reasoning else ""
        message = {"role": "assistant"} | _message(reply.text, reasoning, calls)
        return {"message": message, "logprobs": self._logprobs(reply.logprobs)}

    def _whole_fields(self) -> Json:
        return self._prompt_fields(0)

    def _logprobs(self, entries: Sequence[TokenLogprobs]) -> Json | None:
        if not self._wants_logprobs:
            return None
        return {"content": chat_logprobs(entries, self._context.tokenizer)}


def _message(content: str, reasoning: str, calls: list[Json]) -> Json:
    """The fields that a whole message and a chunk's delta share."""
    message: Json = {"content": content}
    if not content and (reasoning or calls):
        message["content"] = None
    if reasoning:
        message["reasoning"] = reasoning  # vLLM's name
        message["reasoning_content"] = reasoning  # that of SGLang and llama.cpp
    if calls:
        message["tool_calls"] = calls
    return message


def _tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
