"""OpenTelemetry spans for each request, which join the caller's trace. They never hold the request's text.

The spans are made once a request has ended, from the times in its record, so a running stream pays nothing.
"""

import threading
from typing import TYPE_CHECKING, Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from leadout.api.request_log import RequestRecord

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

TRACE_HEADERS = ("traceparent", "tracestate")

_SPAN_NAME = "llm_request"  # as in vLLM
_SERVICE_NAME = "leadout"


class RequestTracer:
    """Exports spans over OTLP/HTTP. Until it is given an endpoint it does nothing, and contacts nobody."""

    def __init__(self) -> None:
        self._endpoint: str | None = None
        self._provider: TracerProvider | None = None

    def set_endpoint(self, endpoint: str | None) -> None:
        """Send later spans to this URL, or with None make no more."""
        if endpoint == self._endpoint:
            return
        if self._provider is not None:
            # It first sends what it holds, which takes long if its collector is down.
            threading.Thread(target=self._provider.shutdown, daemon=True).start()
        self._provider = _build_provider(endpoint) if endpoint else None
        self._endpoint = endpoint

    def flush(self) -> None:
        """Send the spans that are waiting for their batch. This blocks."""
        if self._provider is not None:
            self._provider.force_flush()

    def export(self, record: RequestRecord) -> str | None:
        """Queue a request's spans, and return their trace id. Returns None if they are not recorded."""
        if self._provider is None:
            return None
        tracer = self._provider.get_tracer(_SERVICE_NAME)
        caller = TraceContextTextMapPropagator().extract(record.trace_headers, Context())
        span = tracer.start_span(
            _SPAN_NAME, caller, trace.SpanKind.SERVER, _attributes(record), start_time=_time_ns(record, 0)
        )
        if not span.is_recording():
            return None

        parent = trace.set_span_in_context(span, caller)
        for name, start_s, end_s in _phases(record):
            phase = tracer.start_span(name, parent, start_time=_time_ns(record, start_s))
            phase.end(_time_ns(record, end_s))
        # By OpenTelemetry's conventions, a client's mistake is no error of the server's span.
        if record.failure is not None and (record.failure.status or 0) >= 500:
            span.set_status(trace.StatusCode.ERROR, record.failure.cause)
        span.end(_time_ns(record, record.seconds))
        return trace.format_trace_id(span.get_span_context().trace_id)


def _build_provider(endpoint: str) -> "TracerProvider":
    """Build a provider of our own, and leave the global one to whatever else runs in the process."""
    # These take a while to import, and most servers never need them.
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # OTEL_SERVICE_NAME wins over our name.
    resource = Resource.create({SERVICE_NAME: _SERVICE_NAME}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    return provider


def _phases(record: RequestRecord) -> list[tuple[str, float, float]]:
    """Return the name, start and end of each phase that a request reached, in seconds from its arrival."""
    work = record.work
    if work is None:
        return []
    if work.queue_s is None or work.first_token_s is None:
        return [("queue", 0, record.seconds)]
    return [
        ("queue", 0, work.queue_s),
        ("prefill", work.queue_s, work.first_token_s),
        ("decode", work.first_token_s, record.seconds),
    ]


def _attributes(record: RequestRecord) -> dict[str, Any]:
    """Return a request's attributes, under vLLM's names where it has one."""
    attributes: dict[str, Any] = {
        "gen_ai.request.id": record.id,
        "gen_ai.response.model": record.model,
        "gen_ai.latency.e2e": record.seconds,
        "url.path": record.route,
        "client.address": record.address,
        "leadout.outcome": record.outcome,
        "leadout.key": record.key_name,
        "leadout.client_request_id": record.client_request_id,
    }
    work = record.work
    if work is not None:
        attributes |= {
            "gen_ai.usage.prompt_tokens": work.prompt_tokens,
            "gen_ai.usage.completion_tokens": work.completion_tokens,
            "gen_ai.latency.time_in_queue": work.queue_s,
            "gen_ai.latency.time_in_model_prefill": work.prefill_s,
            "gen_ai.latency.time_to_first_token": work.first_token_s,
            "leadout.cached_tokens": work.cached_tokens,
            "leadout.drafted": work.drafted,
            "leadout.accepted": work.accepted,
            "leadout.failovers": work.failovers,
            "leadout.replicas": work.replicas,
        }
    if record.failure is not None:
        attributes |= {
            "leadout.status": record.failure.status,
            "leadout.field": record.failure.param,
            "leadout.cause": record.failure.cause,
        }
    return {name: value for name, value in attributes.items() if value is not None}


def _time_ns(record: RequestRecord, seconds_after_arrival: float) -> int:
    return int(record.arrived_at * 1e9) + int(seconds_after_arrival * 1e9)
