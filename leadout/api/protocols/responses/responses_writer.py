"""Writes a reply as a response object of OpenAI's Responses, or as its stream of events."""

import time
from typing import Any

from pydantic_core import from_json

from leadout.api.body import Json
from leadout.api.errors import ApiError
from leadout.api.protocols.adapter import ResponseContext, to_json
from leadout.api.protocols.block_writer import Block, BlockWriter
from leadout.api.protocols.logprobs import chat_logprobs
from leadout.api.protocols.responses.toolset import CUSTOM_TOOL_PARAMETER, Toolset
from leadout.engine.request import TokenLogprobs

# A custom tool's input is decoded from the start each time, so only once it has grown by this factor.
_CUSTOM_INPUT_GROWTH = 1.02


class ResponsesWriter(BlockWriter):
    """Writes a reply as a response of OpenAI's Responses, with an output item for each `Block`."""

    def __init__(self, context: ResponseContext, toolset: Toolset, echoed_fields: Json) -> None:
        super().__init__(context)
        self._toolset = toolset
        self._echoed_fields = echoed_fields
        self._created_at = int(time.time())
        self._sequence_number = 0
        # For the open call to a custom tool.
        self._arguments_length = 0
        self._decoded_length = 0
        self._sent_input = ""

    def begin(self) -> str:
        self._emit("response.created", response=self._response("in_progress"))
        return self.keep_alive()

    def keep_alive(self) -> str:
        """Repeat the response so far. Codex CLI's idle timer counts events, and not comments."""
        self._emit("response.in_progress", response=self._response("in_progress"))
        return self._take_outbox()

    def fail(self, error: ApiError) -> str:
        response = self._response("failed")
        response["error"] = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": error.openai_body()["error"]["message"],
        }
        self._emit("response.failed", response=response)
        return self._take_outbox()

    def whole(self) -> str:
        return to_json(self._final_response())

    def _on_block_start(self, block: Block) -> None:
        item = self._item(block)
        if block.kind == "tool_call":
            self._arguments_length = 0
            self._decoded_length = 0
            self._sent_input = ""
            self._emit("response.output_item.added", output_index=block.index, item=item)
            return
        self._emit("response.output_item.added", output_index=block.index, item=item | {"content": []})
        self._emit_for_part("response.content_part.added", block, part=self._part(block))

    def _on_block_delta(self, block: Block, text: str, logprobs: list[TokenLogprobs]) -> None:
        if block.kind == "text":
            entries = chat_logprobs(logprobs, self._context.tokenizer)
            self._emit_for_part("response.output_text.delta", block, delta=text, logprobs=entries)
        elif block.kind == "reasoning":
            self._emit_for_part("response.reasoning_text.delta", block, delta=text)
        elif self._is_custom_call(block):
            self._arguments_length += len(text)
            if self._arguments_length >= self._decoded_length * _CUSTOM_INPUT_GROWTH:
                self._decoded_length = self._arguments_length
                self._emit_custom_input(block)
        else:
            self._emit_for_item("response.function_call_arguments.delta", block, delta=text)

    def _on_block_stop(self, block: Block) -> None:
        item = self._item(block)
        if block.kind == "text":
            (part,) = item["content"]
            self._emit_for_part(
                "response.output_text.done", block, text=part["text"], logprobs=part["logprobs"]
            )
            self._emit_for_part("response.content_part.done", block, part=part)
        elif block.kind == "reasoning":
            (part,) = item["content"]
            self._emit_for_part("response.reasoning_text.done", block, text=part["text"])
            self._emit_for_part("response.content_part.done", block, part=part)
        elif self._is_custom_call(block):
            self._emit_custom_input(block)
            self._emit_for_item("response.custom_tool_call_input.done", block, input=item["input"])
        else:
            self._emit_for_item(
                "response.function_call_arguments.done", block, name=item["name"], arguments=item["arguments"]
            )
        self._emit("response.output_item.done", output_index=block.index, item=item)

    def _on_finish(self) -> None:
        response = self._final_response()
        self._emit(f"response.{response['status']}", response=response)

    def _emit(self, event_type: str, **fields: Any) -> None:
        self._outbox.append({"type": event_type, "sequence_number": self._sequence_number, **fields})
        self._sequence_number += 1

    def _emit_for_item(self, event_type: str, block: Block, **fields: Any) -> None:
        self._emit(event_type, item_id=self._item_id(block), output_index=block.index, **fields)

    def _emit_for_part(self, event_type: str, block: Block, **fields: Any) -> None:
        self._emit_for_item(event_type, block, content_index=0, **fields)

    def _emit_custom_input(self, block: Block) -> None:
        """Send whatever a custom tool's input has gained since it was last decoded."""
        text = _custom_input(block)
        if len(text) > len(self._sent_input) and text.startswith(self._sent_input):
            self._emit_for_item(
                "response.custom_tool_call_input.delta", block, delta=text[len(self._sent_input) :]
            )
            self._sent_input = text

    def _is_custom_call(self, block: Block) -> bool:
        return self._toolset.client_tool(block.name).is_custom

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "tool_call": "fc"}[block.kind]
        if self._is_custom_call(block):
            prefix = "ctc"
        return f"{prefix}_{self._context.request_id}{block.index:04x}"

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = chat_logprobs(block.logprobs, self._context.tokenizer)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": block.status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [self._part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [self._part(block)]}
        tool = self._toolset.client_tool(block.name)
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return item | {"type": "custom_tool_call", "input": _custom_input(block)}
        return item | {"type": "function_call", "arguments": block.text}

    def _response(self, status: str) -> Json:
        """Return the response object as it stands, with this status and no usage."""
        sampling = self._reply.request.sampling
        return {
            "id": f"resp_{self._context.request_id}",
            "object": "response",
            "created_at": self._created_at,
            "status": status,
            "model": self._context.model,
            "output": [self._item(block) for block in self._blocks],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "background": False,
            "previous_response_id": None,
            "store": False,
            "truncation": "disabled",
            **self._echoed_fields,
        }

    def _final_response(self) -> Json:
        """Return the response object of a finished reply, with its usage and its speculation report."""
        reply = self._reply
        if reply.finish_reason == "length":
            response = self._response("incomplete")
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response = self._response("completed")
            response["completed_at"] = int(time.time())
        response["usage"] = {
            "input_tokens": len(reply.request.prompt),
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(reply.tokens),
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": len(reply.request.prompt) + len(reply.tokens),
        }
        response["speculation"] = self._context.speculation()
        return response


def _custom_input(block: Block) -> str:
    """The free text in a call to a custom tool, as far as it has been written."""
    try:
        arguments = from_json(block.text, allow_partial="trailing-strings")
    except ValueError:
        arguments = None
    if isinstance(arguments, dict) and isinstance(arguments.get(CUSTOM_TOOL_PARAMETER), str):
        return arguments[CUSTOM_TOOL_PARAMETER]
    if block.status == "in_progress":
        return ""
    return block.text  # the model wrote other arguments, which the tool can then complain of
