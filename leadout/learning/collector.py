"""Turns some of an engine's requests into examples, from the hidden states that their own passes give."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leadout.engine.drafter_design import LEARNING_CONTEXT
from leadout.engine.observer import HiddenStateObserver
from leadout.engine.request import Sampling
from leadout.engine.sequence import Sequence
from leadout.engine.step_plan import ScheduledSequence

MAX_REPLY_TOKENS = 1024  # of an example. The rest of a longer reply is not learnt from.

_MIN_REPLY_TOKENS = 4


class ServedReply(NamedTuple):
    """A prompt and the target's reply to it, with what is needed to ask for another."""

    tokens: list[int]  # of both
    prompt_length: int
    sampling: Sampling
    end_tokens: list[int]
    has_grammar: bool
    start: int  # the first position with hidden states. The target computes none for a cached prefix.
    # From there to the last token but one, in pieces of [tokens, layers * hidden size]. They are bfloat16,
    # which numpy lacks, viewed as int16.
    hidden_states: list[np.ndarray]


@dataclass
class _Capture:
    """The hidden states of one sequence so far."""

    start: int
    end: int
    pieces: list[np.ndarray] = field(default_factory=list)


class ReplyCollector(HiddenStateObserver):
    """Follows the requests for which `take_slot` returns True, and passes each to `deliver` as it ends.

    `deliver` is called once for every slot, with None if the request left nothing to learn from.
    """

    def __init__(
        self, take_slot: Callable[[], bool], deliver: Callable[[ServedReply | None], object]
    ) -> None:
        self._take_slot = take_slot
        self._deliver = deliver
        self._captures: dict[Sequence, _Capture] = {}

    def note_added(self, sequence: Sequence) -> None:
        request = sequence.request
        if request.may_learn and request.max_tokens >= _MIN_REPLY_TOKENS and self._take_slot():
            start = max(len(request.prompt) - LEARNING_CONTEXT, 0)
            self._captures[sequence] = _Capture(start, start)

    def wants(self, scheduled: ScheduledSequence) -> bool:
        capture = self._captures.get(scheduled.sequence)
        return capture is not None and (scheduled.is_decode or scheduled.end > capture.end)

    def observe(self, sequence: Sequence, start: int, hidden_states: Tensor) -> None:
        capture = self._captures.get(sequence)
        if capture is None:
            return
        if sequence.num_generated >= MAX_REPLY_TOKENS:
            self.note_ended(sequence)
            return
        if start > capture.end:  # the prefix cache has supplied the positions in between
            capture = _Capture(start, start)
            self._captures[sequence] = capture
        new_rows = hidden_states[capture.end - start :]
        capture.pieces.append(new_rows.bfloat16().view(torch.int16).numpy())
        capture.end += len(new_rows)

    def note_ended(self, sequence: Sequence) -> None:
        capture = self._captures.pop(sequence, None)
        if capture:
            self._deliver(_served_reply(sequence, capture))


def _served_reply(sequence: Sequence, capture: _Capture) -> ServedReply | None:
    request = sequence.request
    tokens = sequence.tokens[: capture.end + 1]
    prompt_length = len(request.prompt)
    if capture.start >= prompt_length or len(tokens) - prompt_length < _MIN_REPLY_TOKENS:
        return None
    # The last step may have verified tokens beyond the one that ended the reply.
    num_surplus = capture.end + 1 - len(tokens)
    *earlier, last = capture.pieces
    pieces = [*earlier, last[: len(last) - num_surplus]]
    end_tokens = sorted(request.end_tokens)
    has_grammar = request.grammar is not None
    return ServedReply(
        tokens, prompt_length, request.sampling, end_tokens, has_grammar, capture.start, pieces
    )
