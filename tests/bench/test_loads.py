import asyncio
from itertools import pairwise
from statistics import fmean, stdev

import pytest

from leadout.tools.bench.loads import Poisson, Streams, Swing, split_into_turns


def concurrency_by_request(load, count):
    """For each request, how many were in flight just after it began."""
    in_flight = set()
    concurrency = {}

    async def send(index):
        in_flight.add(index)
        await asyncio.sleep(0)
        concurrency[index] = len(in_flight)
        await asyncio.sleep(0)
        in_flight.remove(index)

    asyncio.run(load.drive(send, count, seed=0))
    return [concurrency[index] for index in range(count)]


def test_streams_hold_their_concurrency():
    assert concurrency_by_request(Streams(3), 7) == [3] * 6 + [1]


def test_a_swing_goes_through_its_phases():
    swing = Swing((1, 4, 1))
    assert concurrency_by_request(swing, swing.request_count(None, 1)) == [1] * 4 + [4] * 4 + [1] * 4


def test_arrivals_are_seeded_and_exponentially_spaced():
    arrivals = Poisson(4).arrival_times(2000, seed=1)
    assert arrivals == Poisson(4).arrival_times(2000, seed=1) != Poisson(4).arrival_times(2000, seed=2)
    gaps = [later - earlier for earlier, later in pairwise(arrivals)]
    assert (fmean(gaps), stdev(gaps)) == pytest.approx((1 / 4, 1 / 4), rel=0.1)


@pytest.mark.timeout(30)
def test_arrivals_do_not_wait_for_replies():
    all_in_flight = asyncio.Barrier(5)
    finished = []

    async def send(index):
        await all_in_flight.wait()
        finished.append(index)

    asyncio.run(Poisson(1000).drive(send, 5, seed=0))
    assert sorted(finished) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("load", "count", "sizes"),
    [(Streams(1), 3, [1, 1, 1]), (Streams(4), 31, [31]), (Streams(2), 17, [8, 9]), (Poisson(1), 40, [40])],
)
def test_a_measurement_is_cut_into_turns_that_keep_its_load(load, count, sizes):
    turns = split_into_turns(load, count)
    assert list(map(len, turns)) == sizes
    assert [index for turn in turns for index in turn] == list(range(count))
