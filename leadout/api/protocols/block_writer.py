"""What the responses of Responses and Messages share: a reply as a sequence of typed blocks."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from leadout.api.body import Json
from leadout.api.generation import EventsByChoice
from leadout.api.protocols.adapter import ResponseContext, ResponseWriter, named_event
from leadout.engine.reply_events import (
    Finished,
    NewToken,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
)
from leadout.engine.request import TokenLogprobs

BlockKind = Literal["reasoning", "text", "tool_call"]


@dataclass
class Block:
    """An unbroken stretch of a reply: reasoning, text, or one tool call, whose text is its arguments."""

    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ResponseWriter):
    """Groups a single choice's events into blocks. A subclass gives its protocol's events for each.

    A whole response is built from the same blocks as a stream, so the two cannot differ.
    """

    def __init__(self, context: ResponseContext) -> None:
        self._context = context
        self._reply = context.replies[0]
        self._blocks: list[Block] = []
        self._outbox: list[Json] = []
        self._unsent_pieces: list[str] = []  # of the open block. Those that come together make one delta.
        self._unsent_logprobs: list[TokenLogprobs] = []
        self._waiting_logprobs: list[TokenLogprobs] = []  # of tokens that have released no text yet

    @abstractmethod
    def _on_block_start(self, block: Block) -> None:
        """Emit the events that open a block."""

    @abstractmethod
    def _on_block_delta(self, block: Block, text: str, logprobs: list[TokenLogprobs]) -> None:
        """Emit the events for text that a block has gained."""

    @abstractmethod
    def _on_block_stop(self, block: Block) -> None:
        """Emit the events that close a block."""

    @abstractmethod
    def _on_finish(self) -> None:
        """Emit the events that end the stream."""

    def write(self, events: EventsByChoice) -> str:
        self._add(events)
        return self._take_outbox()

    def collect(self, events: EventsByChoice) -> None:
        self._add(events)
        self._outbox.clear()

    def _take_outbox(self) -> str:
        text = "".join(named_event(payload) for payload in self._outbox)
        self._outbox.clear()
        return text

    def _add(self, events: EventsByChoice) -> None:
        """Add the choice's new events to its blocks, starting a new block wherever the kind changes."""
        for event in events.get(0, []):
            match event:
                case NewToken(logprobs=TokenLogprobs() as entry):
                    self._waiting_logprobs.append(entry)
                case ReasoningDelta(text):
                    self._extend("reasoning", text)
                case TextDelta(text):
                    self._extend("text", text)
                case ToolCallStart():
                    self._open(Block(len(self._blocks), "tool_call", event.id, event.name))
                case ToolCallDelta():
                    self._extend("tool_call", event.text)
                case Finished():
                    self._finish(cut_short=event.reason == "length")
        self._flush_delta()

    def _extend(self, kind: BlockKind, text: str) -> None:
        if not self._blocks or self._blocks[-1].kind != kind:
            self._open(Block(len(self._blocks), kind))
        self._unsent_pieces.append(text)
        self._unsent_logprobs += self._waiting_logprobs
        self._waiting_logprobs = []

    def _open(self, block: Block) -> None:
        self._close_last(cut_short=False)
        self._blocks.append(block)
        self._on_block_start(block)

    def _flush_delta(self) -> None:
        if not self._unsent_pieces:
            return
        block = self._blocks[-1]
        text = "".join(self._unsent_pieces)
        block.pieces.append(text)
        block.logprobs += self._unsent_logprobs
        self._on_block_delta(block, text, self._unsent_logprobs)
        self._unsent_pieces = []
        self._unsent_logprobs = []

    def _close_last(self, cut_short: bool) -> None:
        if not self._blocks:
            return
        self._flush_delta()
        block = self._blocks[-1]
        block.status = "incomplete" if cut_short else "completed"
        self._on_block_stop(block)

    def _finish(self, cut_short: bool) -> None:
        # Clients expect a finished turn to hold an answer or a call, even if the model wrote neither.
        if not cut_short and all(block.kind == "reasoning" for block in self._blocks):
            self._open(Block(len(self._blocks), "text"))
        self._close_last(cut_short)
        self._on_finish()
