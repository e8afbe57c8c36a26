import pytest

from leadout.policy.admission import Arrival, Forecast, Policy, Row

TABLE = [Row(1, 12), Row(4, 3)]
FORECAST = Forecast(block_sizes=(5, 2), savings=(0.05, 0.02), catch_up=0.002, acceptance=0.8)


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
        ("auto", Arrival(2, 100, 32, forecast=FORECAST), 2, "queue depth 2"),
        ("auto", Arrival(3, 100, 32, forecast=FORECAST), 0, "only up to depth 2"),
        ("auto", Arrival(1, 1000, 32, forecast=FORECAST), 0, "too short to repay"),
        ("auto", Arrival(1, 10, 32, forecast=Forecast((), (), 0.002, 0.04)), 0, "at 4% acceptance"),
    ],
)
def test_decisions(name, arrival, size, reason):
    decision = Policy(name, 8, TABLE).decide(arrival)
    assert decision.block_size == size
    assert reason in decision.reason
    assert decision.revisable == (name == "auto" and arrival.override is None)


def test_min_block_size_binds_the_table_but_not_a_request():
    policy = Policy("table", 8, TABLE, smallest_block=4)
    assert [policy.decide(Arrival(2, 10, 10, override)).block_size for override in (None, 2)] == [0, 2]
