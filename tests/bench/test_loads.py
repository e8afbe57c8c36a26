import asyncio
from itertools import pairwise
from statistics import fmean, stdev

import pytest

from leadout.tools.bench.loads import Poisson, Streams, Swing


def peak_company(load, count):
    """For each request, how many were in flight just after it began."""
    flying, seen = set(), {}

    async def send(index):
        flying.add(index)
        await asyncio.sleep(0)
        seen[index] = len(flying)
        await asyncio.sleep(0)
        flying.remove(index)

    asyncio.run(load.drive(send, count, seed=0))
    return [seen[index] for index in range(count)]


def test_streams_hold_their_concurrency():
    assert peak_company(Streams(3), 7) == [3] * 6 + [1]


def test_a_swing_goes_through_its_phases():
    swing = Swing((1, 4, 1))
    assert peak_company(swing, swing.request_count(None, 1)) == [1] * 4 + [4] * 4 + [1] * 4


def test_arrivals_are_seeded_and_exponentially_spaced():
    arrivals = Poisson(4).arrivals(2000, seed=1)
    assert arrivals == Poisson(4).arrivals(2000, seed=1) != Poisson(4).arrivals(2000, seed=2)
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((1 / 4, 1 / 4), rel=0.1)


@pytest.mark.timeout(30)
def test_arrivals_do_not_wait_for_replies():
    async def drive():
        everyone = asyncio.Barrier(5)
        await Poisson(1000).drive(lambda index: everyone.wait(), 5, seed=0)

    asyncio.run(drive())
