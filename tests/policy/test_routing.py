import math
from contextlib import ExitStack

import pytest

from leadout.policy.routing import CoolDowns, FailureHistory, LoadTable


def test_depth_outranks_a_cached_prefix():
    table = LoadTable()
    prompt = [1] * 40

    def send(stack, request_id, tokens):
        stack.enter_context(table.open(request_id, tokens, ""))
        best = table.rank(request_id, "xy")[0]
        table.assign(request_id, best)
        return best

    with ExitStack() as stack:
        assert [send(stack, "a", [2] * 40), send(stack, "b", prompt)] == ["x", "y"]
    with ExitStack() as stack:
        assert [send(stack, request_id, prompt) for request_id in "cde"] == ["y", "x", "x"]


def test_a_request_that_left_while_being_routed_is_not_counted():
    table = LoadTable()
    with table.open("gone", [1], ""):
        table.rank("gone", "x")
    table.rank("gone", "x")
    with table.open("next", [1], ""):
        assert table.rank("next", "xy") == ["x", "y"]


def test_extra_load_counts_against_a_target():
    table = LoadTable()
    with table.open("a", [1], ""):
        assert table.rank("a", "xyz", {"x": math.inf, "y": 2}) == ["z", "y", "x"]


def test_each_cool_down_runs_from_its_own_start():
    cool_downs = CoolDowns(60)
    cool_downs.start("x", now=0)
    cool_downs.start("y", now=30)
    assert [cool_downs.is_active(target, now=59) for target in "xyz"] == [True, True, False]
    assert [cool_downs.is_active(target, now=60) for target in "xyz"] == [False, True, False]


@pytest.mark.parametrize(
    ("lost_at", "is_poison"),
    [([0, 0], False), ([0, 0, 0], True), ([5, 5, 9, 9], False), ([1, 2, 3, 4, 5], True)],
)
def test_a_request_is_poison_after_three_failures_at_one_token_or_five_in_all(lost_at, is_poison):
    failures = FailureHistory()
    for num_tokens in lost_at:
        assert not failures.is_poison
        failures.record(num_tokens)
        assert failures.quarantined == (failures.total > 1)
    assert failures.is_poison == is_poison
