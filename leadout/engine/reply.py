"""Assembles a request's engine outputs into text, tool calls and counts, for the API and for `LLM`."""

from collections.abc import Sequence
from functools import partial

from leadout.engine.reply_events import (
    Finished,
    NewToken,
    ReasoningDelta,
    ReplyEvent,
    TextDelta,
    TokenSource,
    ToolCallDelta,
    ToolCallStart,
)
from leadout.engine.request import EngineOutput, FinishReason, Request, TokenLogprobs
from leadout.engine.sampling_params import SamplingParams
from leadout.engine.speculation_report import SpeculationReport
from leadout.errors import InvalidRequestError, UnavailableError
from leadout.policy.admission import Decision
from leadout.structured_output.protocol import START_FAILURE
from leadout.text.detokenizer import Detokenizer
from leadout.text.parser import Delta, DeltaToolCall, ReplyFormat, ReplyParser, ToolCall, merge_tool_calls
from leadout.text.stops import StopChecker
from leadout.text.tokenizer import Tokenizer


class Reply:
    """One choice of one prompt, as far as it has been generated.

    `parser` is a fresh one from the chat prompt. Without it, all text is content.
    """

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
        self.token_sources: list[TokenSource] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: Sequence[TokenLogprobs] = ()  # of each prompt token but the first
        self.finish_reason: FinishReason | None = None
        self.speculation = SpeculationReport(method, request.decision.block_size, request.decision.reason)
        self.cached_tokens = 0  # of the prompt
        self.reasoning_tokens = 0
        self.accepted_prediction_tokens = 0
        self.rejected_prediction_tokens = 0

        self.params = params
        self._parser = parser or ReplyParser(ReplyFormat())
        skip_special_tokens = params.skip_special_tokens and not self._parser.needs_special_tokens
        decode = partial(tokenizer.decode, skip_special_tokens=skip_special_tokens)
        self._detokenizer = Detokenizer(decode, request.prompt)
        self._stop_checker = StopChecker(params.stops)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._call_pieces: list[DeltaToolCall] = []
        self._attributed_tokens = 0  # the tokens so far whose text has been released

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return merge_tool_calls(self._call_pieces)

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply, if one did."""
        return self._stop_checker.matched

    def set_decision(self, decision: Decision) -> None:
        """Record the decision of the target that admitted the request."""
        self.request = self.request.with_decision(decision)
        self.speculation.block_size = decision.block_size
        self.speculation.reason = decision.reason

    def add(self, output: EngineOutput) -> list[ReplyEvent]:
        """Take the next engine output, and return its events. Raises the error of an output that has one.

        Tokens are parsed one at a time, so that no event depends on where a block ends.
        """
        if output.error and START_FAILURE in output.error:
            raise UnavailableError(output.error)
        if output.error:
            raise InvalidRequestError(output.error)
        num_before = len(self.tokens)
        events: list[ReplyEvent] = []
        for position, token in enumerate(output.tokens):
            text = self._append_token(token)
            is_last = position == len(output.tokens) - 1 or self.stop_string is not None
            events.append(self._describe_token(output, position, is_last))
            events += self._parse(text)
            if is_last:
                break

        if num_before:
            self._count_step(output, accepted=len(self.tokens) - num_before - 1)
        else:
            self.cached_tokens = output.reused
            self.prompt_logprobs = output.prompt_logprobs

        if self.stop_string is not None:
            events += self._finish("stop")
        elif output.finish_reason:
            events += self._finish(output.finish_reason)
        return events

    def _append_token(self, token: int) -> str:
        """Add a token, and return the text that it releases."""
        self.tokens.append(token)
        if token in self.request.end_tokens:
            return ""
        return self._cut_at_stop_string(self._detokenizer.add(token))

    def _cut_at_stop_string(self, text: str) -> str:
        """Return the text that the stop checker releases. Stop strings count only after `min_tokens`."""
        if len(self.tokens) <= self.params.min_tokens:
            return text
        text = self._stop_checker.add(text)
        if self.stop_string is not None and self.params.include_stop_str_in_output:
            return text + self.stop_string
        return text

    def _describe_token(self, output: EngineOutput, position: int, is_last: bool) -> NewToken:
        """Record a token's source and logprobs. The last token of a step is the target's own."""
        source: TokenSource
        if is_last:
            source = "target"
        elif output.copied or output.predicted:
            source = "copy"
        else:
            source = "drafter"
        self.token_sources.append(source)

        logprobs = None
        if output.logprobs:
            logprobs = output.logprobs[position]
            self.logprobs.append(logprobs)
        return NewToken(output.tokens[position], source, logprobs)

    def _count_step(self, output: EngineOutput, accepted: int) -> None:
        self.speculation.count_step(output, accepted)
        if output.predicted:
            self.accepted_prediction_tokens += accepted
            self.rejected_prediction_tokens += output.drafted - accepted

    def _finish(self, reason: FinishReason) -> list[ReplyEvent]:
        """Release all the text that the detokenizer, the stop checker and the parser were holding back."""
        events: list[ReplyEvent] = []
        if self.stop_string is None:
            text = self._cut_at_stop_string(self._detokenizer.rest())
            events += self._parse(text + self._stop_checker.held)
        events += self._record(self._parser.finish())
        self.finish_reason = reason if self.stop_string is None else "stop"
        self.speculation.summarize()
        events.append(Finished(self.finish_reason))
        return events

    def _parse(self, text: str) -> list[ReplyEvent]:
        if not text:
            return []
        return self._record(self._parser.add(text))

    def _record(self, delta: Delta) -> list[ReplyEvent]:
        """Keep what the parser has released, and return it as events."""
        events: list[ReplyEvent] = []
        # A call that has already begun ends before any text of this delta, and a new call starts after it.
        continued = [piece for piece in delta.tool_calls if self._continues_a_call(piece)]
        for piece in continued:
            events += self._record_call_piece(piece)
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
            # Tokens that released no text, such as the opening marker, count with the text after them.
            self.reasoning_tokens += len(self.tokens) - self._attributed_tokens
            events.append(ReasoningDelta(delta.reasoning))
        if delta.content:
            self._text.append(delta.content)
            events.append(TextDelta(delta.content))
        for piece in delta.tool_calls[len(continued) :]:
            events += self._record_call_piece(piece)
        if events:
            self._attributed_tokens = len(self.tokens)
        return events

    def _continues_a_call(self, piece: DeltaToolCall) -> bool:
        return bool(self._call_pieces) and self._call_pieces[-1].index == piece.index

    def _record_call_piece(self, piece: DeltaToolCall) -> list[ReplyEvent]:
        events: list[ReplyEvent] = []
        if not self._continues_a_call(piece):
            events.append(ToolCallStart(piece.index, piece.id, piece.name))
        if piece.arguments:
            events.append(ToolCallDelta(piece.index, piece.arguments))
        self._call_pieces.append(piece)
        return events
