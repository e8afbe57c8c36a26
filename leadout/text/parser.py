"""Splits a reply into reasoning, content and tool calls as it arrives.

A parser is a generator that reads the reply from top to bottom, and yields whenever it needs more text. So
the result cannot depend on how the text was cut, and nothing is read more than twice.
"""

import json
import re
import secrets
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Literal

from leadout.text.calls import JSON, Call, read_calls
from leadout.text.formats import GEMMA_THOUGHT, HARMONY, LLAMA, Calling, Thinking
from leadout.text.schemas import Schema

Field = Literal["reasoning", "content"]
Reading = Generator[None, None, str]  # returns the marker at which it stopped, or "" at the end

_NEWLINES = re.compile(r"\n*")
_HARMONY_RECIPIENT = re.compile(r"to=functions\.([^\s<]+)")
_HARMONY_PLAIN_HEADER = re.compile(r"(<\|start\|>\w*)?(<\|channel\|>\w*( ?<\|constrain\|> ?\w*| json)?)?")


@dataclass(frozen=True)
class ToolCall:
    index: int
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)


@dataclass(frozen=True)
class ReplyFormat:
    """What a prompt leads us to expect of its reply. By default, plain text."""

    thinking: Thinking | None = None
    calling: Calling | None = None
    starts_in: Field | None = None  # None leaves it to the model whether it reasons
    tools: Mapping[str, Schema] = field(default_factory=dict)
    parallel: bool = True
    needs_special_tokens: bool = False


class ReplyParser:
    """A call is given whole, once it has closed. Until then it may yet turn out to be only text."""

    def __init__(self, shape: ReplyFormat) -> None:
        self.needs_special_tokens = shape.needs_special_tokens
        self.calls = 0
        self._shape = shape
        self._text, self._at, self._ended = "", 0, False
        self._written: dict[Field, list[str]] = {"reasoning": [], "content": []}
        self._new_calls: list[ToolCall] = []
        # Newlines next to a marker are padding, so they wait until more of their field follows.
        self._newlines: dict[Field, int] = {"reasoning": 0, "content": 0}
        self._begun: set[Field] = set()
        self._reasoned = False
        self._reading = self._harmony() if shape.calling is HARMONY else self._tagged()

    def add(self, piece: str) -> Delta:
        if not (self._shape.thinking or self._shape.tools):
            return Delta(piece)
        self._text, self._at = self._text[self._at :] + piece, 0
        next(self._reading, None)
        delta = Delta("".join(self._written["content"]), "".join(self._written["reasoning"]), self._new_calls)
        self._written, self._new_calls = {"reasoning": [], "content": []}, []
        return delta

    def finish(self) -> Delta:
        """Whatever was held back. An unfinished call comes out as content."""
        self._ended = True
        delta = self.add("")
        if not self.calls and ("content" in self._begun or not self._reasoned):
            delta.content += "\n" * self._newlines["content"]
        return delta

    def _tagged(self) -> Generator[None, None, None]:
        thinking, starts_in = self._shape.thinking, self._shape.starts_in
        calling = self._shape.calling if self._shape.tools else None
        if thinking and (
            starts_in == "reasoning" or (not starts_in and (yield from self._next(thinking.open)))
        ):
            yield from self._reasoning(thinking, calling)
        if calling is LLAMA:
            if opening := (yield from self._next(LLAMA.open, "{")):
                held = [opening]
                yield from self._until(held.append)
                text = "".join(held)
                self._settle(
                    text, lambda: read_calls(LLAMA, text.removeprefix(LLAMA.open), self._shape.tools)
                )
            calling = None
        # <think> is ordinary text once the answer has begun. Gemma's marker never is.
        markers = [calling.open] if calling else []
        markers += [GEMMA_THOUGHT.open] if thinking is GEMMA_THOUGHT else []
        while marker := (yield from self._until(partial(self._write, "content"), *markers)):
            if calling and marker == calling.open:
                yield from self._call(calling)
            else:
                yield from self._reasoning(GEMMA_THOUGHT, calling)

    def _reasoning(self, thinking: Thinking, calling: Calling | None) -> Generator[None, None, None]:
        self._reasoned = True
        markers = [thinking.close, calling.open] if calling else [thinking.close]
        if (marker := (yield from self._until(partial(self._write, "reasoning"), *markers))) in (
            "",
            markers[0],
        ):
            return
        # A call in the reasoning is a draft, unless the model has forgotten to close the reasoning.
        held = [marker]
        closed = yield from self._until(held.append, thinking.close)
        trial = ReplyParser(replace(self._shape, thinking=None))
        deltas = [] if closed else [trial.add("".join(held)), trial.finish()]
        for delta in deltas if trial.calls else [Delta(reasoning="".join(held))]:
            self._write("reasoning", delta.reasoning)
            self._write("content", delta.content)
            self._give([(call.name, call.arguments) for call in delta.tool_calls])

    def _call(self, calling: Calling) -> Generator[None, None, None]:
        held: list[str] = []
        quote, unquote = calling.quotes
        escapes = ('\\"', "\\\\") if quote == '"' else ()
        while (marker := (yield from self._until(held.append, calling.close, quote))) == quote:
            held.append(quote)
            while (marker := (yield from self._until(held.append, unquote, *escapes))) in escapes:
                held.append(marker)
            held.append(marker)
        body = "".join(held)
        self._settle(calling.open + body + marker, lambda: read_calls(calling, body, self._shape.tools))

    def _harmony(self) -> Generator[None, None, None]:
        """Messages, each with a header that names its channel and, for a call, its recipient."""
        ends = ("<|end|>", "<|return|>", HARMONY.close)
        if self._shape.starts_in:
            yield from self._until(partial(self._write, self._shape.starts_in), *ends)
        while (yield from self._harmony_message(ends)):
            pass

    def _harmony_message(self, ends: tuple[str, ...]) -> Reading:
        held: list[str] = []
        marker = yield from self._until(held.append, "<|message|>")
        header, held = "".join(held).removeprefix("<|start|>assistant"), []
        if not (recipient := _HARMONY_RECIPIENT.search(header)):
            name: Field = "reasoning" if "<|channel|>analysis" in header else "content"
            self._write(name, "\n" if marker and name in self._begun else "")
            self._write(name, "" if _HARMONY_PLAIN_HEADER.fullmatch(header) else header + marker)
            return (yield from self._until(partial(self._write, name), *ends))
        end = yield from self._until(held.append, *ends)
        body = "".join(held)
        self._settle(header + marker + body, lambda: [(recipient[1], JSON.decode(body))])
        return end

    def _next(self, *markers: str) -> Reading:
        """Reads the marker that comes next, newlines aside, if one does."""
        while True:
            padding = _NEWLINES.match(self._text, self._at)
            assert padding
            self._write("content", padding[0])
            self._at = padding.end()
            ahead = self._text[self._at : self._at + max(map(len, markers))]
            if marker := next(filter(ahead.startswith, markers), ""):
                self._at += len(marker)
            if marker or self._ended or not any(each.startswith(ahead) for each in markers):
                return marker
            yield

    def _until(self, keep: Callable[[str], None], *markers: str) -> Reading:
        """Passes on the text up to the first of the markers, holding back what may be the start of one."""
        whole, whole_or_cut = _patterns(markers)
        while True:
            found = (whole if self._ended else whole_or_cut).search(self._text, self._at)
            assert found
            keep(self._text[self._at : found.start()])
            if found[0] in markers or self._ended:
                self._at = found.end()
                return found[0]
            self._at = found.start()
            yield

    def _write(self, name: Field, text: str) -> None:
        if body := text.rstrip("\n"):
            padded = "\n" * self._newlines[name] + body
            follows_marker = name not in self._begun and (self._reasoned or self.calls)
            self._written[name].append(padded.lstrip("\n") if follows_marker else padded)
            self._begun.add(name)
            self._newlines[name] = 0
        self._newlines[name] += len(text) - len(body)

    def _settle(self, text: str, read: Callable[[], list[Call]]) -> None:
        """Gives the calls that a text holds, or the text itself if it is malformed."""
        try:
            calls = [(name, json.dumps(value, ensure_ascii=False, allow_nan=False)) for name, value in read()]
            "".join(map("".join, calls)).encode()  # an escape can spell a lone surrogate
        except (ValueError, RecursionError):
            calls = []
        if self._shape.tools and calls and all(name and value[0] == "{" for name, value in calls):
            self._give(calls)
        else:
            self._write("content", text)

    def _give(self, calls: list[Call]) -> None:
        for name, arguments in calls:
            if self._shape.parallel or not self.calls:
                self._new_calls.append(ToolCall(self.calls, f"call_{secrets.token_hex(12)}", name, arguments))
                self.calls += 1


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Both match at the end of the text, if not before. The second also matches a marker cut short."""
    whole = [*map(re.escape, markers), r"\Z"]
    cut = sorted(
        {re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker))}
    )
    return re.compile("|".join(whole)), re.compile("|".join(whole + cut))
