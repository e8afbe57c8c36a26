"""Clients' shares of one engine. A stand-in model takes one second a step, and a real one checks the text."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from benchmarks.stand_ins import StandIn, stand_in_engine
from leadout import SamplingParams
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.waiting_queue import FLEX_AGEING_S
from leadout.policy.admission import Decision
from leadout.policy.fairness import AGEING_S, SchedulingParams
from tests.engine_runs import run_all, transcript

BUDGET = 64


class World:
    def __init__(self, places=4, pages=4096):
        self.now = 0.0
        self._seeds = count()
        model = StandIn(lambda tokens: 1.0, self._wait, lambda: self.now, pages=pages)
        settings = EngineSettings("t", max_num_seqs=places, max_num_batched_tokens=BUDGET)
        self.engine = stand_in_engine(settings, model, None)

    def add(self, client="a", prompt=4, length=1000, **scheduling):
        seed = next(self._seeds)
        tokens = [seed] * prompt if isinstance(prompt, int) else prompt
        params = SchedulingParams(client, **scheduling)
        return self.engine.add(Request(tokens, length, Sampling(0, 0, 1, seed), scheduling=params))

    def run(self, steps):
        for _ in range(steps):
            self.engine.step()

    def steps_to_first_token(self, sequence, each_step=lambda: None):
        for steps in range(1, 500):
            each_step()
            self.engine.step()
            if sequence.num_generated:
                return steps
        raise AssertionError("it starved")

    def places(self):
        return Counter(sequence.owner.client for sequence in self.engine.scheduler.running)

    def _wait(self, seconds):
        self.now += seconds


def test_a_newcomer_takes_a_place_at_once_and_the_shares_then_hold():
    world = World()
    for _ in range(40):
        world.add("greedy")
    world.run(3)
    assert world.steps_to_first_token(world.add("b")) == 1
    for _ in range(10):
        world.add("b")
    world.run(20)
    assert world.places() == {"greedy": 2, "b": 2}
    assert world.engine.scheduler.preemptions == 2


def test_a_newcomer_takes_pages_from_a_client_that_holds_them_all():
    world = World(places=8, pages=16)
    for _ in range(8):
        world.add("greedy", prompt=50, length=12)
    world.run(5)
    assert world.engine.pool.used == 16
    assert world.steps_to_first_token(world.add("b", prompt=20, length=4)) == 1


def test_a_prompt_that_waits_for_pages_holds_up_no_other_client_and_is_not_starved():
    world = World(places=8, pages=32)
    world.add("a", prompt=100, length=20)
    world.run(2)
    blocked = world.add("b", prompt=500, length=1)
    assert world.steps_to_first_token(world.add("c", length=5)) == 1
    clients = map(str, count())
    waited = world.steps_to_first_token(blocked, lambda: world.add(next(clients), length=5))
    assert waited < AGEING_S + 20


def test_each_level_of_a_clients_priority_doubles_its_share():
    world = World(places=6)
    for _ in range(10):
        world.add("ordinary")
    world.run(2)
    for _ in range(10):
        world.add("favoured", client_priority=-1)
    world.run(5)
    assert world.places() == {"ordinary": 2, "favoured": 4}


def test_clients_share_prefill_however_many_prompts_each_has():
    world = World(places=16)
    for _ in range(40):
        world.add("greedy", prompt=300)
    world.run(1)
    assert world.steps_to_first_token(world.add("b", prompt=10 * BUDGET)) <= 21


@pytest.mark.parametrize("client", ["a", "b"])
def test_a_short_prompt_is_not_held_behind_long_ones(client):
    world = World()
    for _ in range(3):
        world.add("a", prompt=15_000)
    world.run(2)
    assert world.steps_to_first_token(world.add(client, prompt=20)) == 1
    assert world.steps_to_first_token(world.add(client, prompt=200)) <= 7


def test_a_long_prompt_that_is_cached_counts_as_short():
    world = World()
    history = [-1] * 1000
    world.steps_to_first_token(world.add(prompt=history, length=1))
    world.add(prompt=2000)
    world.run(1)
    assert world.steps_to_first_token(world.add(prompt=[*history, 1, 2, 3])) == 1


def test_short_prompts_do_not_starve_a_long_one():
    world = World()
    long = world.add(prompt=10 * BUDGET)
    assert world.steps_to_first_token(long, lambda: world.add(prompt=BUDGET, length=1)) <= 42


def test_priority_orders_a_clients_own_requests_and_nobody_elses():
    world = World(places=1)
    other = world.add("b", length=2, priority=99)
    world.now += 0.1
    own = [world.add("a", length=2, priority=priority) for priority in (5, -7, 0, 5)]
    world.run(10)
    started = sorted([other, *own], key=lambda sequence: sequence.start_time)
    assert started == [other, own[1], own[2], own[0], own[3]]


@pytest.mark.parametrize(
    ("scheduling", "wait_s"),
    [({"priority": 10**18}, AGEING_S), ({"client_priority": 1}, AGEING_S), ({"flex": True}, FLEX_AGEING_S)],
)
def test_what_gives_way_is_not_starved(scheduling, wait_s):
    world = World(places=1)
    client = "a" if "priority" in scheduling else "b"
    patient = world.add(client, length=1, **scheduling)
    waited = world.steps_to_first_token(patient, lambda: world.add("a", length=1))
    assert wait_s <= waited <= wait_s + 2


def test_flex_fills_idle_places_yields_them_all_and_later_gets_one_back():
    world = World()
    for _ in range(10):
        world.add("batch", flex=True)
    world.run(2)
    assert world.places() == {"batch": 4}
    for _ in range(10):
        world.add("a")
    world.run(1)
    assert world.places() == {"a": 4}
    world.run(2 * int(FLEX_AGEING_S))
    assert world.places() == {"a": 3, "batch": 1}


def test_a_flex_prompt_that_has_a_place_is_not_starved_of_prefill():
    world = World()
    patient = world.add("batch", prompt=20 * BUDGET, flex=True)
    world.run(1)
    world.add("a", prompt=600 * BUDGET)
    assert FLEX_AGEING_S < world.steps_to_first_token(patient) <= FLEX_AGEING_S + 2 * 20


def test_outputs_carry_the_time_since_the_last_by_the_engines_clock():
    world = World()
    request = Request([1], 3, Sampling(0, 0, 1, 0))
    outputs = run_all(world.engine, [request])[request.id]
    assert [output.timing.since_last_output_s for output in outputs] == [None, 1.0, 1.0]


@pytest.fixture(scope="module")
def crowded(target, drafter):
    speculative = SpeculativeSettings(model=drafter, num_speculative_tokens=3)
    settings = EngineSettings(
        target, max_model_len=256, max_num_seqs=3, max_num_batched_tokens=16, speculative_config=speculative
    )
    resolved = ResolvedConfig.resolve(settings.for_device("cpu"))
    return resolved, Engine.load(resolved)


@pytest.mark.parametrize("seed", range(4))
def test_no_order_changes_a_text(crowded, seed):
    resolved, engine = crowded
    rng = random.Random(seed)
    requests = []
    for index in range(10):
        prompt = [rng.randrange(30, 200) for _ in range(rng.choice([1, 6, 30, 90]))]
        params = SamplingParams(seed=index, max_tokens=rng.choice([1, 8, 16]), ignore_eos=True)
        client = "a" if index < 4 else rng.choice("abc")
        scheduling = SchedulingParams(client, ord(client) % 2, rng.randrange(3), rng.random() < 0.3)
        request = resolved.limits.build_request(prompt, params).with_decision(Decision(index % 4, "test"))
        requests.append(replace(request, scheduling=scheduling))

    preemptions = engine.scheduler.preemptions
    outputs = {request.id: [] for request in requests}
    coming = list(requests)
    while coming or engine.scheduler.depth:
        if coming:
            engine.add(coming.pop(0))
        for request_id, output in engine.step().items():
            outputs[request_id].append(output)

    assert engine.scheduler.preemptions > preemptions
    assert engine.pool.used == engine.scheduler.waiting.num_pages == 0
    for request in requests:
        alone = replace(request, id="alone", cache_salt="alone", decision=Decision(0, "test"))
        assert transcript(outputs[request.id]) == transcript(run_all(engine, [alone])["alone"])
