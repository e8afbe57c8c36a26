from collections import Counter

import pytest

from leadout.policy.routing import (
    CoolDowns,
    FailureHistory,
    PrefixIndex,
    PrefixMatch,
    QueueLoad,
    prefix_hashes,
    routing_cost,
)


def index_of(*prompts):
    index = PrefixIndex()
    for prompt in prompts:
        index.record(prefix_hashes(prompt, ""))
    return index


def test_a_conversation_matches_all_its_history_but_not_under_another_salt():
    index = index_of(range(200), range(400), range(650))
    assert index.match(prefix_hashes(range(900), "")) == (640, 640 + 256)
    assert index.match(prefix_hashes(range(900), "salt")) == (0, 0)
    assert index.match(prefix_hashes(range(1, 900), "")) == (0, 0)


def test_an_index_forgets_the_ends_of_its_oldest_prompts_first():
    index = PrefixIndex()
    index.resize(cache_tokens=640)
    old, new = prefix_hashes([1] * 640, ""), prefix_hashes([2] * 256, "")
    index.record(old)
    index.record(new)
    assert (index.match(old).num_tokens, index.match(new).num_tokens) == (384, 256)


@pytest.mark.parametrize(
    ("load", "cached", "stays"),
    [((3, 0), 2000, True), ((3, 0), 64, False), ((40, 0), 2000, False), ((1, 15_000), 2000, False)],
)
def test_the_prefill_saved_is_weighed_against_the_wait(load, cached, stays):
    at_home = routing_cost(QueueLoad(*load), PrefixMatch(cached, cached), max_tokens=4096)
    assert (at_home < routing_cost(QueueLoad(), PrefixMatch(), max_tokens=4096)) == stays


@pytest.mark.parametrize("own_length", [0, 100])
def test_a_long_prefix_that_all_share_does_not_draw_them_to_one_target(own_length):
    indexes = [PrefixIndex() for _ in range(4)]
    depths = Counter()
    for conversation in range(32):
        prefixes = prefix_hashes([0] * 4000 + [conversation + 1] * own_length, "")
        costs = [routing_cost(QueueLoad(depths[index]), index.match(prefixes), 4096) for index in indexes]
        best = indexes[costs.index(min(costs))]
        best.record(prefixes)
        depths[best] += 1
    assert max(depths.values()) <= 1.5 * 8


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
