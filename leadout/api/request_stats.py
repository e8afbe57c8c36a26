"""Follows each request: its entries in the metrics, its line in the log, and its spans."""

import asyncio
import time
import uuid
from types import TracebackType
from typing import Self

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from leadout.api.access import client_of
from leadout.api.errors import ApiError, route_path
from leadout.api.metrics import Metrics
from leadout.api.request_log import Failure, RequestLog, RequestRecord, Work
from leadout.api.tracing import TRACE_HEADERS, RequestTracer
from leadout.engine.reply import Reply
from leadout.engine.request import EngineOutput
from leadout.errors import InvalidRequestError, OverloadedError, UnavailableError

_MAX_LOGGED_LENGTH = 128  # of anything that the client chose


class RequestStats:
    """Follows one HTTP request. Leaving its `with` block reports the request, and counts it if it failed."""

    def __init__(self, scope: Scope, metrics: Metrics, log: RequestLog, tracer: RequestTracer) -> None:
        self.id = uuid.uuid4().hex
        self.client = client_of(scope)
        self._scope = scope
        self._metrics = metrics
        self._log = log
        self._tracer = tracer
        self._arrived_at = time.monotonic()
        self._choices: dict[int, _ChoiceStats] = {}
        self._num_failovers = 0
        self._replicas: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        finish_reasons = [choice.reply.finish_reason for choice in self._choices.values()]
        if finish_reasons and all(finish_reasons):
            self._report(str(finish_reasons[0]), failure=None)
        else:
            self.record_failure(_describe_failure(error))

    def record_failure(self, failure: Failure) -> None:
        """Count and report a request that got no whole reply. The `with` block does that by itself."""
        self._metrics.request_failures[failure.outcome].inc()
        self._report(failure.outcome, failure)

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

    def _report(self, outcome: str, failure: Failure | None) -> None:
        record = self._build_record(outcome, failure)
        if record.key_name is not None:
            self._count_by_key(record.key_name, outcome)
        self._metrics.changed.set()
        trace_id = self._tracer.export(record)
        self._log.write(record, trace_id)

    def _count_by_key(self, key_name: str, outcome: str) -> None:
        """Count the request under its key, with the tokens of every choice that got as far as its first."""
        replies = [choice.reply for choice in self._choices.values() if choice.first_token_at is not None]
        self._metrics.count_for_key(
            key_name,
            outcome,
            prompt_tokens=sum(len(reply.request.prompt) for reply in replies),
            cached_tokens=sum(reply.cached_tokens for reply in replies),
            generation_tokens=sum(len(reply.tokens) for reply in replies),
        )

    def _build_record(self, outcome: str, failure: Failure | None) -> RequestRecord:
        headers = Headers(scope=self._scope)
        address = self._scope.get("client")
        seconds = time.monotonic() - self._arrived_at
        return RequestRecord(
            id=self.id,
            arrived_at=time.time() - seconds,
            seconds=seconds,
            route=route_path(self._scope)[:_MAX_LOGGED_LENGTH],
            model=self._metrics.model_name,
            outcome=outcome,
            client_request_id=_shortened(headers.get("x-request-id")),
            key_name=self.client.key.name if self.client.key else None,
            address=_shortened(address[0]) if address else None,
            work=self._summarize_work(),
            failure=failure,
            trace_headers={name: headers[name] for name in TRACE_HEADERS if name in headers},
        )

    def _summarize_work(self) -> Work | None:
        if not self._choices:
            return None
        replies = [choice.reply for choice in self._choices.values()]
        first_choice = next(iter(self._choices.values()))
        first_token_s = None
        queue_s = None
        prefill_s = None
        if first_choice.first_token_at is not None:
            first_token_s = first_choice.first_token_at - self._arrived_at
            queue_s = first_choice.scheduled_at - self._arrived_at
            prefill_s = first_token_s - queue_s
        return Work(
            first_token_s=first_token_s,
            queue_s=queue_s,
            prefill_s=prefill_s,
            prompt_tokens=sum(len(reply.request.prompt) for reply in replies),
            cached_tokens=sum(reply.cached_tokens for reply in replies),
            completion_tokens=sum(len(reply.tokens) for reply in replies),
            block_size=first_choice.reply.speculation.block_size,
            drafted=sum(reply.speculation.drafted for reply in replies),
            accepted=sum(reply.speculation.accepted for reply in replies),
            copied=sum(reply.speculation.copied for reply in replies),
            steps=sum(reply.speculation.steps for reply in replies),
            failovers=self._num_failovers,
            replicas=self._replicas,
        )


class _ChoiceStats:
    """The timings of one choice. As in vLLM, the metrics count each choice as a request."""

    def __init__(self, reply: Reply, metrics: Metrics, arrived_at: float) -> None:
        self.reply = reply
        self.first_token_at: float | None = None
        self._metrics = metrics
        self._arrived_at = arrived_at
        self._admitted_at = time.monotonic()
        self.scheduled_at = self._admitted_at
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
            # Outputs may arrive in batches, so the engine's own time counts, except over a failover.
            latency_s = output.timing.since_last_output_s
            if latency_s is None:
                latency_s = now - self._last_token_at
            self._metrics.inter_token_latency.observe(latency_s)
            self._record_step(output, accepted=num_new_tokens - 1)
        self._num_tokens = len(self.reply.tokens)
        self._last_token_at = now
        if self.reply.finish_reason:
            self._record_finish(self.first_token_at)

    def _record_prefill(self, output: EngineOutput, now: float) -> None:
        metrics = self._metrics
        self.scheduled_at = min(self._admitted_at + output.timing.queued_s, now)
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
        metrics.queue_time.observe(self.scheduled_at - self._arrived_at)
        metrics.prefill_time.observe(first_token_at - self.scheduled_at)
        metrics.decode_time.observe(decode_time)
        metrics.inference_time.observe(self._last_token_at - self.scheduled_at)
        if self._num_tokens > 1:
            metrics.time_per_output_token.observe(decode_time / (self._num_tokens - 1))


def _describe_failure(error: BaseException | None) -> Failure:
    """Classify an error. Only those whose messages are all our own words have them as their cause."""
    if isinstance(error, asyncio.CancelledError | ClientDisconnect):
        return Failure("cancelled")
    if not isinstance(error, Exception):
        return Failure("error")
    status = ApiError.from_exception(error).status
    match error:
        case InvalidRequestError():
            return Failure("invalid", status, _shortened(error.param), error.cause)
        case OverloadedError():
            return Failure("overloaded", status, cause=str(error))
        case UnavailableError():
            return Failure("unavailable", status, cause=str(error))
    return Failure("error", status, cause=type(error).__name__)


def _shortened(text: str | None) -> str | None:
    return text[:_MAX_LOGGED_LENGTH] if text else None
