"""The body of a Responses request, which is served as the chat that it amounts to."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import ClassVar, Literal

from pydantic import Field

from leadout.api.body import Integer, Items, Json, JsonObject
from leadout.api.generation_request import GenerationRequest
from leadout.api.protocols.adapter import MAX_TOOLS, GenerationBody, ResponseContext, ResponseWriter
from leadout.api.protocols.chat_completions import ChatBody
from leadout.api.protocols.openai_body import JsonSchema, ResponseFormat
from leadout.api.protocols.responses.input_items import to_chat_messages
from leadout.api.protocols.responses.responses_writer import ResponsesWriter
from leadout.api.protocols.responses.toolset import Toolset
from leadout.engine.sampling_params import MAX_LOGPROBS
from leadout.errors import InvalidRequestError

_MAX_ITEMS = 16384  # a turn can take several: reasoning, text, a call and its output


class TextFormat(JsonSchema):
    """The form of the reply: free text, any JSON object, or JSON that meets a schema."""

    type: Literal["text", "json_object", "json_schema"]

    def to_response_format(self) -> ResponseFormat:
        if self.type != "json_schema":
            return ResponseFormat(type=self.type)
        return ResponseFormat(type=self.type, json_schema=JsonSchema(schema=self.schema_, strict=self.strict))


class TextConfig(JsonObject):
    """The options of the reply's text."""

    format: TextFormat | None = None


class Reasoning(JsonObject):
    """How much the model is to reason. Its reasoning is returned in full, and never summarized."""

    effort: str | None = None
    summary: str | None = None


class ResponsesBody(GenerationBody):
    """Answer a conversation, as OpenAI's Responses does. Nothing is stored between requests."""

    own_names: ClassVar[Mapping[str, str]] = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "response_format": "text.format",
    }

    input: str | Items[Json]
    instructions: str | None = None
    max_output_tokens: Integer | None = None
    stop: str | Items[str] | None = None
    tools: Items[Json] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning: Reasoning | None = None
    text: TextConfig | None = None
    include: Items[str] | None = None
    top_logprobs: Integer | None = Field(None, ge=0, le=MAX_LOGPROBS)
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None
    previous_response_id: str | None = None
    conversation: str | Json | None = None

    @cached_property
    def toolset(self) -> Toolset:
        """The tools in `tools`, and those that input items add."""
        toolset = Toolset()
        toolset.add(self.tools or [], "tools")
        if isinstance(self.input, list):
            for index, item in enumerate(self.input):
                if item.get("type") == "additional_tools":
                    toolset.add(item.get("tools"), f"input.{index}.tools")
        return toolset

    def to_request(self) -> GenerationRequest:
        self._check_input()
        self._check_echoed_fields()
        fields = self.shared_fields() | self.given("stop", "parallel_tool_calls", "chat_template_kwargs")
        fields["messages"] = to_chat_messages(self.instructions, self.input)
        fields["max_tokens"] = self.max_output_tokens
        fields["tools"] = self.toolset.functions or None
        fields["tool_choice"] = self.toolset.chat_tool_choice(self.tool_choice)
        if self.reasoning:
            fields["reasoning_effort"] = self.reasoning.effort
        if self.text and self.text.format:
            fields["response_format"] = self.text.format.to_response_format()
        if self.top_logprobs or "message.output_text.logprobs" in (self.include or ()):
            fields["logprobs"] = True
            fields["top_logprobs"] = self.top_logprobs
        return ChatBody.from_translation(fields).to_request()

    def writer(self, context: ResponseContext) -> ResponseWriter:
        return ResponsesWriter(context, self.toolset, self._echoed_fields())

    def _check_input(self) -> None:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name):
                raise InvalidRequestError(
                    f"{name} is not supported, since this server stores no responses. Send the whole "
                    "conversation in input: the earlier input, that response's output, and the new items.",
                    name,
                )
        if isinstance(self.input, list) and len(self.input) > _MAX_ITEMS:
            raise InvalidRequestError(f"input has more than {_MAX_ITEMS} items.", "input")

    def _check_echoed_fields(self) -> None:
        """Refuse NaN and Infinity where the response would repeat them, since it would then not be JSON."""
        for name, value in self._echoed_fields().items():
            try:
                json.dumps(value, allow_nan=False)
            except ValueError as error:
                raise InvalidRequestError(f"{name} holds a number that is not finite.", name) from error

    def _echoed_fields(self) -> Json:
        """The options that a response object repeats, with OpenAI's defaults where it requires a value."""
        text: Json = {"format": {"type": "text"}}
        if self.text and self.text.format:
            text["format"] = self.text.format.model_dump(by_alias=True, exclude_none=True)
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata or {},
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "reasoning": {"effort": self.reasoning.effort if self.reasoning else None, "summary": None},
            "text": text,
            "tool_choice": self.tool_choice or "auto",
            "tools": self.tools or [],
            "top_logprobs": self.top_logprobs or 0,
        }
