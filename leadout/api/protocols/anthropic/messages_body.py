"""The body of a Messages request, which is served as the chat that it amounts to."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import Field

from leadout.api.body import Integer, Items, Json, JsonObject
from leadout.api.generation_request import GenerationRequest
from leadout.api.protocols.adapter import MAX_TOOLS, GenerationBody, ResponseContext, ResponseWriter
from leadout.api.protocols.anthropic.content_blocks import to_chat_messages
from leadout.api.protocols.anthropic.messages_writer import MessagesWriter
from leadout.api.protocols.chat_completions import ChatBody
from leadout.api.protocols.history import function_tool
from leadout.api.protocols.openai_body import JsonSchema, ResponseFormat
from leadout.api.protocols.tokenization import MAX_TOKENIZED_MIB
from leadout.engine.request import Limits
from leadout.errors import InvalidRequestError
from leadout.text.messages import MAX_MESSAGES
from leadout.text.tokenizer import Tokenizer


class ToolChoice(JsonObject):
    """Whether the reply may call a tool, must call any, or must call the named one."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(JsonObject):
    """Whether the model thinks before it answers. The budget is not enforced."""

    type: str
    budget_tokens: Integer | None = None
    display: str | None = None


class OutputFormat(JsonObject):
    """A schema that the reply must meet."""

    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class OutputConfig(JsonObject):
    """How much the model is to think, and the form of its reply."""

    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(GenerationBody):
    """Answer a conversation, as Anthropic's Messages does."""

    own_names: ClassVar[Mapping[str, str]] = {
        "stop": "stop_sequences",
        "reasoning_effort": "output_config.effort",
        "response_format": "output_config.format",
        "continue_final_message": "messages",
    }

    messages: Items[Json] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: str | Items[Json] | None = None
    max_tokens: Integer | None = None
    stop_sequences: Items[str] | None = None
    tools: Items[Json] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the earlier place of output_config.format
    chat_template_kwargs: Json | None = None
    thread: Json | None = None
    compaction: Json | None = None

    def to_request(self) -> GenerationRequest:
        if self.compaction is not None:
            message = "compaction is not supported. Ask for a summary in a message."
            raise InvalidRequestError(message, "compaction")
        chat = self.to_chat()
        if self.max_tokens != 0:
            return chat.to_request()
        # A limit of 0 only fills the prefix cache. No chat can ask for that, so it is set afterwards.
        chat.max_tokens = 1
        request = chat.to_request()
        return replace(request, params=replace(request.params, max_tokens=0))

    def writer(self, context: ResponseContext) -> ResponseWriter:
        return MessagesWriter(context)

    def to_chat(self) -> ChatBody:
        if self.thread and self.thread.get("type") != "create":
            raise InvalidRequestError(
                "thread cannot be continued, since this server stores no messages. "
                "Send the whole conversation in messages.",
                "thread",
            )
        fields = self.shared_fields() | self.given("max_tokens", "chat_template_kwargs")
        fields |= self._conversation_fields() | self._tool_fields()
        fields["stop"] = self.stop_sequences
        fields["reasoning_effort"] = self._reasoning_effort()
        fields["response_format"] = self._response_format()
        return ChatBody.from_translation(fields)

    def _conversation_fields(self) -> dict[str, Any]:
        """Translate `system` and `messages` into a chat body's fields.

        If the last message is the assistant's, the reply continues its text.
        """
        messages = to_chat_messages(self.system, self.messages)
        if not messages or messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
            return {"messages": messages}
        if not messages[-1]["content"]:
            return {"messages": messages[:-1]}
        return {"messages": messages, "continue_final_message": True}

    def _tool_fields(self) -> dict[str, Any]:
        """Translate `tools` and `tool_choice` into a chat body's fields."""
        functions = []
        for tool in self.tools or []:
            # A tool of any other type is defined by Anthropic, and comes with no schema.
            if tool.get("type") in (None, "custom"):
                functions.append(
                    function_tool(
                        tool.get("name"),
                        tool.get("description"),
                        tool.get("input_schema"),
                        tool.get("strict"),
                    )
                )
        fields: dict[str, Any] = {"tools": functions or None}
        if self.tool_choice:
            fields["tool_choice"] = _chat_tool_choice(self.tool_choice, functions)
            if self.tool_choice.disable_parallel_tool_use:
                fields["parallel_tool_calls"] = False
        return fields

    def _reasoning_effort(self) -> str | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        if self.output_config and self.output_config.effort:
            return self.output_config.effort
        return "medium" if self.thinking else None

    def _response_format(self) -> ResponseFormat | None:
        output_format = self.output_format
        if self.output_config and self.output_config.format:
            output_format = self.output_config.format
        if output_format is None:
            return None
        return ResponseFormat(type="json_schema", json_schema=JsonSchema(schema=output_format.schema_))


class CountTokensBody(MessagesBody):
    """Count the tokens of the prompt that a Messages request would give."""

    max_mib: ClassVar[int] = MAX_TOKENIZED_MIB

    def answer(self, tokenizer: Tokenizer, limits: Limits) -> Json:
        with self.errors_in_own_terms():
            prompt = self.to_chat().conversation().tokenize(tokenizer, limit=None)
        return {"input_tokens": len(prompt.tokens)}


def _chat_tool_choice(choice: ToolChoice, functions: list[Json]) -> str | Json:
    if choice.type in ("auto", "none"):
        return choice.type
    names = [function["function"].get("name") for function in functions]
    if choice.type == "any" and names:
        return "required"
    if choice.type == "tool" and choice.name in names:
        return {"type": "function", "function": {"name": choice.name}}
    raise InvalidRequestError(
        "tool_choice must ask for a tool that is in tools, with an input_schema. "
        "This server cannot run a hosted tool, such as web_search.",
        "tool_choice",
    )
