import random
from collections import Counter

import pytest

from leadout.deployments.drafter_choice import DrafterInfo, choose_drafter
from leadout.deployments.wire import Address

A, B, C = (Address("127.0.0.1", port, b"key") for port in (1, 2, 3))


def poll(links, addresses, rng):
    """Let all Targets choose at once, from the same loads. `links` has each one's Drafter, by its rank."""
    loads = Counter(links)
    drafters = [DrafterInfo("pair", address, loads[address]) for address in addresses]
    return [choose_drafter(drafters, link, True, rank, rng) for rank, link in enumerate(links)]


def test_targets_that_start_together_spread_evenly():
    assert poll([None] * 6, [C, A, B], random.Random(0)) == [A, B, C, A, B, C]


@pytest.mark.parametrize("others", [[], [DrafterInfo("pair", B, 0)]])
def test_a_link_is_kept_when_its_drafter_is_only_slow_to_answer(others):
    assert choose_drafter(others, A, listing_complete=False, target_rank=0, rng=random.Random(0)) == A


def test_only_the_targets_of_a_drafter_that_has_gone_move():
    rng = random.Random(0)
    assert poll([A, B, C, A, B, C], [A, B], rng) == [A, B, A, A, B, B]
    assert poll([A, B], [], rng) == [None, None]


def test_a_new_drafter_takes_its_share_and_most_links_are_kept():
    before = [A, B] * 6
    moves = []
    for seed in range(50):
        rng = random.Random(seed)
        links = before
        for _ in range(40):
            links = poll(links, [A, B, C], rng)
        assert Counter(links) == {A: 4, B: 4, C: 4}
        assert poll(links, [A, B, C], rng) == links
        moves.append(sum(old != new for old, new in zip(before, links, strict=True)))
    # Four must move. Choosing by rank alone would move eight.
    assert sum(moves) / len(moves) < 6
