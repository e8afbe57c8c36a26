"""The simulator takes many steps at a time. The real engine takes each, here on stand-ins for models."""

from dataclasses import dataclass, field
from itertools import islice

import pytest

from benchmarks.stand_ins import StandIn
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.spec.draft_model import DraftModel
from leadout.policy.admission import Arrival
from leadout.policy.costs import CostCurve
from leadout.tools.simulate import trace
from leadout.tools.simulate.profile import H100_ESTIMATE, Profile
from leadout.tools.simulate.simulation import Simulation

CPU = Profile(
    verify=[(1, 0.2), (6, 0.21), (8, 0.3), (16, 0.5), (32, 0.95)],
    draft=[(1, 0.02), (8, 0.03), (32, 0.09)],
    acceptance=[0.75],
    kv_tokens=65536,
)
GPU = H100_ESTIMATE.model_copy(update={"verify_per_attended": 0, "draft_per_attended": 0, "draft_delay": 0})


@dataclass
class Timed(StandIn):
    points: list = field(default_factory=list)

    def measure_costs(self):
        return CostCurve(*map(list, zip(*self.points, strict=True)))


def seconds_on_the_engine(system, requests, streams):
    now = 0.0

    def wait(seconds):
        nonlocal now
        now += seconds

    def runner(points, accuracy):
        curve = CostCurve(*zip(*points, strict=True))
        return Timed(curve.seconds, wait, lambda: now, lambda seed: accuracy, points=points)

    profile, settings, coming = system.profile, system.settings, enumerate(requests)
    drafter = DraftModel(runner(profile.draft, profile.acceptance[0]), settings.token_budget, lambda: now)
    engine = Engine(settings, runner(profile.verify, 1.0), drafter, lambda: now)
    while True:
        for seed, (_, prompt, reply) in islice(coming, streams - engine.scheduler.depth):
            request = Request([*range(prompt)], reply, Sampling(0, 0, 1, seed), frozenset(), str(seed))
            arrival = Arrival(engine.scheduler.depth + 1, prompt, reply, None, engine.forecast())
            engine.add(request.decided(system.policy.decide(arrival)))
        if not engine.scheduler.depth:
            return now
        engine.step()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(("block", "margin"), [(0, 0.05), (4, 0.05), (None, 0.1)])
@pytest.mark.parametrize(
    ("profile", "streams"), [(CPU, 2), slow(CPU, 1), slow(GPU, 8), slow(CPU, 8), slow(GPU, 1), slow(GPU, 64)]
)
def test_throughput_is_close_to_the_engines(system, profile, streams, block, margin):
    """`auto` has the wider margin, since the simulator knows the odds that the engine has to learn."""
    system = system(profile) if block is None else system(profile).with_block(block)
    requests = trace.shaped("steady", 1, 1000, trace.Request(0, 100, 60), 1000, 0)[: max(4 * streams, 16)]
    predicted = Simulation(system, requests).run(streams).now
    assert predicted == pytest.approx(seconds_on_the_engine(system, requests, streams), rel=margin)


@pytest.mark.parametrize("streams", [4, slow(8), slow(32)])
def test_auto_keeps_up_with_a_good_block_size_where_verifying_is_nearly_free(system, streams):
    requests = trace.shaped("steady", 1, 1000, trace.Request(0, 100, 60), 1000, 0)[: 4 * streams]
    auto, fixed = (
        seconds_on_the_engine(each, requests, streams) for each in (system(GPU), system(GPU).with_block(4))
    )
    assert fixed / auto >= 0.95
