"""Assembles a request's steps into text and counts. The Router and `LLM` both use it."""

from dataclasses import dataclass, field
from itertools import zip_longest

from leadout.engine.request import FinishReason, Request, SamplingParams, Step
from leadout.text.detokenizer import Detokenizer
from leadout.text.stops import StopScanner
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


class Reply:
    def __init__(self, request: Request, params: SamplingParams, tokenizer: Tokenizer, method: str | None):
        self.request = request
        self.tokens: list[int] = []
        self.text = ""
        self.finish_reason: FinishReason | None = None
        self.reused = 0
        self.speculation = SpeculationReport(method, request.decision.block_size, request.decision.reason)
        self._detokenizer = Detokenizer(tokenizer.decode, request.prompt)
        self._scanner = StopScanner(params.stops)

    def add(self, step: Step) -> str:
        """The new text. It goes token by token, so that nothing depends on where a block ends."""
        before, text = len(self.tokens), ""
        for token in step.tokens:
            self.tokens.append(token)
            if token not in self.request.end_tokens:
                text += self._scanner.add(self._detokenizer.add(token))
            if self._scanner.stopped:
                break
        if step.finish_reason and not self._scanner.stopped:
            text += self._scanner.add(self._detokenizer.rest()) + self._scanner.held
        if before:
            self.speculation.count_step(step.drafted, len(self.tokens) - before - 1, step.copied)
        else:
            self.reused = step.reused
        self.finish_reason = "stop" if self._scanner.stopped else step.finish_reason
        self.text += text
        return text


def _add(counts: list[int], more: list[int]) -> list[int]:
    return [count + extra for count, extra in zip_longest(counts, more, fillvalue=0)]
