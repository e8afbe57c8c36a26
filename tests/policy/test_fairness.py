from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.policy.fairness import client_weight, has_room, share_among_prompts, share_tokens


def fill(places, client, capacity):
    """Send a client's requests until one is refused."""
    while has_room(places, client, capacity):
        places[client] += 1


def test_a_full_queue_refuses_only_those_over_their_share():
    places = Counter()
    for client in "abc":
        fill(places, client, 12)
    assert places == {"a": 12, "b": 6, "c": 4}


def test_many_clients_with_one_request_each_do_not_stretch_the_queue():
    places = Counter()
    for client in range(100):
        if has_room(places, client, 12):
            places[client] += 1
    assert places.total() == 12


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(-20, 20)), max_size=6), st.integers(0, 500))
def test_tokens_are_shared_by_weight_and_none_is_wasted(parties, num_tokens):
    wanted = [count for count, _ in parties]
    weights = [client_weight(priority) for _, priority in parties]
    shares = share_tokens(wanted, weights, num_tokens)
    assert sum(shares) == min(num_tokens, sum(wanted))
    for share, count, weight in zip(shares, wanted, weights, strict=True):
        assert min(count, num_tokens * weight / sum(weights)) - len(parties) / 2 <= share <= count


@pytest.mark.parametrize(
    ("wanted", "shares"),
    [([90, 50], [90, 10]), ([5000, 10], [90, 10]), ([5000, 500], [25, 75]), ([5000, 500, 10], [25, 65, 10])],
)
def test_a_clients_short_prompts_go_first_but_its_oldest_keeps_a_quarter(wanted, shares):
    assert share_among_prompts(wanted, 100, short_prompt=128) == shares
