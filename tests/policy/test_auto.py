"""The real engine and planner, on stand-in models and an injected clock."""

import logging
import random
from collections import Counter
from itertools import count, pairwise

import numpy as np
import pytest

from benchmarks.stand_ins import StandIn, stand_in_engine, standalone_drafter
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.request import Request, Sampling
from leadout.policy.admission import Arrival
from leadout.policy.allocation import Candidates, StepModel
from leadout.policy.costs import CostCurve


class World:
    """Verifying is free up to six tokens, as on a CPU."""

    def __init__(self, accuracy=0.8, remote=False, slowdown=1, **speculative):
        self.now = 0.0
        self.accuracy = accuracy
        self.slowdown = slowdown
        self.seeds = count()
        self.target = StandIn(lambda tokens: max(0.13, 0.021 * tokens), self.wait, self.clock)
        self.drafter = StandIn(self.draft_seconds, self.wait, self.clock, lambda _: self.accuracy)
        self.settings = EngineSettings(
            "t", speculative_config=SpeculativeSettings(**{"model": "d"} | speculative)
        )
        drafter = self.drafter if self.settings.speculative_config.model else None
        if remote:
            drafter = standalone_drafter(self.settings, self.drafter)
        self.engine = stand_in_engine(self.settings, self.target, drafter)

    def draft_seconds(self, tokens):
        return self.slowdown * max(0.014, 0.002 * tokens)

    def clock(self):
        return self.now

    def wait(self, seconds):
        self.now += seconds

    def add(self, length, prompt=40, block_size=None):
        seed = next(self.seeds)
        tokens = [*range(seed, seed + prompt)] if isinstance(prompt, int) else prompt
        arrival = Arrival(
            self.engine.scheduler.depth + 1, len(tokens), length, block_size, self.engine.forecast()
        )
        request = Request(
            tokens, length, Sampling(0, 0, 1, seed), decision=self.settings.policy().decide(arrival)
        )
        self.engine.add(request)
        return request

    def run(self, steps=10**9):
        """The block size of every request in every step."""
        sizes = []
        while self.engine.scheduler.depth and len(sizes) < steps:
            sizes.append([step.drafted for step in self.engine.step().values()])
        return sizes

    def time_for(self, rounds, streams, length, block_size=None):
        began = self.now
        for _ in range(rounds):
            for _ in range(streams):
                self.add(length, block_size=block_size)
            self.run()
        return self.now - began


@pytest.mark.parametrize(("streams", "size"), [(1, 5), (2, 2), (3, 1), (8, 0), (32, 0)])
def test_the_block_size_settles_at_each_depth(streams, size):
    world = World(accuracy=0.85)
    for _ in range(streams):
        world.add(5000)
    sizes = Counter(size for step in world.run(200)[50:] for size in step)
    assert sizes[size] > 0.8 * sizes.total()
    assert size or not world.drafter.passes  # bypass is real: not even a prefill


@pytest.mark.parametrize("streams", [4, 5, 6, 7])
def test_it_does_not_flap_near_the_threshold(streams):
    world = World()
    for _ in range(streams):
        world.add(5000)
    drafting = [any(step) for step in world.run(300)[50:]]
    assert sum(before != after for before, after in pairwise(drafting)) <= 12


@pytest.mark.parametrize("accuracy", [0, 0.15, 0.4, 0.7, 0.95])
@pytest.mark.parametrize("streams", [1, 2, 4, 8, 32])
def test_from_a_cold_start_it_is_never_slower_and_near_the_best_fixed_size(streams, accuracy):
    rounds = max(16 // streams, 1)
    auto = World(accuracy).time_for(rounds, streams, 32)
    fixed = [World(accuracy).time_for(rounds, streams, 32, size) for size in (0, 1, 2, 3, 5, 8)]
    assert fixed[0] / auto >= 0.97
    assert min(fixed) / auto >= 0.95


@pytest.mark.parametrize("length", [100_000, 40], ids=["within a reply", "across replies"])
def test_it_backs_off_probes_and_recovers_when_the_text_turns_predictable(length):
    world = World(accuracy=0)

    def sizes(steps):
        seen = []
        while len(seen) < steps:
            world.engine.scheduler.depth or world.add(length)
            seen += world.run(1)[0]
        return seen

    sizes(200)
    world.drafter.passes.clear()
    began, _ = world.now, sizes(1000)
    assert 0 < sum(end - start for start, end, _ in world.drafter.passes) < 0.02 * (world.now - began)
    world.accuracy = 0.9
    sizes(300)
    assert Counter(sizes(50)).most_common(1)[0][0] >= 5


def test_a_bypassed_request_resumes_when_the_crowd_leaves():
    world = World()
    for length in [30] * 15 + [5000]:
        world.add(length)
    sizes = world.run(80)
    assert not any(size for step in sizes if len(step) > 8 for size in step)
    assert min(step[0] for step in sizes[-20:]) >= 2


def test_each_request_gets_the_block_that_its_own_text_deserves():
    world = World()
    world.drafter.accuracy = lambda seed: [0.95, 0.1][seed]
    world.add(5000), world.add(5000)
    easy, hard = map(sum, zip(*world.run(200)[50:], strict=True))
    assert easy > 3 * hard


def test_the_hardest_of_a_batch_is_not_left_to_finish_alone():
    def seconds(block_size):
        world = World()
        world.drafter.accuracy = lambda seed: [0.9, 0.6, 0.75][seed % 3]
        return world.time_for(8, 3, 64, block_size)

    assert seconds(1) / seconds(None) >= 0.97


def test_a_reply_too_short_to_repay_the_drafter_never_reaches_it():
    world = World()
    assert "too short" in world.add(8, prompt=2000).decision.reason
    world.run()
    assert not world.drafter.passes
    world.add(1000, prompt=200), world.run()
    assert world.drafter.passes


def test_costs_are_kept_current():
    world = World()
    world.add(100_000)
    assert world.run(30)[-1] >= [3]
    world.slowdown = 12
    assert sum(size for (size,) in world.run(100)[50:]) < 10
    world.slowdown = 1
    assert world.run(1000)[-1] >= [3]


@pytest.mark.parametrize("copy_first", [True, False])
def test_a_long_match_is_copied_in_place_of_drafting(copy_first):
    world = World(accuracy=0.6, copy_first=copy_first)
    world.target.token = lambda seed, position: position % 100
    world.drafter.token = lambda seed, position: position % 100 + (position % 3 == 0)
    world.add(300, prompt=[position % 100 for position in range(120)])
    steps = len(world.run())
    assert (steps < 60, not world.drafter.passes) == (copy_first, copy_first)


def test_no_block_is_smaller_than_min_block_size():
    world = World(accuracy=0.7, min_block_size=3)
    for length in 100, 200, 400:
        world.add(length)
    sizes = {size for step in world.run() for size in step}
    assert 0 in sizes and min(sizes - {0}) >= 3


@pytest.mark.parametrize(("accuracy", "warned"), [(0, True), (0.8, False)])
@pytest.mark.slow
def test_a_drafter_that_does_not_pay_for_long_is_reported(caplog, accuracy, warned):
    world = World(accuracy)
    with caplog.at_level(logging.WARNING):
        while world.now < 700:
            world.time_for(1, 1, 500)
    assert ("has not paid for itself" in caplog.text) == warned


def test_a_drafter_kept_busy_by_others_is_left_alone_until_it_is_free():
    world = World(remote=True)
    drafter = world.engine.speculator.drafter.client
    propose, queue = drafter.propose, [1.0]
    drafter.propose = lambda requests: world.wait(queue[0]) or propose(requests)
    world.add(100_000)
    assert sum(size for (size,) in world.run(100)[50:]) < 10
    queue[0] = 0
    assert world.run(1500)[-1] >= [3]


def test_ngram_finds_a_distant_passage_even_after_unpredictable_text():
    world = World(method="ngram", model=None, prompt_lookup_min=1, prompt_lookup_max=4)
    world.target.token = lambda seed, position: random.Random(position).randrange(9)
    world.add(300), world.run()
    world.target.token = lambda seed, position: position % 200
    world.add(200, prompt=[*range(200), *range(5)])
    assert len(world.run()) < 50


def test_long_prompts_do_not_make_a_useless_drafter_or_brief_replies_costly():
    def seconds(accuracy, prompt, max_tokens, steps, block_size):
        world = World(accuracy)
        for _ in range(8):
            request = world.add(max_tokens, prompt, block_size)
            generated = 0
            while generated < steps:
                generated += sum(len(step.tokens) for step in world.engine.step().values())
            world.engine.remove(request.id)
        return world.now

    for case in (0, 600, 32, 32), (0.8, 1000, 4000, 6):
        assert seconds(*case, block_size=0) / seconds(*case, block_size=None) >= 0.97


def test_a_block_that_is_one_pass_is_paid_for_once():
    verify = CostCurve([1, 64], [1.0, 1.0])
    candidates = Candidates(np.full((1, 7), 0.6), np.array([100]), np.array([True]), np.ones(1))
    by_token, at_once = (CostCurve([1, 64], [0.3, 0.3], block_rows=rows) for rows in (0, 8))
    assert StepModel(verify, by_token, 0.0, 1, 0).allocate(candidates).sizes == [1]
    sizes, rate = StepModel(verify, at_once, 0.0, 1, 0).allocate(candidates)
    assert sizes == [7] and rate == pytest.approx(sum(0.6**at for at in range(8)) / 1.3)
    costs = StepModel(verify, at_once, 0.0, 1, 0).token_costs(candidates, peers=1, price=1.0)
    assert costs[0] == pytest.approx([0.3, 0, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(("drafter_slowdown", "longest_ratio"), [(1, 1.2), (10, 1.3)])
def test_a_long_prompt_reaches_the_drafter_in_chunks_beside_the_targets(drafter_slowdown, longest_ratio):
    def longest_step(block_size):
        world = World(slowdown=drafter_slowdown)
        world.add(5000, block_size=0)
        world.engine.step()
        world.add(20, prompt=4000, block_size=block_size)
        ends = [world.now]
        while world.engine.scheduler.depth > 1:
            world.engine.step()
            ends.append(world.now)
        assert not block_size or sum(tokens for _, _, tokens in world.drafter.passes) > 4000
        return max(end - start for start, end in pairwise(ends))

    assert longest_step(4) <= longest_ratio * longest_step(0)


def test_a_request_that_starts_to_draft_late_catches_up_in_chunks():
    world = World()
    for _ in range(15):
        world.add(60)
    world.add(100_000, prompt=600)
    sizes = world.run(200)
    assert sizes[-1] >= [3]
    assert max(tokens for _, _, tokens in world.drafter.passes) <= world.settings.token_budget + 1


@pytest.mark.parametrize("block_size", [None, 4])
def test_with_ngram_the_acceptance_that_is_shown_is_the_measured_one(block_size):
    world = World(method="ngram", model=None)
    world.target.token = lambda seed, position: position % 50
    world.add(200, prompt=[position % 50 for position in range(60)], block_size=block_size)
    world.run()
    assert world.engine.speculator.planner.typical_acceptance()[0] > 0.95


def test_a_hard_request_gets_its_rows_in_the_passes_that_run_anyway():
    step = StepModel(CostCurve([1, 64], [1.0, 1.0]), CostCurve([1, 64], [0.2, 0.2]), 0.0, 2, 0)
    probabilities = np.array([[0.85] * 8, [0.5] * 8])
    easy, hard = step.allocate(Candidates(probabilities, np.zeros(2), np.ones(2, bool), np.ones(2))).sizes
    assert easy == hard > 1
