"""One request's entries in the metrics, and its line in the log, which never holds its text."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable
from types import TracebackType
from typing import Self

from starlette.requests import ClientDisconnect

from leadout.api.metrics import Metrics
from leadout.engine.reply import Reply
from leadout.engine.request import EngineOutput
from leadout.errors import InvalidRequestError, OverloadedError, UnavailableError

logger = logging.getLogger(__name__)


class Account:
    def __init__(self, metrics: Metrics, on_change: Callable[[], None]) -> None:
        self.id, self._metrics, self._on_change = uuid.uuid4().hex, metrics, on_change
        self._arrived, self._choices, self._failovers = time.monotonic(), list[ChoiceAccount](), 0

    def __enter__(self) -> Self:
        return self

    def open(self, reply: Reply) -> "ChoiceAccount":
        """Once a target has taken one of the choices."""
        if not reply.request.decision.block_size:
            self._metrics.bypasses[reply.request.decision.cause].inc()
        self._choices.append(ChoiceAccount(reply, self._metrics, self._on_change, self._arrived))
        return self._choices[-1]

    def note_failover(self) -> None:
        self._failovers += 1
        self._metrics.failovers.inc()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        replies = [choice.reply for choice in self._choices]
        outcome: str | None = replies[0].finish_reason if replies else None
        if not outcome or not all(reply.finish_reason for reply in replies):
            self._metrics.failed[outcome := _failure(error)].inc()
            self._on_change()
        fields: dict[str, object] = {"id": self.id, "outcome": outcome}
        fields["seconds"] = f"{time.monotonic() - self._arrived:.3f}"
        if replies:
            first = self._choices[0].first
            fields |= {
                "first_token_s": f"{first - self._arrived:.3f}" if first else "-",
                "prompt_tokens": sum(len(reply.request.prompt) for reply in replies),
                "completion_tokens": sum(len(reply.tokens) for reply in replies),
                "block_size": replies[0].speculation.block_size,
                "drafted": sum(reply.speculation.drafted for reply in replies),
                "accepted": sum(reply.speculation.accepted for reply in replies),
                "failovers": self._failovers,
            }
        logger.info("request %s", " ".join(f"{name}={value}" for name, value in fields.items()))


class ChoiceAccount:
    """One choice. As in vLLM, the metrics count each as a request."""

    def __init__(self, reply: Reply, metrics: Metrics, on_change: Callable[[], None], arrived: float) -> None:
        self.reply, self._metrics, self._on_change, self._arrived = reply, metrics, on_change, arrived
        self._placed = self._started = self._last = time.monotonic()
        self.first, self._tokens = 0.0, 0

    def note(self, step: EngineOutput) -> None:
        """Once the reply has taken the step. Tokens beyond a stop string do not count."""
        reply, metrics, now = self.reply, self._metrics, time.monotonic()
        metrics.generated.inc(gained := len(reply.tokens) - self._tokens)
        metrics.preemptions.inc(step.timing.preemptions)
        if self.first:
            metrics.between_tokens.observe(now - self._last)
            self._count_block(step, accepted=gained - 1)
        else:
            self._started, self.first = min(self._placed + step.timing.queued_s, now), now
            metrics.first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(len(reply.request.prompt))
            metrics.queried.inc(len(reply.request.prompt))
            metrics.reused.inc(reply.reused)
        self._tokens, self._last = len(reply.tokens), now
        if reply.finish_reason:
            self._count_finish(reply)
        self._on_change()

    def _count_block(self, step: EngineOutput, accepted: int) -> None:
        metrics = self._metrics
        metrics.block_size.observe(step.drafted)
        metrics.verify_time.observe(step.timing.verifying_s)
        if not step.drafted:
            return
        metrics.draft_time.observe(step.timing.drafting_s)
        metrics.blocks.inc()
        metrics.drafted.inc(step.drafted)
        metrics.verified.inc(step.drafted)
        metrics.accepted.inc(accepted)
        for position in range(min(step.drafted, len(metrics.verified_at))):
            metrics.verified_at[position].inc()
            metrics.accepted_at[position].inc(position < accepted)

    def _count_finish(self, reply: Reply) -> None:
        metrics = self._metrics
        metrics.finished[reply.finish_reason].inc()
        metrics.prompt_length.observe(len(reply.request.prompt))
        metrics.reply_length.observe(self._tokens)
        metrics.latency.observe(self._last - self._arrived)
        metrics.queue_time.observe(self._started - self._arrived)
        metrics.prefill_time.observe(self.first - self._started)
        metrics.decode_time.observe(self._last - self.first)
        metrics.inference_time.observe(self._last - self._started)
        if self._tokens > 1:
            metrics.per_token.observe((self._last - self.first) / (self._tokens - 1))


def _failure(error: BaseException | None) -> str:
    match error:
        case InvalidRequestError():
            return "invalid"
        case OverloadedError():
            return "overloaded"
        case UnavailableError():
            return "unavailable"
        case asyncio.CancelledError() | GeneratorExit() | ClientDisconnect():
            return "cancelled"
    return "error"
