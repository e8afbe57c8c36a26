"""Figures and advice, from results whose times are made up."""

import random
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.tools.bench.client import RequestResult
from leadout.tools.bench.figures import Figure
from leadout.tools.bench.loads import Streams, Swing
from leadout.tools.bench.measurements import Cell, Measurement, busy_time
from leadout.tools.bench.prediction import (
    Costs,
    expected_tokens_per_step,
    pass_time,
    per_token_acceptance,
    predicted_speedup,
)
from leadout.tools.bench.report import BenchReport, build_report
from leadout.tools.bench.runner import BenchRun, BenchSettings
from leadout.tools.bench.servers import Arm, Server
from leadout.tools.bench.tables import format_figure, format_policy_yaml, list_conclusions
from leadout.tools.bench.workloads import built_in
from tests.stored_formats import assert_opens_whole

SERVER = Server(name="server", url="http://127.0.0.1")
ARMS = [Arm("bypass", SERVER, 0), Arm("block 3", SERVER, 3), Arm("block 8", SERVER, 8), Arm("auto", SERVER)]
seeded = settings(derandomize=True, deadline=None)


def result(latency, started=0.0, **rest):
    return RequestResult(
        started=started, latency=latency, tokens=21, first_token=1, decode_time=latency - 1, **rest
    )


def report_of(results_by_load, **options):
    """`results_by_load` gives, for each load, each arm's results in each repeat."""
    measurements = []
    for load, arms in results_by_load.items():
        cell = Cell(built_in("code"), load)
        for arm, repeats in zip(ARMS, arms, strict=False):
            for repeat, results in enumerate(repeats):
                turns = [range(len(results))]
                measurements.append(
                    Measurement(cell, arm, repeat, dict(enumerate(results)), turns, complete=True)
                )
    return build_report(BenchRun([SERVER], [], BenchSettings(**options), ARMS, measurements, complete=True))


def sweep(latencies, repeats=1, noise=0.0, **options):
    """A report with one request in each measurement. `latencies` has each arm's, for each stream count."""
    rng = random.Random(0)

    def measure(latency):
        return [[result(latency * rng.lognormvariate(0, noise))] for _ in range(repeats)]

    results_by_load = {Streams(streams): list(map(measure, by_arm)) for streams, by_arm in latencies.items()}
    return report_of(results_by_load, **options)


def test_figures_pool_the_repeats_and_keep_their_range():
    bypass, block = report_of({Streams(1): [[[result(6)], [result(8)]], [[result(3)], [result(2)]]]}).rows
    assert bypass.tokens_per_second == Figure(value=3, low=21 / 8, high=3.5)
    assert bypass.decode_tokens_per_second.value == pytest.approx(40 / 12)
    assert (bypass.latency_median.value, bypass.latency_p95.value) == pytest.approx((7, 7.9))
    assert (block.speedup.value, block.speedup.low, block.speedup.high) == pytest.approx((14 / 5, 2, 4))
    assert block.decode_speedup.value == pytest.approx(4)
    assert format_figure(bypass.tokens_per_second) == "3.00 ±15%"


def test_a_failure_enters_no_figure_and_voids_its_comparison():
    whole = [result(7), result(7, started=7)]
    broken = [result(100, error="timed out"), result(3, started=100)]
    block = report_of({Streams(1): [[whole], [broken]]}).rows[1]
    assert (block.tokens_per_second.value, block.latency_mean.value, block.failed) == (7, 3, 1)
    assert block.speedup is None


def test_a_swing_is_judged_on_mean_latency():
    block = report_of({Swing((1, 2)): [[[result(6), result(6)]], [[result(2), result(6)]]]}).rows[1]
    assert block.speedup.value == 1.5


@pytest.mark.parametrize(
    ("bypass_latency", "repeats", "outcome"),
    [
        (16, 8, "worth running"),
        (11, 8, "not worth running"),
        (13, 8, "not enough data"),
        (30, 2, "not enough data"),
    ],
)
def test_the_verdict_is_the_policys_and_needs_an_interval_clear_of_1_3(bypass_latency, repeats, outcome):
    report = sweep({1: (bypass_latency, 3, 3, 10), 8: (10, 12, 14, 10)}, repeats, noise=0.05)
    assert report.cell_verdicts[0].outcome == outcome
    (verdict,) = report.verdicts
    assert (verdict.arm, verdict.load) == ("auto", Streams(1))
    assert verdict.worth_running == (outcome == "worth running")
    assert verdict.pays_at == ([Streams(1)] if verdict.worth_running else [])
    assert (Streams(1) in verdict.unsettled_at) == (outcome == "not enough data")


def test_an_open_verdict_says_how_much_more_it_takes_and_that_is_enough():
    latencies = {1: (14.5, 10, 10, 10)}
    report = sweep(latencies, repeats=4, noise=0.1)
    more = report.cell_verdicts[0].more_repeats
    assert f"takes about {more} more repeat" in list_conclusions(report)[0]
    assert sweep(latencies, repeats=4 * (4 + more), noise=0.1).cell_verdicts[0].outcome == "worth running"


BEATS_AUTO = {1: (10, 6, 4, 5), 2: (10, 6, 8, 6), 4: (10, 8, 12, 8), 8: (10, 12, 14, 10)}


def test_a_table_is_suggested_where_it_beats_the_policy():
    report = sweep(BEATS_AUTO, repeats=8, noise=0.01)
    table = [{"max_depth": 1, "block_size": 8}, {"max_depth": 4, "block_size": 3}]
    assert yaml.safe_load(format_policy_yaml(report)) == {"user_config": {"policy": "table", "table": table}}
    assert [(gain.load, gain.arm) for gain in report.gains] == [(Streams(1), "block 8")]
    useless = sweep({1: (5, 6, 7, 6), 2: (5, 6, 7, 5)}, repeats=8, noise=0.01)
    assert yaml.safe_load(format_policy_yaml(useless)) == {"user_config": {"policy": "off"}}


@pytest.mark.parametrize(
    ("latencies", "repeats"),
    [
        pytest.param(BEATS_AUTO, 2, id="too few turns"),
        pytest.param(BEATS_AUTO | {1: (10, 6, 5, 5)}, 8, id="no gain"),
        pytest.param(BEATS_AUTO | {4: (10, 8, 12, 7)}, 8, id="a loss at one load"),
        pytest.param({streams: BEATS_AUTO[streams] for streams in (1, 2, 4)}, 8, id="drafting still pays"),
        pytest.param({streams: BEATS_AUTO[streams] for streams in (1, 8)}, 8, id="a gap"),
        pytest.param({2: BEATS_AUTO[1], 4: BEATS_AUTO[8]}, 8, id="no single stream"),
    ],
)
def test_no_table_is_suggested_that_was_not_shown_to_be_better(latencies, repeats):
    assert sweep(latencies, repeats, noise=0.01).policy_table is None


def test_capacity_is_the_highest_load_within_the_goal():
    report = sweep({1: (3, 2, 5), 4: (5, 4, 6), 8: (6, 7, 8)}, latency_goal=4)
    assert [entry.load for entry in report.capacity] == [Streams(1), Streams(4), None]


@seeded
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 10))))
def test_busy_time_is_the_seconds_with_something_in_flight(spans):
    seconds = {second for start, length in spans for second in range(start, start + length)}
    assert busy_time(RequestResult(started=start, latency=length) for start, length in spans) == len(seconds)


@seeded
@given(st.floats(0, 0.99), st.integers(1, 16))
def test_the_formula_and_its_estimate_of_acceptance_agree(a, k):
    assert expected_tokens_per_step(a, k) == pytest.approx((1 - a ** (k + 1)) / (1 - a))
    accepted = [round(1e9 * a ** (position + 1)) for position in range(k)]
    assert per_token_acceptance([10**9] * k, accepted) == pytest.approx(a, abs=1e-6)


def test_pass_times_are_interpolated_and_extrapolated():
    curve = [(1, 0.2), (4, 0.2), (8, 0.4)]
    assert [pass_time(curve, tokens) for tokens in (1, 3, 6, 16)] == pytest.approx([0.2, 0.2, 0.3, 0.8])
    assert pass_time([(1, 0.3), (2, 0.2)], 64) == 0.2
    assert predicted_speedup(Costs(verify=curve), acceptance=1, block_size=3, streams=2) == pytest.approx(2)
    assert predicted_speedup(Costs(), acceptance=1, block_size=3, streams=2) is None


def test_a_report_from_release_0_1_0_survives_a_round_trip():
    stored = (Path(__file__).with_name("samples") / "bench_report.json").read_text()
    assert_opens_whole(BenchReport.model_validate_json(stored), stored)
