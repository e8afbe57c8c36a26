import pytest

from leadout import cluster_store
from leadout.cluster_store import ClusterStore
from leadout.deployments.router.shared_counts import SharedCounts
from tests.fake_cluster_store import FakeInternalKV


@pytest.fixture(autouse=True)
def store(monkeypatch):
    fake = FakeInternalKV()
    monkeypatch.setattr(cluster_store, "internal_kv", fake)
    return fake


def counts(tokens):
    return {"tokens": [("tokens_total", {"model_name": "tiny"}, tokens)]}


def total(router):
    return sum(value for entry in router.read_all() for _, _, value in entry["tokens"])


def test_routers_that_come_and_go_leave_no_keys_and_lose_no_counts(store):
    alive = {"steady"}
    steady = SharedCounts("app", "steady", alive.__contains__)
    steady.publish(counts(100))
    for number in range(1, 21):
        name = f"router-{number}"
        alive.add(name)
        router = SharedCounts("app", name, alive.__contains__)
        router.publish(counts(1))
        router.publish(counts(3))
        assert total(steady) == total(router) == 100 + 3 * number
        alive.remove(name)
    assert len(store.values) == 2


def test_of_two_routers_that_start_together_only_one_continues_a_dead_ones_counts():
    SharedCounts("app", "dead", lambda name: True).publish(counts(100))
    first = SharedCounts("app", "first", lambda name: name != "dead")

    def is_alive_but_overtaken(name):
        first.publish(counts(1))
        return name != "dead"

    second = SharedCounts("app", "second", is_alive_but_overtaken)
    second.publish(counts(10))
    first.publish(counts(2))
    assert total(first) == 112


def test_an_entry_that_is_being_taken_over_is_left_alone():
    SharedCounts("app", "dead", lambda name: True).publish(counts(100))
    ClusterStore("app", "metrics locks").post("dead", "another")
    router = SharedCounts("app", "new", lambda name: False)
    router.publish(counts(1))
    assert len(router.read_all()) == 2
    assert total(router) == 101


def test_an_entry_that_names_no_owner_is_counted_and_never_taken_over():
    ClusterStore("app", "metrics").post("older version", counts(100))
    router = SharedCounts("app", "new", lambda name: False)
    router.publish(counts(1))
    assert len(router.read_all()) == 2
    assert total(router) == 101
