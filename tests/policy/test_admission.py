import math
from contextlib import ExitStack

import pytest

from leadout.policy.admission import Arrival, Forecast, Policy, Row
from leadout.policy.routing import LoadTable, Losses

TABLE = [Row(1, 12), Row(4, 3)]
OUTLOOK = Forecast(block_sizes=(5, 2), savings=(0.05, 0.02), catch_up=0.002, acceptance=0.8)


@pytest.mark.parametrize(
    ("name", "arrival", "size", "reason"),
    [
        ("table", Arrival(1, 10, 10), 8, "queue depth 1"),
        ("table", Arrival(4, 10, 10), 3, "queue depth 4"),
        ("table", Arrival(5, 10, 10), 0, "beyond the table"),
        ("fixed", Arrival(99, 10, 10), 8, "policy fixed"),
        ("off", Arrival(1, 10, 10), 0, "policy off"),
        ("off", Arrival(1, 10, 10, override=20), 8, "set by the request"),
        ("auto", Arrival(1, 10, 10, override=0), 0, "set by the request"),
        ("auto", Arrival(2, 100, 32, forecast=OUTLOOK), 2, "queue depth 2"),
        ("auto", Arrival(3, 100, 32, forecast=OUTLOOK), 0, "only up to depth 2"),
        ("auto", Arrival(1, 1000, 32, forecast=OUTLOOK), 0, "too short to repay"),
        ("auto", Arrival(1, 10, 32, forecast=Forecast((), (), 0.002, 0.04)), 0, "at 4% acceptance"),
    ],
)
def test_decisions(name, arrival, size, reason):
    decision = Policy(name, 8, TABLE).decide(arrival)
    assert decision.block_size == size
    assert reason in decision.reason
    assert decision.revisable == (name == "auto" and arrival.override is None)


def test_depth_outranks_a_cached_prefix():
    ledger, prompt = LoadTable(), [1] * 40

    def send(stack, name, tokens):
        stack.enter_context(ledger.open(name, tokens, ""))
        best = ledger.rank(name, "xy")[0]
        ledger.settle(name, best)
        return best

    with ExitStack() as stack:
        assert [send(stack, "a", [2] * 40), send(stack, "b", prompt)] == ["x", "y"]
    with ExitStack() as stack:
        assert [send(stack, name, prompt) for name in "cde"] == ["y", "x", "x"]


def test_a_request_that_left_while_being_routed_is_not_counted():
    ledger = LoadTable()
    with ledger.open("gone", [1], ""):
        ledger.rank("gone", "x")
    ledger.rank("gone", "x")
    with ledger.open("next", [1], ""):
        assert ledger.rank("next", "xy") == ["x", "y"]


def test_other_routers_requests_and_failures_count_against_a_target():
    ledger = LoadTable()
    with ledger.open("a", [1], ""):
        assert ledger.rank("a", "xyz", {"x": math.inf, "y": 2}) == ["z", "y", "x"]


@pytest.mark.parametrize(
    ("lost_at", "guilty"),
    [([0, 0], False), ([0, 0, 0], True), ([5, 5, 9, 9], False), ([1, 2, 3, 4, 5], True)],
)
def test_a_request_is_blamed_after_three_losses_at_one_point_or_five_in_all(lost_at, guilty):
    losses = Losses()
    for tokens in lost_at:
        assert not losses.guilty
        losses.note(tokens)
        assert losses.suspect == (losses.total > 1)
    assert losses.guilty == guilty


def test_min_block_size_binds_the_table_but_not_a_request():
    policy = Policy("table", 8, TABLE, smallest_block=4)
    assert [policy.decide(Arrival(2, 10, 10, override)).block_size for override in (None, 2)] == [0, 2]
