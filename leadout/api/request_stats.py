"""One request's entries in the metrics, and its line in the log, which never holds its text."""

import asyncio
import logging
import time
import uuid
from types import TracebackType
from typing import Self

from starlette.requests import ClientDisconnect
from starlette.types import Scope

from leadout.api.access import client_of
from leadout.api.metrics import Metrics
from leadout.engine.reply import Reply
from leadout.engine.request import EngineOutput
from leadout.errors import InvalidRequestError, OverloadedError, UnavailableError

logger = logging.getLogger(__name__)


class RequestStats:
    """Follows one HTTP request. Leaving its `with` block logs the request, and counts it if it failed."""

    def __init__(self, metrics: Metrics, scope: Scope) -> None:
        self.id = uuid.uuid4().hex
        self.client = client_of(scope)
        self._metrics = metrics
        self._arrived_at = time.monotonic()
        self._choices: dict[int, _ChoiceStats] = {}
        self._num_failovers = 0
        self._replicas: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        replies = [choice.reply for choice in self._choices.values()]
        outcome: str | None
        if replies and all(reply.finish_reason for reply in replies):
            outcome = replies[0].finish_reason
        else:
            outcome = _failure_reason(error)
            self._metrics.request_failures[outcome].inc()
            self._metrics.changed.set()
        fields = {"id": self.id, "outcome": outcome, "seconds": f"{time.monotonic() - self._arrived_at:.3f}"}
        if replies:
            fields |= self._log_fields(replies)
        logger.info("request %s", " ".join(f"{name}={value}" for name, value in fields.items()))

    def record_admission(self, index: int, reply: Reply, replica: str | None = None) -> None:
        """Start to follow a choice that the target `replica` has taken."""
        self._record_replica(replica)
        decision = reply.request.decision
        if not decision.block_size:
            self._metrics.bypasses[decision.cause].inc()
        self._choices[index] = _ChoiceStats(reply, self._metrics, self._arrived_at)

    def record_output(self, index: int, output: EngineOutput) -> None:
        """Count an engine output, after the choice's reply has taken it."""
        self._choices[index].record(output)
        self._metrics.changed.set()

    def record_failover(self, replica: str | None = None) -> None:
        """Count a choice's move to the target `replica`."""
        self._record_replica(replica)
        self._num_failovers += 1
        self._metrics.failovers.inc()

    def _record_replica(self, replica: str | None) -> None:
        if replica is not None and replica not in self._replicas:
            self._replicas.append(replica)

    def _log_fields(self, replies: list[Reply]) -> dict[str, str]:
        first_token_at = self._choices[0].first_token_at
        counts = {
            "prompt_tokens": sum(len(reply.request.prompt) for reply in replies),
            "completion_tokens": sum(len(reply.tokens) for reply in replies),
            "block_size": replies[0].speculation.block_size,
            "drafted": sum(reply.speculation.drafted for reply in replies),
            "accepted": sum(reply.speculation.accepted for reply in replies),
            "failovers": self._num_failovers,
            "copied": sum(reply.speculation.copied for reply in replies),
            "steps": sum(reply.speculation.steps for reply in replies),
        }
        fields = {
            "first_token_s": "-" if first_token_at is None else f"{first_token_at - self._arrived_at:.3f}"
        }
        return fields | {name: str(count) for name, count in counts.items()}


class _ChoiceStats:
    """The timings of one choice. As in vLLM, the metrics count each choice as a request."""

    def __init__(self, reply: Reply, metrics: Metrics, arrived_at: float) -> None:
        self.reply = reply
        self.first_token_at: float | None = None
        self._metrics = metrics
        self._arrived_at = arrived_at
        self._admitted_at = time.monotonic()
        self._scheduled_at = self._admitted_at
        self._last_token_at = self._admitted_at
        self._num_tokens = 0

    def record(self, output: EngineOutput) -> None:
        """Count an engine output in the metrics, after the choice's reply has taken it."""
        now = time.monotonic()
        num_new_tokens = len(self.reply.tokens) - self._num_tokens  # none beyond a stop string
        self._metrics.generation_tokens.inc(num_new_tokens)
        self._metrics.preemptions.inc(output.timing.preemptions)
        if self.first_token_at is None:
            self.first_token_at = now
            self._record_prefill(output, now)
        else:
            self._metrics.inter_token_latency.observe(now - self._last_token_at)
            self._record_step(output, accepted=num_new_tokens - 1)
        self._num_tokens = len(self.reply.tokens)
        self._last_token_at = now
        if self.reply.finish_reason:
            self._record_finish(self.first_token_at)

    def _record_prefill(self, output: EngineOutput, now: float) -> None:
        metrics = self._metrics
        self._scheduled_at = min(self._admitted_at + output.timing.queued_s, now)
        metrics.time_to_first_token.observe(now - self._arrived_at)
        metrics.prompt_tokens.inc(len(self.reply.request.prompt))
        metrics.prefix_cache_queries.inc(len(self.reply.request.prompt))
        metrics.prefix_cache_hits.inc(self.reply.cached_tokens)

    def _record_step(self, output: EngineOutput, accepted: int) -> None:
        metrics = self._metrics
        metrics.block_size.observe(output.drafted)
        metrics.verify_time.observe(output.timing.verifying_s)
        if not output.drafted:
            return
        metrics.draft_time.observe(output.timing.drafting_s)
        metrics.drafts.inc()
        metrics.draft_tokens.inc(output.drafted)
        metrics.verified_tokens.inc(output.drafted)
        metrics.accepted_tokens.inc(accepted)
        if output.copied or output.predicted:
            metrics.copied_tokens.inc(accepted)
        for position in range(min(output.drafted, len(metrics.verified_per_position))):
            metrics.verified_per_position[position].inc()
            if position < accepted:
                metrics.accepted_per_position[position].inc()

    def _record_finish(self, first_token_at: float) -> None:
        metrics = self._metrics
        decode_time = self._last_token_at - first_token_at
        metrics.request_successes[self.reply.finish_reason].inc()
        metrics.speculation_outcomes["speculated" if self.reply.speculation.drafted else "bypassed"].inc()
        metrics.request_prompt_tokens.observe(len(self.reply.request.prompt))
        metrics.request_generation_tokens.observe(self._num_tokens)
        metrics.e2e_latency.observe(self._last_token_at - self._arrived_at)
        metrics.queue_time.observe(self._scheduled_at - self._arrived_at)
        metrics.prefill_time.observe(first_token_at - self._scheduled_at)
        metrics.decode_time.observe(decode_time)
        metrics.inference_time.observe(self._last_token_at - self._scheduled_at)
        if self._num_tokens > 1:
            metrics.time_per_output_token.observe(decode_time / (self._num_tokens - 1))


def _failure_reason(error: BaseException | None) -> str:
    match error:
        case InvalidRequestError():
            return "invalid"
        case OverloadedError():
            return "overloaded"
        case UnavailableError():
            return "unavailable"
        case asyncio.CancelledError() | ClientDisconnect():
            return "cancelled"
    return "error"
