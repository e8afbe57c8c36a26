import json
import shlex
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from leadout import cli
from leadout.errors import LeadoutError
from leadout.tools.simulate.profile import read_profile
from leadout.tools.simulate.trace import Request, read_trace, shaped

HEADER = "time,prompt_tokens,reply_tokens\n"
COSTS = {
    "verify": [[1, 0.2], [8, 0.25]],
    "draft": [[1, 0.02]],
    "draft_delay": 0.001,
    "acceptance": [0.8, 0.7],
}
STATUS = {"model": "[red]$x_$\x1b[2J", "targets": [{"costs": COSTS, "kv_pages": 60, "acceptance": 0.6}]}
FILES = {
    "later.json": json.dumps(COSTS | {"format_version": 2}),
    "unsorted.json": json.dumps({"format_version": 1, "verify": [[1, 1], [8, 2], [4, 3]], "kv_tokens": 9}),
    "long.csv": HEADER + "0,900000,1",
}


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["leadout", "simulate", *shlex.split(arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def url():
    class Status(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps(STATUS).encode())

    with HTTPServer(("127.0.0.1", 0), Status) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"


def test_a_saved_profile_gives_a_table_a_report_and_a_plot(simulate, url):
    assert simulate(f"--url {url} --save-profile saved.json")[0] == 0
    saved = read_profile(Path("saved.json"))
    assert (saved.verify, saved.acceptance, saved.kv_tokens) == ([(1, 0.2), (8, 0.25)], [0.8, 0.7], 960)

    code, shown = simulate("--profile saved.json --minutes 10 --prompt-tokens 10 --reply-tokens 100")
    report = json.loads(Path("leadout-simulate.json").read_text())
    own, peak, least, *blocks = rows = report["rows"]
    assert code == 0 and "measured on [red]$x_$" in shown and all(row["arm"] in shown for row in rows)
    assert "\x1b" not in shown
    assert [row["arm"] for row in blocks] == ["bypass", "block 3", "block 8"]
    assert least["gpu_hours"] < own["gpu_hours"] < peak["gpu_hours"]
    assert least["latency_p95"] > own["latency_p95"] > peak["latency_p95"]
    assert Path("leadout-simulate.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_built_in_costs_are_called_an_estimate_in_every_output(simulate):
    Path("one.csv").write_text(HEADER + "5,10,10")
    _, shown = simulate("--trace one.csv --no-compare --json out.json --plot out.svg")
    assert all(
        "ESTIMATE" in text for text in (shown, Path("out.json").read_text(), Path("out.svg").read_text())
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--trace bursts", "built in: burst, daily"),
        ("--trace long.csv", "900001 tokens"),
        ("--trace long.csv --rate 2", "its own times"),
        ("--trace long.csv --json long.csv", "given twice"),
        ("--profile later.json", "format_version 1"),
        ("--profile unsorted.json", "verify: Value error, the token counts must start at 1 and rise"),
        ("--profile long.csv", "not valid JSON"),
        ("--profile later.json --url nowhere", "not both"),
        ("--rate nan", "rate"),
        ("--rate 1e9", "--rate"),
        ("--block-sizes 9", "at most 8"),
        ("--plot out.txt", ".png"),
        ("--json nowhere/out.json", "no folder"),
    ],
)
def test_bad_input_is_refused_with_its_cause(simulate, arguments, cause):
    for name, text in FILES.items():
        Path(name).write_text(text)
    ending, shown = simulate(arguments)
    assert ending and cause in f"{ending}{shown}"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (HEADER + "12.5,30.0,4\n10,1,2\n", "utf-8"),
        ('Reply Tokens;id;Time;prompt-tokens\r\n\r\n"2";caf\xe9; 0;1\r\n4;b;2.5;30;\r\n;;;', "cp1252"),
        (
            HEADER.replace(",", "\t") + "2025-03-01 09:30:00\t1\t2\n2025-03-01T10:30:02.5+01:00\t30\t4",
            "utf-16",
        ),
    ],
)
def test_a_trace_is_read_however_it_was_saved(tmp_path, text, encoding):
    (path := tmp_path / "trace.csv").write_bytes(text.encode(encoding))
    assert read_trace(path) == [(0, 1, 2), (2.5, 30, 4)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER, "no requests"),
        ("0,1,2", "line 1: the first line must name"),
        (HEADER + "0,1,2\n0,1,024,2", "line 3: 4 values"),
        (HEADER + "0,1.000,2", "whole number from 1, not '1.000'"),
        (HEADER + "0,1", "whole number from 1, not ''"),
        (HEADER + "01/02/2025,1,2", "time must be"),
        (HEADER + "1740821400000,1,2", "time must be"),
        (HEADER + "0,1,2\n1740821400,1,2", "spans 20148 days"),
    ],
)
def test_a_doubtful_trace_is_refused(tmp_path, text, cause):
    (path := tmp_path / "trace.csv").write_text(text)
    with pytest.raises(LeadoutError, match=cause):
        read_trace(path)


def test_a_shape_has_the_rate_and_the_lengths_asked_for():
    times, prompts, replies = zip(*shaped("daily", 10, 2000, Request(0, 300, 50), 10_000, 0), strict=True)
    assert sum(900 <= time < 1100 for time in times) == pytest.approx(2000, rel=0.1)
    assert sum(time < 100 or time >= 1900 for time in times) == pytest.approx(215, rel=0.2)
    assert (sum(prompts) / len(times), sum(replies) / len(times)) == pytest.approx((300, 50), rel=0.02)
