"""Assembles a request's steps into text and counts. The Router and `LLM` both use it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from io import StringIO
from itertools import zip_longest

from leadout.engine.request import EngineOutput, FinishReason, Request, TokenLogprobs
from leadout.engine.sampling_params import SamplingParams
from leadout.errors import InvalidRequestError
from leadout.policy.admission import Decision
from leadout.text.detokenizer import Detokenizer
from leadout.text.parser import Delta, DeltaToolCall, ReplyFormat, ReplyParser, ToolCall, merge_tool_calls
from leadout.text.stops import StopChecker
from leadout.text.tokenizer import Tokenizer


@dataclass
class SpeculationReport:
    """`block_size` and `reason` are the decision at admission. The counts are what happened."""

    method: str | None
    block_size: int
    reason: str
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    copied: int = 0  # of those accepted
    drafted_per_position: list[int] = field(default_factory=list)
    accepted_per_position: list[int] = field(default_factory=list)

    def count_step(self, drafted: int, accepted: int, copied: bool) -> None:
        self.steps += 1
        self.drafted += drafted
        self.accepted += accepted
        self.copied += accepted * copied
        self.drafted_per_position = _add(self.drafted_per_position, [1] * drafted)
        self.accepted_per_position = _add(self.accepted_per_position, [i < accepted for i in range(drafted)])


@dataclass
class ReplyDelta(Delta):
    """What a step adds to a reply. The text of a token may wait for a later piece, but not its score."""

    logprobs: Sequence[TokenLogprobs] = ()

    @classmethod
    def joined(cls, pieces: Sequence["ReplyDelta"]) -> "ReplyDelta":
        return cls(
            "".join(piece.content for piece in pieces),
            "".join(piece.reasoning for piece in pieces),
            [call for piece in pieces for call in piece.tool_calls],
            [score for piece in pieces for score in piece.logprobs],
        )

    def __bool__(self) -> bool:
        return super().__bool__() or bool(self.logprobs)


class Reply:
    """`parser` is a fresh one from the chat prompt. Without it, all text is content."""

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        tokenizer: Tokenizer,
        method: str | None,
        parser: ReplyParser | None = None,
    ) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.call_pieces: list[DeltaToolCall] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: Sequence[TokenLogprobs] = ()  # of each prompt token but the first
        self.finish_reason: FinishReason | None = None
        self.reused = 0
        self.speculation = SpeculationReport(method, request.decision.block_size, request.decision.reason)
        self._content, self._reasoning = StringIO(newline=""), StringIO(newline="")
        self._parser, self._min_tokens = parser or ReplyParser(ReplyFormat()), params.min_tokens
        skip = params.skip_special_tokens and not self._parser.needs_special_tokens
        self._detokenizer = Detokenizer(partial(tokenizer.decode, skip_special_tokens=skip), request.prompt)
        self._scanner = StopChecker(params.stops)

    @property
    def text(self) -> str:
        return self._content.getvalue()

    @property
    def reasoning(self) -> str:
        return self._reasoning.getvalue()

    @property
    def tool_calls(self) -> list[ToolCall]:
        return merge_tool_calls(self.call_pieces)

    def note(self, decision: Decision) -> None:
        """For a request that was not yet admitted when its reply was set up."""
        self.request = self.request.decided(decision)
        self.speculation.block_size, self.speculation.reason = decision.block_size, decision.reason

    def add(self, step: EngineOutput) -> ReplyDelta:
        """Raises InvalidRequestError if the request's grammar has failed."""
        if step.error:
            raise InvalidRequestError(step.error)
        before = len(self.tokens)
        piece = ReplyDelta(**vars(self._parser.add(self._read(step))))
        piece.logprobs = step.logprobs[: len(self.tokens) - before]
        if before:
            self.speculation.count_step(step.drafted, len(self.tokens) - before - 1, step.copied)
        else:
            self.reused, self.prompt_logprobs = step.reused, step.prompt_logprobs
        self.finish_reason = "stop" if self._scanner.stopped else step.finish_reason
        if self.finish_reason:
            piece = ReplyDelta.joined([piece, ReplyDelta(**vars(self._parser.finish()))])
        self._content.write(piece.content)
        self._reasoning.write(piece.reasoning)
        self.call_pieces += piece.tool_calls
        self.logprobs += piece.logprobs
        return piece

    def _read(self, step: EngineOutput) -> str:
        """The new text. It goes token by token, so that nothing depends on where a block ends."""
        text = ""
        for token in step.tokens:
            self.tokens.append(token)
            if token not in self.request.end_tokens:
                text += self._scan(self._detokenizer.add(token))
            if self._scanner.stopped:
                return text
        return (
            text + self._scan(self._detokenizer.rest()) + self._scanner.held if step.finish_reason else text
        )

    def _scan(self, text: str) -> str:
        return self._scanner.add(text) if len(self.tokens) > self._min_tokens else text


def _add(counts: list[int], more: list[int]) -> list[int]:
    return [count + extra for count, extra in zip_longest(counts, more, fillvalue=0)]
