"""The events into which a `Reply` turns engine outputs, in the order in which the model wrote them.

Each token gives a `NewToken`, followed by whatever text it released. Text can lag behind its token, while it
may still prove to be part of a character, a stop string or a marker.
"""

from dataclasses import dataclass
from typing import Literal

from leadout.engine.request import FinishReason, TokenLogprobs

# "copy" is a draft token taken from the context, the grammar or the request's prediction.
TokenSource = Literal["target", "drafter", "copy"]


@dataclass(frozen=True, slots=True)
class NewToken:
    """One token has joined the reply."""

    token: int
    source: TokenSource
    logprobs: TokenLogprobs | None


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """More of the model's reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCallStart:
    """A tool call begins. Its arguments follow, before any other text."""

    index: int
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of the JSON text of the arguments of the latest tool call."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class Finished:
    """The reply has ended. This is its last event."""

    reason: FinishReason


ReplyEvent = NewToken | ReasoningDelta | TextDelta | ToolCallStart | ToolCallDelta | Finished
