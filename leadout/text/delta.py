"""What a reply parser gives out: increments of reasoning, content and tool calls."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

TextField = Literal["reasoning", "content"]


@dataclass(frozen=True)
class ToolCall:
    """A whole tool call. `arguments` is a JSON object, unless the model broke it or was cut short."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class DeltaToolCall:
    """The next piece of a tool call's arguments. The first piece with a given index starts that call."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass
class Delta:
    """What a piece of text adds to a reply."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[DeltaToolCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)


def merge_tool_calls(pieces: Iterable[DeltaToolCall]) -> list[ToolCall]:
    """Join the streamed pieces of a reply's tool calls into whole calls."""
    by_index: dict[int, list[DeltaToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    calls = []
    for index, group in by_index.items():
        arguments = "".join(piece.arguments for piece in group)
        calls.append(ToolCall(index, group[0].id, group[0].name, arguments))
    return calls


class DeltaBuilder:
    """Collects what a parser finds until it is taken as a `Delta`, and drops the padding around markers."""

    def __init__(self, parallel_calls: bool) -> None:
        self.num_calls = 0
        self._parallel_calls = parallel_calls
        self._text: dict[TextField, list[str]] = {"reasoning": [], "content": []}
        # Newlines next to a marker are padding, so they wait until more of their field follows.
        self._held_newlines: dict[TextField, int] = {"reasoning": 0, "content": 0}
        self._begun: set[TextField] = set()
        self._has_reasoned = False
        self._call: DeltaToolCall | None = None  # None also while a call is being dropped
        self._call_pieces: list[DeltaToolCall] = []
        self._arguments: list[str] = []

    def has_begun(self, name: TextField) -> bool:
        return name in self._begun

    def start_reasoning(self) -> None:
        """Note that a reasoning block has opened, which makes the newlines that follow it padding."""
        self._has_reasoned = True

    def write(self, name: TextField, text: str) -> None:
        body = text.rstrip("\n")
        if body:
            padded = "\n" * self._held_newlines[name] + body
            if name not in self._begun and (self._has_reasoned or self.num_calls):
                padded = padded.lstrip("\n")
            self._text[name].append(padded)
            self._begun.add(name)
            self._held_newlines[name] = 0
        self._held_newlines[name] += len(text) - len(body)

    def write_content(self, text: str) -> None:
        self.write("content", text)

    def write_reasoning(self, text: str) -> None:
        self.write("reasoning", text)

    def start_call(self, name: str) -> None:
        """Start a tool call. If parallel calls are off, every call after the first is dropped."""
        self._flush_arguments()
        if self.num_calls and not self._parallel_calls:
            self._call = None
            return
        self._call = DeltaToolCall(self.num_calls, f"call_{secrets.token_hex(12)}", name, "")
        self.num_calls += 1

    def write_arguments(self, text: str) -> None:
        """Add to the arguments of the call that was started last."""
        if text:
            self._arguments.append(text)

    def take(self) -> Delta:
        """Return everything that has been written since the last delta was taken."""
        self._flush_arguments()
        delta = Delta("".join(self._text["content"]), "".join(self._text["reasoning"]), self._call_pieces)
        self._text = {"reasoning": [], "content": []}
        self._call_pieces = []
        return delta

    def release_trailing_newlines(self) -> None:
        """At the end of the reply, write the newlines that end its content, unless they are padding."""
        only_reasoned = self._has_reasoned and "content" not in self._begun
        if not self.num_calls and not only_reasoned:
            self._text["content"].append("\n" * self._held_newlines["content"])
        self._held_newlines["content"] = 0

    def _flush_arguments(self) -> None:
        if self._call and self._arguments:
            self._call_pieces.append(replace(self._call, arguments="".join(self._arguments)))
        self._arguments = []
