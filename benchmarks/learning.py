"""A server that grows a drafter from nothing, under traffic that leaves it idle for half of the time.

    python -m benchmarks.learning run templates.jsonl tickets:20 sql:14
    python -m benchmarks.learning same-text templates.jsonl
    python -m benchmarks.learning report templates.jsonl --plot learning.svg

`run` sends one request at a time, for so many minutes of each kind, and after each waits as long as it took.
No prompt comes twice, so every request is one that the drafter has not seen.

Every so often, a prompt is sent three times. In bypass and with the Trainer frozen, it stands for a server
that does not learn. In bypass as ordinary traffic, it shows what learning costs. Under `auto`, it shows what
the drafter gains. Each of the three has its own prefix cache, which holds the system message.
"""

import argparse
import json
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import count, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from openai import OpenAI

from benchmarks.learning_traffic import KINDS, requests_of
from benchmarks.serving import PORT, serving
from leadout import LLM, SamplingParams
from leadout.prompt_file import Body
from leadout.tools.status import fetch_status

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
URL = f"http://127.0.0.1:{PORT}"

_REQUESTS_PER_COMPARISON = 8
_ROW_MINUTES = 4
_PLOT_MINUTES = 1
_EXTRA_BODIES: dict[str, dict[str, Any]] = {  # by arm
    "traffic": {},
    "not learning": {"speculation": {"block_size": 0}, "cache_salt": "not learning"},
    "learning": {"speculation": {"block_size": 0}},
    "auto": {"cache_salt": "auto"},
}


class Record(NamedTuple):
    """One request, as a line of a run's file."""

    minute: float
    kind: str
    arm: str
    version: int | None
    body: Body
    text: str
    latency_s: float
    decoding_s: float
    longest_gap_s: float  # between two chunks, which is where a swap of weights would show
    steps: int
    from_drafter: int  # accepted tokens, like the next
    copied: int


class Client:
    """Sends requests one at a time, and leaves the server idle for as long as it was busy."""

    def __init__(self, output: Path) -> None:
        self._openai = OpenAI(base_url=f"{URL}/v1", api_key="unused", max_retries=0)
        self._output = output
        self._started_at = time.monotonic()
        self._learning: dict[str, Any] = {"trainer": None}
        while not self._learning["trainer"]:
            self._learning = fetch_status(URL)["learning"]

    @property
    def minute(self) -> float:
        return (time.monotonic() - self._started_at) / 60

    def send_traffic(self, kind: str, minutes: float) -> None:
        ends_at = self.minute + minutes
        bodies = requests_of(kind)
        for arm in "not learning", "auto", "traffic":  # so that each has cached the system message
            self._send(kind, arm, next(bodies), is_recorded=False)
        for index in count(1):
            if self.minute > ends_at:
                return
            body = next(bodies)
            if index % _REQUESTS_PER_COMPARISON:
                self._send(kind, "traffic", body)
                continue
            self._learning = fetch_status(URL)["learning"]
            arms = ["not learning", "auto", "learning"]
            if index % (2 * _REQUESTS_PER_COMPARISON):
                arms.reverse()
            for arm in arms:
                self._send(kind, arm, body)

    def _send(self, kind: str, arm: str, body: Body, is_recorded: bool = True) -> None:
        with _frozen(self._learning["trainer"]["pid"]) if arm == "not learning" else nullcontext():
            sent_at = time.monotonic()
            stream = self._openai.chat.completions.create(
                model=MODEL, stream=True, extra_body=_EXTRA_BODIES[arm], **body
            )
            chunks = [(time.monotonic(), chunk) for chunk in stream]
        first_at, _ = chunks[0]
        ended_at, last = chunks[-1]
        speculation = last.model_dump()["speculation"]
        record = Record(
            minute=self.minute,
            kind=kind,
            arm=arm,
            version=self._learning["version"],
            body=body,
            text="".join(chunk.choices[0].delta.content or "" for _, chunk in chunks),
            latency_s=ended_at - sent_at,
            decoding_s=ended_at - first_at,
            longest_gap_s=max(np.diff([received_at for received_at, _ in chunks]), default=0.0),
            steps=speculation["steps"],
            from_drafter=speculation["accepted"] - speculation["copied"],
            copied=speculation["copied"],
        )
        if is_recorded:
            with self._output.open("a") as file:
                print(json.dumps(record._asdict()), file=file)
        time.sleep(record.latency_s)


@contextmanager
def _frozen(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def run(output: Path, phases: Sequence[tuple[str, float]]) -> None:
    output.write_text("")
    with tempfile.TemporaryDirectory() as folder:
        speculative = json.dumps({"method": "dflash", "learn": {"path": folder}})
        with serving(f"--model={MODEL}", f"--speculative-config={speculative}"):
            client = Client(output)
            for kind, minutes in phases:
                client.send_traffic(kind, minutes)
            learning = fetch_status(URL)["learning"]
    for change in learning["changes"]:
        print("Version {version} {kind}: {reason}".format(**change))
    print(f"{learning['examples']} examples. Faults: {learning['faults'] or 'none'}")


def check_same_text(records: Sequence[Record]) -> None:
    """Compare every reply with that of an engine that has no drafter."""
    expected = {json.dumps(record.body): record.text for record in records if record.arm == "not learning"}
    missing = list({json.dumps(record.body): record.body for record in records}.items())
    missing = [(key, body) for key, body in missing if key not in expected]
    options = [{key: value for key, value in body.items() if key != "messages"} for _, body in missing]
    completions = LLM(MODEL).chat(
        [body["messages"] for _, body in missing],
        [SamplingParams(**each) for each in options],
        progress=False,
    )
    expected |= {key: completion.text for (key, _), completion in zip(missing, completions, strict=True)}
    others = [record for record in records if record.arm != "not learning"]
    num_equal = sum(record.text == expected[json.dumps(record.body)] for record in others)
    print(f"{num_equal} of {len(others)} replies equal those of no drafter.")


def tokens_per_step(records: Sequence[Record]) -> tuple[float, float]:
    """The accepted tokens of a step under `auto`: from the drafter, and copied."""
    speculating = [record for record in records if record.arm in ("traffic", "auto")]
    steps = sum(record.steps for record in speculating)
    from_drafter = sum(record.from_drafter for record in speculating)
    return from_drafter / steps, sum(record.copied for record in speculating) / steps


def paired_times(records: Sequence[Record], arm: str, field: str) -> np.ndarray:
    """The times, [prompts, 2], of the prompts that were sent both as "not learning" and as `arm`."""
    times: dict[str, dict[str, float]] = {"not learning": {}, arm: {}}
    for record in records:
        if record.arm in times:
            times[record.arm][json.dumps(record.body)] = getattr(record, field)
    plain = times["not learning"]
    return np.array([(plain[key], seconds) for key, seconds in times[arm].items() if key in plain])


def speed_up(records: Sequence[Record], field: str) -> float:
    times = paired_times(records, "auto", field)
    return times[:, 0].sum() / times[:, 1].sum() if len(times) else np.nan


def in_windows(records: Sequence[Record], minutes: float) -> Iterator[list[Record]]:
    """Cut each kind's records into windows of so many minutes. A short last one joins the one before."""
    for _, of_kind in groupby(records, key=lambda record: record.kind):
        phase = list(of_kind)
        start = phase[0].minute
        last = max(round((phase[-1].minute - start) / minutes) - 1, 0)
        indices = [min((record.minute - start) // minutes, last) for record in phase]
        for _, pairs in groupby(zip(indices, phase, strict=True), key=lambda pair: pair[0]):
            yield [record for _, record in pairs]


def print_report(records: Sequence[Record]) -> None:
    print("| traffic | minutes | tokens a step | from the drafter | copied | decoding | whole requests |")
    for window in in_windows(records, _ROW_MINUTES):
        from_drafter, copied = tokens_per_step(window)
        print(
            f"| {window[0].kind} | {window[0].minute:.0f} to {window[-1].minute:.0f} "
            f"| {1 + from_drafter + copied:.2f} | {from_drafter:.2f} | {copied:.2f} "
            f"| {speed_up(window, 'decoding_s'):.2f}x | {speed_up(window, 'latency_s'):.2f}x |"
        )

    times = paired_times(records, "learning", "latency_s")
    resampled = times[np.random.default_rng(0).integers(len(times), size=(2000, len(times)))]
    for name, percentile in ("median", 50), ("p95", 95):
        plain, learning = np.percentile(times, percentile, axis=0)
        by_resample = np.percentile(resampled, percentile, axis=1)
        low, high = np.percentile(by_resample[:, 1] / by_resample[:, 0], [2.5, 97.5])
        print(
            f"In bypass, over {len(times)} pairs, the {name} latency is {learning:.2f} s while learning, and "
            f"{plain:.2f} s otherwise: {learning / plain:.3f}x ({low:.3f} to {high:.3f})."
        )
    gaps_ms = [1000 * record.longest_gap_s for record in records if record.arm == "traffic"]
    median, p95, longest = np.percentile(gaps_ms, [50, 95, 100])
    print(f"A reply's longest pause: median {median:.0f} ms, p95 {p95:.0f} ms, at most {longest:.0f} ms.")


def plot(runs: Sequence[Sequence[Record]], path: Path) -> None:
    """Draw each run's tokens a step, by their source, above its speed-up."""
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    widths = [records[-1].minute for records in runs]
    axes = figure.subplots(2, len(runs), sharex="col", sharey="row", squeeze=False, width_ratios=widths)
    for records, (upper, lower) in zip(runs, axes.T, strict=True):
        windows = list(in_windows(records, _PLOT_MINUTES))
        from_drafter, copied = zip(*map(tokens_per_step, windows), strict=True)
        sources = {"the target's own": [1] * len(windows), "copied": copied, "from the drafter": from_drafter}
        colors = ["#d5d7db", "#f0b040", "#4a86d8"]
        upper.stackplot(
            [_middle(window) for window in windows], *sources.values(), labels=sources, colors=colors
        )
        windows = list(in_windows(records, _ROW_MINUTES / 2))
        for label, field in ("decoding", "decoding_s"), ("whole requests", "latency_s"):
            ratios = [speed_up(window, field) for window in windows]
            lower.plot([_middle(window) for window in windows], ratios, marker=".", label=label)
        for kind, phase in groupby(records, key=lambda record: record.kind):
            start = next(phase).minute
            upper.annotate(f" {kind}", (start, 1.02), xycoords=("data", "axes fraction"))
            for panel in upper, lower:
                panel.axvline(start, color="gray", linewidth=0.5)
        lower.set_xlabel("minutes")
    for panels, label in zip(axes, ("tokens a step", "speed over bypass"), strict=True):
        panels[0].set_ylabel(label)
        panels[-1].legend(loc="upper right", fontsize="small")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def _middle(window: Sequence[Record]) -> float:
    return (window[0].minute + window[-1].minute) / 2


def _read(path: Path) -> list[Record]:
    return [Record(**json.loads(line)) for line in path.read_text().splitlines()]


def _parse_phase(text: str) -> tuple[str, float]:
    kind, _, minutes = text.partition(":")
    if kind not in KINDS:
        raise argparse.ArgumentTypeError(f"{kind} is none of {', '.join(KINDS)}")
    return kind, float(minutes)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser("run", help="serve, and write a line for each request")
    running.add_argument("output", type=Path)
    running.add_argument("phases", nargs="+", type=_parse_phase, metavar="KIND:MINUTES")
    checking = commands.add_parser("same-text", help="generate every reply again, with no drafter")
    checking.add_argument("files", nargs="+", type=Path)
    reporting = commands.add_parser("report", help="print the figures of some runs")
    reporting.add_argument("files", nargs="+", type=Path)
    reporting.add_argument("--plot", type=Path)
    arguments = parser.parse_args()

    if arguments.command == "run":
        run(arguments.output, arguments.phases)
        return
    runs = [_read(path) for path in arguments.files]
    if arguments.command == "same-text":
        check_same_text([record for records in runs for record in records])
        return
    for records in runs:
        print_report(records)
    if arguments.plot:
        plot(runs, arguments.plot)


if __name__ == "__main__":
    main()
