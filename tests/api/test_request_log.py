"""Each request's log line and spans. The spans go through the real SDK to a collector on loopback."""

import json
import logging
import shlex
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import format_span_id, format_trace_id
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from leadout.api.request_log import Failure, RequestLog, RequestRecord
from leadout.config import router_settings
from leadout.errors import StartupError
from tests.serving import eventually

PRIVATE = "a private matter, " * 3
LOGGER = "leadout.api.request_log"


@pytest.fixture
def lines(server, caplog):
    """Yield a function that returns the request lines so far."""
    with caplog.at_level(logging.INFO, LOGGER):
        yield lambda: [record.getMessage() for record in caplog.records if record.name == LOGGER]
    server.service.request_log.format = "text"


def fields_of(line):
    first, *pairs = shlex.split(line)
    assert first == "request"
    return dict(pair.split("=", 1) for pair in pairs)


def test_a_line_explains_a_reply(server, lines):
    for _ in range(2):
        reply = server.complete(prompt=PRIVATE, max_tokens=5, extra_headers={"X-Request-Id": "job-17"})
    fields = fields_of(lines()[-1])
    assert reply.id == f"cmpl-{fields['id']}"
    assert abs((datetime.now(UTC) - datetime.fromisoformat(fields["time"])).total_seconds()) < 60
    assert (fields["client_request_id"], fields["key"]) == ("job-17", "key-1")
    assert (fields["route"], fields["model"], fields["address"]) == ("/v1/completions", "tiny", "127.0.0.1")
    assert int(fields["cached_tokens"]) == reply.usage.prompt_tokens_details.cached_tokens > 0
    phases_s = float(fields["queue_s"]) + float(fields["prefill_s"])
    assert phases_s == pytest.approx(float(fields["first_token_s"]), abs=0.002)
    assert "private" not in str(lines()) and server.key not in str(lines())


@pytest.mark.parametrize(
    ("body", "status", "field", "cause"),
    [
        ({"model": PRIVATE}, "404", "model", "model_not_found"),
        ({"prompt": PRIVATE * 200}, "400", "prompt", "context_length_exceeded"),
        ({"max_tokens": PRIVATE}, "400", "max_tokens", "int_type"),
        ({"top_p": 7}, "400", "top_p", "invalid_value"),
        ({"temperatur": 1}, "400", "temperatur", "misspelt_field"),
        ({"guided_regex": f"({PRIVATE}"}, "400", "guided_regex", "cannot_be_enforced"),
    ],
)
def test_a_refusal_has_its_field_and_cause_but_none_of_its_text(server, lines, body, status, field, cause):
    server.post("/v1/completions", {"prompt": PRIVATE} | body)
    (line,) = lines()
    fields = fields_of(line)
    assert (fields["status"], fields["field"], fields["cause"]) == (status, field, cause)
    assert "private" not in line


def test_a_wrong_key_is_logged_and_not_shown(server, lines):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="hush").models.list()
    (line,) = lines()
    assert fields_of(line).items() >= {"outcome": "unauthorized", "cause": "wrong_api_key"}.items()
    assert "hush" not in line


def record(outcome="cancelled", client_request_id=None):
    return RequestRecord(
        "1", 0, 1, "/", "tiny", outcome, client_request_id, None, None, None, Failure(outcome)
    )


@pytest.mark.parametrize(
    "request_id", ['a" key=admin', "a\nrequest id=2", "\x1b[2J\x85é", "%s {0} \\", "__ray_tqdm_magic_token__"]
)
def test_a_request_id_stays_text_in_both_formats(lines, request_id):
    log = RequestLog()
    log.write(record(client_request_id=request_id))
    log.format = "json"
    log.write(record(client_request_id=request_id))
    text, as_json = lines()
    assert json.loads(text.partition(" client_request_id=")[2]) == request_id
    assert json.loads(as_json)["client_request_id"] == request_id
    for line in text, as_json:
        assert line.isascii() and line.isprintable() and "__ray" not in line


def test_json_has_numbers_as_numbers(server, lines):
    server.service.request_log.format = "json"
    server.complete(max_tokens=5, extra_headers={"X-Request-Id": "x" * 1000})
    fields = json.loads(lines()[-1])
    assert (fields["event"], fields["completion_tokens"], fields["outcome"]) == ("request", 5, "length")
    assert fields["client_request_id"] == "x" * 128


def test_a_burst_of_refusals_is_logged_in_part_and_the_next_line_says_so(lines):
    now = [0.0]
    log = RequestLog(lambda: now[0])
    for _ in range(1000):
        log.write(record("overloaded"))
    assert len(lines()) == 50
    now[0] = 1.0
    log.write(record("overloaded"))
    assert fields_of(lines()[-1])["skipped_refusals"] == "950"


@pytest.fixture
def collector(server):
    """Point the server at an OTLP/HTTP receiver, and yield a function that returns its spans by name."""
    bodies = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/v1/traces"
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    def spans():
        server.service.tracer.flush()
        assert not [body for body in bodies if b"private" in body or server.key.encode() in body]
        received = {}
        for body in bodies:
            (resource,) = ExportTraceServiceRequest.FromString(body).resource_spans
            assert attributes_of(resource.resource)["service.name"] == "leadout"
            received |= {span.name: span for span in resource.scope_spans[0].spans}
        bodies.clear()
        return received

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
        settings = router_settings({"otlp_traces_endpoint": f"http://127.0.0.1:{receiver.server_port}"})
        server.service.tracer.set_endpoint(settings.otlp_traces_endpoint)
        yield spans
        server.service.tracer.set_endpoint(None)
        receiver.shutdown()


def attributes_of(span):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in span.attributes}


def test_spans_join_the_callers_trace(server, collector, lines):
    headers = {}
    with TracerProvider().get_tracer("caller").start_as_current_span("agent") as caller:
        TraceContextTextMapPropagator().inject(headers)
        server.complete(prompt=PRIVATE, max_tokens=5, extra_headers=headers)
    spans = eventually(collector, 10)

    request = spans.pop("llm_request")
    trace_id = format_trace_id(caller.get_span_context().trace_id)
    assert request.trace_id.hex() == trace_id == fields_of(lines()[-1])["trace_id"]
    assert request.parent_span_id.hex() == format_span_id(caller.get_span_context().span_id)
    assert attributes_of(request)["gen_ai.usage.completion_tokens"] == 5
    assert attributes_of(request)["leadout.key"] == "key-1"
    assert list(spans) == ["queue", "prefill", "decode"]
    assert {span.parent_span_id for span in spans.values()} == {request.span_id}
    starts = [span.start_time_unix_nano for span in spans.values()]
    ends = [span.end_time_unix_nano for span in spans.values()]
    assert [*starts, request.end_time_unix_nano] == [request.start_time_unix_nano, *ends]


def test_an_unsampled_trace_is_left_alone_and_a_garbled_header_starts_a_new_one(server, collector):
    server.complete(max_tokens=1, extra_headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-00"})
    assert collector() == {}

    with pytest.raises(openai.NotFoundError):
        server.client.completions.create(model=PRIVATE, prompt="a", extra_headers={"traceparent": "00-x"})
    (span,) = collector().values()
    assert span.parent_span_id == b""
    assert attributes_of(span)["leadout.cause"] == "model_not_found"


def test_no_endpoint_is_the_default_and_a_bad_one_is_refused(server, lines):
    assert router_settings({}).otlp_traces_endpoint is None
    server.complete(max_tokens=1, extra_headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"})
    assert "trace_id" not in fields_of(lines()[-1])
    with pytest.raises(StartupError, match="URL of an OTLP/HTTP receiver"):
        router_settings({"otlp_traces_endpoint": "grpc://127.0.0.1:4317"})
