"""The requests to simulate: a built-in shape of traffic, or the user's CSV file."""

import csv
import io
import json
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from leadout.errors import LeadoutError

# The share of the peak rate, as the trace goes from 0 to 1.
SHAPES: dict[str, Callable[[float], float]] = {
    "burst": lambda along: 1.0 if 0.15 <= along < 0.18 or 0.45 <= along < 0.7 else 0.15,
    "daily": lambda along: 0.55 - 0.45 * math.cos(2 * math.pi * along),
    "steady": lambda along: 1.0,
}
_MOST_REQUESTS, _MOST_DAYS = 20_000_000, 31
_LENGTH_SPREAD = 0.5  # of the logarithm: nine lengths in ten are from 0.4 to 2 times the mean


class Request(NamedTuple):
    time: float
    prompt_tokens: int
    reply_tokens: int


def shaped(name: str, peak: float, seconds: int, typical: Request, room: int, seed: int) -> list[Request]:
    """Poisson arrivals, with log-normal lengths whose means are `typical`, cut to fit in `room`."""
    if peak * seconds >= _MOST_REQUESTS:
        raise LeadoutError(f"--rate and --minutes must make fewer than {_MOST_REQUESTS:,} requests")
    chance, shape, time = random.Random(seed), SHAPES[name], 0.0
    requests: list[Request] = []

    def around(mean: int) -> int:
        return max(round(mean * chance.lognormvariate(-(_LENGTH_SPREAD**2) / 2, _LENGTH_SPREAD)), 1)

    while time < seconds:
        if not requests or chance.random() < shape(time / seconds):
            prompt = min(around(typical.prompt_tokens), room - 1)
            requests.append(Request(time, prompt, min(around(typical.reply_tokens), room - prompt)))
        time += chance.expovariate(peak)
    return requests


def read_trace(path: Path) -> list[Request]:
    """In order of arrival, with the first at time 0."""
    try:
        data = path.read_bytes()
        requests = [*_parse(data.decode(json.detect_encoding(data), errors="replace"))]
    except OSError as error:
        raise LeadoutError(f"cannot read {path}: {error.strerror}; built in: {', '.join(SHAPES)}") from error
    except ValueError as error:
        raise LeadoutError(f"{path}, {error}") from error
    if not requests:
        raise LeadoutError(f"{path} holds no requests")
    requests.sort(key=lambda request: request.time)
    if (days := (requests[-1].time - requests[0].time) / 86400) > _MOST_DAYS:
        raise LeadoutError(f"{path} spans {days:.0f} days, over {_MOST_DAYS}; is its time in seconds?")
    return [request._replace(time=request.time - requests[0].time) for request in requests]


def _parse(text: str) -> Iterator[Request]:
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = (cells for line in lines if any(cells := [cell.strip(" \t\xa0\ufeff") for cell in line]))
    try:
        headings = [re.sub(r"[ -]", "_", cell.lower()) for cell in next(rows, Request._fields)]
        if any(headings.count(name) != 1 for name in Request._fields):
            raise ValueError("the first line must name the columns time, prompt_tokens and reply_tokens")
        for row in rows:
            if any(row[len(headings) :]):
                raise ValueError(f"{len(row)} values for {len(headings)} columns")
            cell = defaultdict(str, zip(headings, row, strict=False))
            yield Request(_seconds(cell["time"]), _count(cell["prompt_tokens"]), _count(cell["reply_tokens"]))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"line {lines.line_num}: {error}") from error


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < 1e10:  # beyond that, it is a Unix time in milliseconds
            return float(text)
    with suppress(ValueError):
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    raise ValueError(f"time must be seconds, as 12.5, or a date, as 2025-03-01T09:30:00, not {text!r:.40}")


def _count(text: str) -> int:
    if not re.fullmatch(r"0*[1-9]\d*(\.0)?", text):  # 1.000 may be a thousand
        raise ValueError(f"a count of tokens must be a whole number from 1, not {text!r:.40}")
    return int(text.removesuffix(".0"))
