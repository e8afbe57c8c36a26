"""The log's line for each request, as `name=value` pairs or as JSON. It never holds the request's text."""

import json
import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

logger = logging.getLogger(__name__)

LogFormat = Literal["text", "json"]
Value = str | int | float | None

_BARE_VALUE = re.compile(r"[\w.,:/@+-]+", re.ASCII)
_RAY_PROGRESS_MARKER = "__ray_tqdm_magic_token__"  # Ray takes any line that holds this for a progress bar
# A burst is refused as cheaply as can be, so its lines are limited. The metrics still count every refusal.
_LIMITED_OUTCOMES = ("overloaded", "rate_limited", "unauthorized")
_MAX_LIMITED_LINES_PER_SECOND = 50


@dataclass(frozen=True)
class Work:
    """What the targets did for a request. Counts are sums over its choices, and times are its first one's."""

    first_token_s: float | None  # from arrival
    queue_s: float | None  # from arrival to the first pass
    prefill_s: float | None  # from the first pass to the first token
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    block_size: int
    drafted: int
    accepted: int
    copied: int
    steps: int
    failovers: int
    replicas: list[str]


@dataclass(frozen=True)
class Failure:
    """Why a request got no whole reply, in words that do not come from the request."""

    outcome: str
    status: int | None = None  # of the error. A stream that has begun keeps its 200
    param: str | None = None
    cause: str | None = None


@dataclass(frozen=True)
class RequestRecord:
    """All that is known of an HTTP request once it has ended."""

    id: str
    arrived_at: float  # Unix time
    seconds: float
    route: str
    model: str
    outcome: str
    client_request_id: str | None
    key_name: str | None
    address: str | None
    work: Work | None  # None if no target took it
    failure: Failure | None
    trace_headers: dict[str, str] = field(default_factory=dict)


class RequestLog:
    """Writes one line for each request. `format` can change while the server runs."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.format: LogFormat = "text"
        self._clock = clock
        self._second = 0
        self._num_limited_lines = 0  # in that second
        self._num_skipped = 0

    def write(self, record: RequestRecord, trace_id: str | None = None) -> None:
        if record.outcome in _LIMITED_OUTCOMES and not self._may_write_refusal():
            self._num_skipped += 1
            return
        fields = _fields(record)
        if trace_id is not None:
            fields["trace_id"] = trace_id
        if self._num_skipped:
            fields["skipped_refusals"] = self._num_skipped
            self._num_skipped = 0

        if self.format == "json":
            line = json.dumps({"event": "request"} | fields)
        else:
            line = "request " + " ".join(f"{name}={_as_text(value)}" for name, value in fields.items())
        logger.info("%s", line.replace(_RAY_PROGRESS_MARKER, r"\u005f" + _RAY_PROGRESS_MARKER[1:]))

    def _may_write_refusal(self) -> bool:
        second = int(self._clock())
        if second != self._second:
            self._second = second
            self._num_limited_lines = 0
        self._num_limited_lines += 1
        return self._num_limited_lines <= _MAX_LIMITED_LINES_PER_SECOND


def _fields(record: RequestRecord) -> dict[str, Value]:
    """Return a line's fields, in their order. Those that do not apply are left out."""
    fields: dict[str, Value] = {
        "id": record.id,
        "outcome": record.outcome,
        "seconds": _rounded(record.seconds),
    }
    work = record.work
    if work is not None:
        fields |= {
            "first_token_s": _rounded(work.first_token_s),
            "prompt_tokens": work.prompt_tokens,
            "completion_tokens": work.completion_tokens,
            "block_size": work.block_size,
            "drafted": work.drafted,
            "accepted": work.accepted,
            "failovers": work.failovers,
            "copied": work.copied,
            "steps": work.steps,
            "queue_s": _rounded(work.queue_s),
            "prefill_s": _rounded(work.prefill_s),
            "cached_tokens": work.cached_tokens,
            "replica": ",".join(work.replicas) or None,
        }

    optional: dict[str, Value] = {}
    if record.failure is not None:
        optional = {
            "status": record.failure.status,
            "field": record.failure.param,
            "cause": record.failure.cause,
        }
    arrival = datetime.fromtimestamp(record.arrived_at, UTC)
    optional |= {
        "time": arrival.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "model": record.model,
        "route": record.route,
        "key": record.key_name,
        "address": record.address,
        "client_request_id": record.client_request_id,
    }
    return fields | {name: value for name, value in optional.items() if value is not None}


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds, 3)


def _as_text(value: Value) -> str:
    """Spell a value so that it cannot be taken for another field, another line or a terminal's command."""
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3f}"
    if isinstance(value, int) or (_BARE_VALUE.fullmatch(value) and _RAY_PROGRESS_MARKER not in value):
        return str(value)
    return json.dumps(value)
