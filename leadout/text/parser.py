"""Splits a reply into reasoning, content and tool calls as it arrives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from leadout.text.delta import Delta, DeltaBuilder, DeltaToolCall, TextField, ToolCall, merge_tool_calls
from leadout.text.formats import (
    GEMMA,
    GEMMA_THOUGHT,
    HARMONY,
    LLAMA,
    QWEN_XML,
    ReasoningFormat,
    ToolCallFormat,
)
from leadout.text.harmony import parse_harmony
from leadout.text.scanner import Parsing, Scanner
from leadout.text.schemas import Schema
from leadout.text.tool_arguments import INVALID_JSON_KEY, parse_arguments
from leadout.text.tool_parsers.gemma import parse_gemma_call
from leadout.text.tool_parsers.json_calls import JsonCallParser
from leadout.text.tool_parsers.qwen_xml import parse_qwen_xml_call

__all__ = ["Delta", "DeltaToolCall", "ReplyFormat", "ReplyParser", "ToolCall", "merge_tool_calls"]


@dataclass(frozen=True)
class ReplyFormat:
    """How the reply to one prompt is to be parsed. The default is plain text."""

    reasoning: ReasoningFormat | None = None
    tool_calls: ToolCallFormat | None = None
    starts_in: TextField | None = None  # None if the model is free to open a reasoning block or not
    tools: Mapping[str, Schema] = field(default_factory=dict)  # the parameters of each tool it may call
    parallel_calls: bool = True
    needs_special_tokens: bool = False  # whether some markers are special tokens, which must be decoded


class ReplyParser:
    """Parses one reply. The joined deltas are the same wherever its text is cut into pieces."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self.needs_special_tokens = reply_format.needs_special_tokens
        self._format = reply_format
        self._call_format = reply_format.tool_calls if reply_format.tools else None
        self._scanner = Scanner()
        self._output = DeltaBuilder(reply_format.parallel_calls)
        if reply_format.tool_calls is HARMONY:
            parse_calls = bool(reply_format.tools)
            self._parsing = parse_harmony(self._scanner, self._output, reply_format.starts_in, parse_calls)
        else:
            self._parsing = self._parse_reply()

    def add(self, text: str) -> Delta:
        """Parse the next piece of the reply. Text that may be the start of a marker is held back."""
        if not self._format.reasoning and not self._format.tools:
            return Delta(content=text)
        self._scanner.feed(text)
        next(self._parsing, None)
        return self._output.take()

    def finish(self) -> Delta:
        """End the reply, and return whatever was held back."""
        self._scanner.end()
        next(self._parsing, None)
        self._output.release_trailing_newlines()
        return self._output.take()

    def _parse_reply(self) -> Parsing[None]:
        """Parse a reply in any format but Harmony: reasoning if there is any, then content and calls."""
        reasoning = self._format.reasoning
        if reasoning and (yield from self._opens_with_reasoning(reasoning)):
            yield from self._parse_reasoning(reasoning)
        markers = []
        if self._call_format is LLAMA:
            yield from self._parse_llama_calls()
        elif self._call_format:
            markers.append(self._call_format.open)
        # Once the answer has begun, <think> is ordinary text. Gemma's marker never is.
        if reasoning is GEMMA_THOUGHT:
            markers.append(GEMMA_THOUGHT.open)
        while True:
            marker = yield from self._scanner.stream_until(self._output.write_content, *markers)
            if not marker:
                return
            if marker == GEMMA_THOUGHT.open:
                yield from self._parse_reasoning(GEMMA_THOUGHT)
            else:
                yield from self._parse_call()

    def _opens_with_reasoning(self, reasoning: ReasoningFormat) -> Parsing[bool]:
        if self._format.starts_in:
            return self._format.starts_in == "reasoning"
        yield from self._pass_newlines()
        marker = yield from self._scanner.accept(reasoning.open)
        return bool(marker)

    def _parse_reasoning(self, reasoning: ReasoningFormat) -> Parsing[None]:
        self._output.start_reasoning()
        markers = [reasoning.close]
        if self._call_format:
            markers.append(self._call_format.open)
        marker = yield from self._scanner.stream_until(self._output.write_reasoning, *markers)
        if marker in ("", reasoning.close):
            return
        # A call in the reasoning is only a thought, unless the model has forgotten to close the reasoning.
        text, closed = yield from self._scanner.read_until(reasoning.close)
        if closed or not self._emit_if_it_has_calls(marker + text):
            self._output.write_reasoning(marker + text)

    def _emit_if_it_has_calls(self, text: str) -> bool:
        """Emit `text` as content and calls if it holds a complete call. Return whether it does."""
        parser = ReplyParser(replace(self._format, reasoning=None))
        first = parser.add(text)
        last = parser.finish()
        calls = merge_tool_calls(first.tool_calls + last.tool_calls)
        if all(INVALID_JSON_KEY in parse_arguments(call.arguments) for call in calls):
            return False
        self._output.write_content(first.content + last.content)
        for call in calls:
            self._output.start_call(call.name)
            self._output.write_arguments(call.arguments)
        return True

    def _parse_call(self) -> Parsing[None]:
        """Parse what follows the marker that opens a call."""
        assert self._call_format
        if self._call_format is QWEN_XML:
            yield from parse_qwen_xml_call(self._scanner, self._output, self._format.tools)
        elif self._call_format is GEMMA:
            yield from parse_gemma_call(self._scanner, self._output)
        else:
            parser = JsonCallParser(self._scanner, self._output, self._call_format.close)
            yield from parser.parse(self._call_format.open)

    def _parse_llama_calls(self) -> Parsing[None]:
        """Parse the rest of the reply as calls, if it opens as Llama's calls do."""
        yield from self._pass_newlines()
        if (yield from self._scanner.peek(LLAMA.open, "{")):
            tag = yield from self._scanner.accept(LLAMA.open)
            parser = JsonCallParser(self._scanner, self._output, LLAMA.close, self._format.tools)
            yield from parser.parse(tag)

    def _pass_newlines(self) -> Parsing[None]:
        newlines = yield from self._scanner.read_run("\n")
        self._output.write_content(newlines)
