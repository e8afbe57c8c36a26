"""The requests to simulate: a built-in shape of traffic, or the user's CSV file."""

import csv
import io
import json
import math
import random
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from leadout.errors import LeadoutError

# The request rate as a fraction of its peak, as `progress` through the trace goes from 0 to 1.
SHAPES: dict[str, Callable[[float], float]] = {
    "burst": lambda progress: 1.0 if 0.15 <= progress < 0.18 or 0.45 <= progress < 0.7 else 0.15,
    "daily": lambda progress: 0.55 - 0.45 * math.cos(2 * math.pi * progress),
    "steady": lambda progress: 1.0,
}
_MAX_REQUESTS = 20_000_000
_MAX_DAYS = 31
_MAX_SECONDS = 1e10  # a larger time is a Unix time in milliseconds
_LENGTH_SIGMA = 0.5  # of the logarithm: nine lengths in ten are from 0.4 to 2 times the mean


class TraceRequest(NamedTuple):
    """One request of a trace. The field names are the CSV file's column names."""

    time: float  # of its arrival, in seconds
    prompt_tokens: int
    reply_tokens: int


def generate_trace(
    shape: str, peak_rate: float, seconds: int, typical: TraceRequest, max_length: int, seed: int
) -> list[TraceRequest]:
    """Poisson arrivals, with log-normal lengths whose means are `typical`'s, cut to `max_length` in all."""
    if peak_rate * seconds >= _MAX_REQUESTS:
        raise LeadoutError(f"--rate and --minutes must make fewer than {_MAX_REQUESTS:,} requests")
    rng = random.Random(seed)

    def sample_length(mean: int) -> int:
        return max(round(mean * rng.lognormvariate(-(_LENGTH_SIGMA**2) / 2, _LENGTH_SIGMA)), 1)

    requests: list[TraceRequest] = []
    time = 0.0
    while time < seconds:
        # Arrivals at the peak rate are thinned to the shape. The first is kept, so that no trace is empty.
        if not requests or rng.random() < SHAPES[shape](time / seconds):
            prompt_tokens = min(sample_length(typical.prompt_tokens), max_length - 1)
            reply_tokens = min(sample_length(typical.reply_tokens), max_length - prompt_tokens)
            requests.append(TraceRequest(time, prompt_tokens, reply_tokens))
        time += rng.expovariate(peak_rate)
    return requests


def read_trace(path: Path) -> list[TraceRequest]:
    """Read a CSV file's requests in order of arrival, with the first at time 0."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LeadoutError(f"cannot read {path}: {error.strerror}; built in: {', '.join(SHAPES)}") from error
    # The columns that are read hold only ASCII, so it does not matter what becomes of other characters.
    text = data.decode(json.detect_encoding(data), errors="replace")
    first_line = text.lstrip().partition("\n")[0]
    delimiter = max(",;\t", key=first_line.count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)

    columns: list[str] = []
    requests = []
    try:
        for row in reader:
            cells = [cell.strip(" \t\xa0\ufeff") for cell in row]
            if not any(cells):
                continue
            if columns:
                requests.append(_parse_request(columns, cells))
            else:
                columns = _parse_header(cells)
    except (ValueError, csv.Error) as error:
        raise LeadoutError(f"{path}, line {reader.line_num}: {error}") from error
    if not requests:
        raise LeadoutError(f"{path} holds no requests")

    requests.sort(key=lambda request: request.time)
    start = requests[0].time
    days = (requests[-1].time - start) / 86400
    if days > _MAX_DAYS:
        raise LeadoutError(f"{path} spans {days:.0f} days, over {_MAX_DAYS}; is its time in seconds?")
    return [request._replace(time=request.time - start) for request in requests]


def _parse_header(cells: list[str]) -> list[str]:
    """Return the column names, with "Reply Tokens" or "reply-tokens" spelt as "reply_tokens"."""
    columns = [re.sub(r"[ -]", "_", cell.lower()) for cell in cells]
    if any(columns.count(name) != 1 for name in TraceRequest._fields):
        raise ValueError("the first line must name the columns time, prompt_tokens and reply_tokens")
    return columns


def _parse_request(columns: list[str], cells: list[str]) -> TraceRequest:
    if any(cells[len(columns) :]):
        raise ValueError(f"{len(cells)} values for {len(columns)} columns")
    values = dict(zip(columns, cells, strict=False))
    return TraceRequest(
        time=_parse_time(values.get("time", "")),
        prompt_tokens=_parse_token_count(values.get("prompt_tokens", "")),
        reply_tokens=_parse_token_count(values.get("reply_tokens", "")),
    )


def _parse_time(text: str) -> float:
    """Seconds, from a number of them or from an ISO 8601 date, which is in UTC unless it says otherwise."""
    with suppress(ValueError):
        if 0 <= float(text) < _MAX_SECONDS:
            return float(text)
    with suppress(ValueError):
        date = datetime.fromisoformat(text)
        return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    raise ValueError(f"time must be seconds, as 12.5, or a date, as 2025-03-01T09:30:00, not {text!r:.40}")


def _parse_token_count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9]\d*(\.0)?", text):  # 1.000 may be a thousand
        raise ValueError(f"a count of tokens must be a whole number from 1, not {text!r:.40}")
    return int(text.removesuffix(".0"))
