import json
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from leadout.errors import LeadoutError
from leadout.tools.bench.command import bench

ONE_CELL = ["--workload", "code", "--max-tokens", "7", "--repeats", "2"]
LAUNCH = "import typer; from leadout.tools.bench.command import bench; typer.run(bench)"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LEADOUT_API_KEY", raising=False)
    app = typer.Typer()
    app.command()(bench)

    def invoke(url, *arguments, plots=False):
        if not plots:
            monkeypatch.setattr("leadout.tools.bench.page._plots", lambda report: [])
        result = CliRunner().invoke(app, ["--url", url, *arguments])
        if not isinstance(result.exception, LeadoutError | SystemExit | None):
            raise result.exception
        path = tmp_path / "leadout-bench.json"
        report = json.loads(path.read_text()) if path.exists() else None
        rows = {row["arm"]: row for row in report["rows"]} if report else {}
        return SimpleNamespace(
            output=result.output, error=str(result.exception or ""), report=report, rows=rows
        )

    return invoke


def block_sizes(server):
    return [body.get("speculation", {}).get("block_size") for body in server.bodies]


def test_the_default_run_compares_four_arms_on_every_kind(serve, run):
    result = run(serve().url, "--time-limit", "0")
    assert not result.error
    assert result.report["format_version"] == 1
    assert result.report["arms"] == ["bypass", "block 3", "block 8", "auto"]
    cells = [(row["workload"], row["load"]["streams"]) for row in result.report["rows"][::4]]
    assert cells == [("code", 1), ("math", 1), ("chat", 1), ("prose", 1), ("editing", 1), ("mix", 4)]
    assert len(result.report["verdicts"]) == 6
    assert "Texts are equal in all 54 comparisons." in result.output
    assert result.output.count("not enough data") == 6
    assert "user_config:" not in result.output


def test_arms_alternate_on_the_same_requests_and_share_no_cache(serve, run):
    server = serve()
    run(server.url, *ONE_CELL, "--block-sizes", "2", "--requests", "2", "--repeats", "1")
    warm_up = [0, 2, None]
    forwards = [0, None, 2]
    backwards = [2, None, 0]
    assert block_sizes(server) == warm_up + forwards + backwards
    sent = [(body["messages"][0]["content"], body["seed"]) for body in server.bodies[3:]]
    assert sent == [sent[0]] * 3 + [sent[3]] * 3
    assert sent[0] != sent[3]
    assert len({body["cache_salt"] for body in server.bodies}) == 9
    assert not any("cache_prompt" in body for body in server.bodies)


def test_speculation_figures_come_from_the_servers_counts(serve, run):
    row = run(serve().url, *ONE_CELL).rows["block 3"]
    assert row["tokens_per_step"] == {"value": 3, "low": 3, "high": 3}
    assert [rate["value"] for rate in row["acceptance_by_position"]] == [1, 1, 0]
    assert row["acceptance"]["value"] == pytest.approx(2 / 3)
    assert row["predicted_decode_speedup"] == pytest.approx(65 / 27 * 0.2 / (0.2 + 3 * 0.02))


def test_a_changed_text_is_named_and_fails_the_run(serve, run):
    result = run(serve(wrong_at_block=8).url, *ONE_CELL, "--repeats", "1")
    (mismatch,) = result.report["texts"]["mismatches"]
    assert (mismatch["arms"], mismatch["character"]) == (["bypass", "block 8"], 6 * len("53.0.0 "))
    assert "Texts DIFFER in 1 of 3" in result.output
    assert result.error == "the arms did not all give the same text"


def test_peers_join_the_run_and_only_leadout_texts_are_compared(serve, run):
    main = serve(api_key="secret")
    plain = serve(drafter=False)
    other = serve(leadout=False, wrong_at_block=0)
    peers = ["--peer", f"plain={plain.url}", "--peer", f"other={other.url}/v1/"]
    result = run(main.url, *ONE_CELL, *peers, "--api-key", "secret", "--block-sizes", "0")
    assert list(result.rows) == ["bypass", "auto", "plain", "other"]
    assert list(result.rows["auto"]["speedup_over"]) == ["bypass", "plain", "other"]
    assert result.report["texts"] == {"compared": 4, "mismatches": []}
    assert all(body["cache_prompt"] is False and "speculation" not in body for body in other.bodies)
    assert plain.keys_seen == other.keys_seen == {None}
    assert "secret" not in json.dumps(result.report)


def test_a_strict_server_gets_only_the_fields_it_knows(serve, run):
    result = run(serve(leadout=False, strict=True).url, *ONE_CELL)
    refused = result.report["servers"][0]["refused_fields"]
    assert refused == ["cache_salt", "cache_prompt", "ignore_eos", "stream_options"]
    assert [request["tokens"] for request in result.report["requests"]] == [7, 7]
    assert "reports no usage" in result.output
    assert "No verdict" in result.output


def test_every_stream_is_open_at_once(serve, run):
    server = serve(drafter=False, gather=110)
    result = run(server.url, "--streams", "110", "--no-warm-up", "--repeats", "1", "--max-tokens", "2")
    assert result.report["rows"][0]["succeeded"] == 110


def test_rates_swings_and_a_latency_goal(serve, run):
    loads = ["--rate", "500,900", "--swing", "1,3", "--streams", "1,2", "--latency-goal", "1000"]
    report = run(serve(drafter=False).url, *ONE_CELL, *loads, "--repeats", "1").report
    assert [row["succeeded"] for row in report["rows"]] == [1, 2, 16, 16, 6]
    assert [entry["load"] for entry in report["capacity"]] == [{"streams": 2}, {"rate": 900}]


def test_flags_override_a_file_and_the_file_overrides_defaults(serve, run, tmp_path):
    (tmp_path / "log.jsonl").write_text('{"prompt": "a", "max_tokens": 3, "temperature": 0.5, "model": "x"}')
    server = serve(drafter=False)
    run(server.url, "--prompts", "log.jsonl", "--temperature", "1")
    assert [server.bodies[-1][key] for key in ("max_tokens", "temperature", "model")] == [3, 1, "tiny"]


def test_failures_are_counted_by_cause(serve, run, tmp_path):
    (tmp_path / "faults.txt").write_text("fine\nREFUSE\nCRASH\nCUT\nGARBLE\n")
    result = run(serve(drafter=False).url, "--prompts", "faults.txt", "--repeats", "1")
    (row,) = result.report["rows"]
    assert (row["succeeded"], row["failed"]) == (1, 4)
    assert list(row["errors"]) == [
        "HTTP 400: cannot serve REFUSE",
        "failed mid-stream: the target died",
        "the stream ended before the reply did",
        "the stream held an event that is not an OpenAI chunk",
    ]
    assert row["latency_p95"]["value"] == result.report["requests"][0]["latency"]
    assert "4/5" in result.output
    assert "the target died" in result.output


def test_a_run_of_timeouts_still_reports(serve, run, tmp_path):
    (tmp_path / "slow.txt").write_text("HANG")
    result = run(serve().url, "--prompts", "slow.txt", "--timeout", "0.02", "--no-warm-up", plots=True)
    assert result.rows["auto"]["errors"] == {"timed out": 2}
    assert result.rows["auto"]["tokens_per_second"] is None
    assert result.error == "every request failed"


def test_other_peoples_text_stays_text(serve, run, tmp_path):
    name = "_<script>[/b]$\\bad{$:cat:猫"
    records = [{"category": name, "turns": [turn]} for turn in ("hello", "REFUSE <img src=x>[/i]\x1b[2J")]
    (tmp_path / "odd.jsonl").write_text("\n".join(map(json.dumps, records)))
    result = run(serve().url, "--prompts", "odd.jsonl", "--repeats", "1", "--block-sizes", "2", plots=True)
    assert f"{name}, 1 stream: not enough data" in result.output
    assert "<img src=x>[/i]" in result.output
    assert "\x1b[2J" not in result.output
    page = (tmp_path / "leadout-bench.html").read_text(encoding="utf-8")
    assert page.count("<svg") == 4
    assert "_&lt;script&gt;[/b]$\\bad{$:cat:猫, block 2</text>" in page
    assert not any(tag in page for tag in ("<script", "<img", 'href="http'))


def test_an_unreachable_server_is_one_line(run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = run(url)
    assert (result.error, result.output) == (f"cannot reach {url}: connection refused", "")


def test_a_missing_key_is_named(serve, run):
    assert "--api-key" in run(serve(api_key="secret").url).error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--streams 1,x", "--streams takes whole numbers above 0"),
        ("--swing 1,0", "--swing takes whole numbers above 0"),
        ("--rate nan", "--rate takes numbers above 0"),
        ("--workload poetry", "choose from code, math, chat, prose, editing, mix"),
        ("--block-sizes 9", "drafts at most 8 tokens"),
        ("--sample 2", "--prompts"),
        ("--prompts absent.txt", "cannot read absent.txt"),
        ("--json absent/report.json", "there is no folder absent"),
        ("--prompts a.json --json a.json", "is given twice"),
        ("--peer ftp://127.0.0.1", "is not a URL"),
        ("--peer auto={url}", "two arms are called 'auto'"),
    ],
)
def test_a_bad_option_stops_the_run_before_any_request(serve, run, arguments, message):
    server = serve()
    assert message in run(server.url, *arguments.format(url=server.url).split()).error
    assert not server.bodies


def test_ctrl_c_keeps_the_results_so_far(serve, tmp_path):
    server = serve(hang_from=5)
    outputs = ["--json", tmp_path / "report.json", "--html", tmp_path / "report.html"]
    arguments = ["--url", server.url, *ONE_CELL, "--requests", "2", "--no-warm-up", *outputs]
    # A shell's background job starts with SIGINT ignored.
    launch = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler); {LAUNCH}"
    with subprocess.Popen([sys.executable, "-c", launch, *arguments], stdout=subprocess.PIPE) as process:
        server.hanging.wait(60)
        process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
    assert process.returncode == 130
    assert b"Interrupted" in output
    report = json.loads((tmp_path / "report.json").read_text())
    rows = [(row["arm"], row["succeeded"], row["failed"], bool(row["speedup"])) for row in report["rows"]]
    assert rows == [
        ("bypass", 1, 0, True),
        ("block 3", 1, 0, True),
        ("block 8", 2, 0, True),
        ("auto", 1, 0, True),
    ]
    assert not report["complete"]
    assert (tmp_path / "report.html").exists()


def test_importing_the_command_loads_nothing_heavy():
    code = "import sys, leadout.tools.bench.command; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"aiohttp", "matplotlib", "numpy", "pydantic", "ray", "torch"}
