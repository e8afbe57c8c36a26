"""Intervals, and when a run stops. Times are made up, from known ratios."""

import asyncio
import math
import random
from types import SimpleNamespace

import pytest
from rich.progress import Progress
from scipy import stats

from leadout.tools.bench import runner
from leadout.tools.bench.client import RequestResult
from leadout.tools.bench.intervals import LAST_LOOK_ERROR_RATE, EarlyLooks, Totals, estimate_ratio
from leadout.tools.bench.options import parse_cells
from leadout.tools.bench.report import build_report
from leadout.tools.bench.runner import BenchRun, BenchSettings
from leadout.tools.bench.servers import Server, Status


def noisy_pair(rng, ratio):
    """Two turns with one prompt's length and one machine's load, and each with noise of its own."""
    tokens = rng.randint(16, 48)
    seconds = tokens * rng.lognormvariate(0, 0.2)
    faster = Totals(tokens, seconds / ratio * rng.lognormvariate(0, 0.1))
    return faster, Totals(tokens, seconds * rng.lognormvariate(0, 0.1))


def test_with_turns_of_one_size_the_interval_is_that_of_a_paired_t_test():
    rng = random.Random(0)
    pairs = [(Totals(9, rng.gauss(1, 0.01)), Totals(9, rng.gauss(2, 0.02))) for _ in range(6)]
    logs = [math.log(slow.seconds / fast.seconds) for fast, slow in pairs]
    expected = map(math.exp, stats.ttest_1samp(logs, 0).confidence_interval(0.95))
    assert estimate_ratio(pairs).interval(0.05) == pytest.approx(tuple(expected), rel=1e-3)


def test_a_ratio_on_the_line_is_seldom_settled_however_often_it_is_looked_at():
    rng = random.Random(0)
    wrong = 0
    wrong_if_naive = 0
    for _ in range(400):
        pairs = [noisy_pair(rng, 1.3) for _ in range(32)]
        estimates = [estimate_ratio(pairs[:count]) for count in range(2, 33, 2)]
        looks = EarlyLooks()
        stopped = any(looks.error_rate_if_settled(estimate, 1.3) for estimate in estimates)
        if stopped or estimates[-1].side_of(1.3, LAST_LOOK_ERROR_RATE):
            wrong += 1
        if any(estimate.side_of(1.3, 0.05) for estimate in estimates):
            wrong_if_naive += 1
    assert wrong / 400 < 0.07
    assert wrong_if_naive / 400 > 0.15


@pytest.fixture
def run_with(monkeypatch):
    """Runs two cells on a made-up clock. A bypassed request takes 1 s, and `auto` speeds each workload up."""
    rng = random.Random(0)
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def run(speedups, error=None, **settings):
        cells = parse_cells(["code,prose@1"], [], [])

        async def discover(self, session):
            drafter = {"method": "draft_model", "num_speculative_tokens": 8}
            self.leadout = Status(policy="auto", targets=[], speculation=drafter)

        async def send(self, session, body):
            is_code = {"messages": body["messages"]} in cells[0].workload.bodies
            speedup = 1.0 if "speculation" in body else speedups["code" if is_code else "prose"]
            latency = rng.lognormvariate(0, 0.05) / speedup
            clock.now += latency
            return RequestResult(started=clock.now - latency, latency=latency, tokens=9, error=error)

        monkeypatch.setattr(Server, "discover", discover)
        monkeypatch.setattr(Server, "send", send)
        server = Server(name="server", url="http://127.0.0.1")
        bench = BenchRun([server], cells, BenchSettings(block_sizes=[0], warm_up=False, **settings))
        asyncio.run(bench.execute(Progress(disable=True)))
        return build_report(bench), clock.now

    return run


def test_a_settled_cell_stops_and_an_open_one_gets_the_rest_of_the_time(run_with):
    report, seconds = run_with({"code": 3, "prose": 1.3}, time_limit=100)
    code, prose = report.cell_verdicts
    assert (code.outcome, code.speedup.pairs) == ("worth running", 4)
    assert prose.outcome == "not enough data"
    assert seconds == pytest.approx(99, abs=1.5)


def test_a_run_ends_as_soon_as_every_verdict_is_settled(run_with):
    report, seconds = run_with({"code": 3, "prose": 0.7}, time_limit=1000)
    assert [verdict.worth_running for verdict in report.verdicts] == [True, False]
    assert seconds < 30


def test_with_no_time_limit_the_repeats_are_exact(run_with):
    report, _ = run_with({"code": 3, "prose": 1.3}, repeats=5)
    assert {row.repeats for row in report.rows} == {5}
    assert report.cell_verdicts[0].speedup.error_rate == 0.05


def test_a_cell_that_only_fails_is_not_repeated_until_the_time_is_up(run_with):
    report, _ = run_with({"code": 3, "prose": 3}, error="timed out", time_limit=1000)
    assert {row.failed for row in report.rows} == {2}
