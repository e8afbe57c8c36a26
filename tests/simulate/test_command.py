import json
import shlex
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from leadout import cli
from leadout.tools.simulate.profile import read_profile

HEADER = "time,prompt_tokens,reply_tokens\n"
COSTS = {
    "verify": [[1, 0.2], [8, 0.25]],
    "draft": [[1, 0.02]],
    "draft_delay": 0.001,
    "acceptance": [0.8, 0.7],
}
STATUS = {"model": "[red]$x_$\x1b[2J", "targets": [{"costs": COSTS, "kv_pages": 60, "acceptance": 0.6}]}
FILES = {
    "later.json": json.dumps(COSTS | {"format_version": 3}),
    "unsorted.json": json.dumps({"format_version": 1, "verify": [[1, 1], [8, 2], [4, 3]], "kv_tokens": 9}),
    "long.csv": HEADER + "0,900000,1",
}


@pytest.fixture
def simulate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(arguments):
        monkeypatch.setattr(sys, "argv", ["leadout", "simulate", *shlex.split(arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, "".join(capsys.readouterr())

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

    code, output = simulate("--profile saved.json --minutes 10 --prompt-tokens 10 --reply-tokens 100")
    report = json.loads(Path("leadout-simulate.json").read_text())
    configured, peak, minimum, *blocks = report["rows"]
    assert code == 0
    assert "measured on [red]$x_$" in output
    assert all(row["arm"] in output for row in report["rows"])
    assert "\x1b" not in output
    assert output.splitlines()[-1] == report["verdict"][-1]
    assert report["verdict"][-1].startswith("Verdict: auto is ")
    assert [row["arm"] for row in blocks] == ["bypass", "block 3", "block 8"]
    assert minimum["gpu_hours"] < configured["gpu_hours"] < peak["gpu_hours"]
    assert minimum["latency_p95"] > configured["latency_p95"] > peak["latency_p95"]
    assert Path("leadout-simulate.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_built_in_costs_are_called_an_estimate_in_every_output(simulate):
    Path("one.csv").write_text(HEADER + "5,10,10")
    _, output = simulate("--trace one.csv --no-compare --json out.json --plot out.svg")
    assert all(
        "ESTIMATE" in text for text in (output, Path("out.json").read_text(), Path("out.svg").read_text())
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--trace bursts", "built in: burst, daily"),
        ("--trace long.csv", "900001 tokens"),
        ("--trace long.csv --rate 2", "its own times"),
        ("--trace long.csv --json long.csv", "given twice"),
        ("--profile later.json", "format_version 1 or 2"),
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
    exit_code, output = simulate(arguments)
    assert exit_code
    assert cause in f"{exit_code}{output}"
