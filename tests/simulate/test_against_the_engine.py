"""The simulator takes many steps at a time. The real engine takes each, here on stand-ins for models."""

from dataclasses import dataclass, field
from itertools import islice

import pytest

from benchmarks.stand_ins import StandIn, stand_in_engine
from leadout.engine.request import Request, Sampling
from leadout.policy.admission import Arrival
from leadout.policy.costs import CostCurve
from leadout.tools.simulate.profile import H100_ESTIMATE, CostProfile
from leadout.tools.simulate.simulation import Simulation
from leadout.tools.simulate.trace import TraceRequest, generate_trace

CPU = CostProfile(
    verify=[(1, 0.2), (6, 0.21), (8, 0.3), (16, 0.5), (32, 0.95)],
    draft=[(1, 0.02), (8, 0.03), (32, 0.09)],
    acceptance=[0.75],
    kv_tokens=65536,
)
GPU = H100_ESTIMATE.model_copy(update={"verify_per_attended": 0, "draft_per_attended": 0, "draft_delay": 0})


class SimulatedClock:
    def __init__(self):
        self.seconds = 0.0

    def now(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds


def cost_curve(points):
    return CostCurve([tokens for tokens, _ in points], [seconds for _, seconds in points])


@dataclass
class ProfiledStandIn(StandIn):
    """A stand-in model whose profile run reports the points of a cost profile."""

    points: list = field(default_factory=list)

    def measure_costs(self):
        return cost_curve(self.points)


def stand_in_model(points, acceptance, clock):
    return ProfiledStandIn(
        cost_curve(points).seconds, clock.sleep, clock.now, lambda seed: acceptance, points=points
    )


def seconds_on_the_engine(system, requests, streams):
    """The simulated time that the real engine takes for the requests, with `streams` of them in flight."""
    clock = SimulatedClock()
    profile = system.profile
    target = stand_in_model(profile.verify, 1.0, clock)
    draft_model = stand_in_model(profile.draft, profile.acceptance[0], clock)
    engine = stand_in_engine(system.settings, target, draft_model)
    pending = enumerate(requests)
    while True:
        for seed, (_, prompt_tokens, reply_tokens) in islice(pending, streams - engine.scheduler.depth):
            prompt = list(range(prompt_tokens))
            request = Request(prompt, reply_tokens, Sampling(0, 0, 1, seed), cache_salt=str(seed))
            arrival = Arrival(
                engine.scheduler.depth + 1, prompt_tokens, reply_tokens, None, engine.forecast()
            )
            engine.add(request.with_decision(system.policy.decide(arrival)))
        if not engine.scheduler.depth:
            return clock.now()
        engine.step()


def sample_requests(count):
    typical = TraceRequest(0, prompt_tokens=100, reply_tokens=60)
    return generate_trace("steady", 1, 1000, typical, max_length=1000, seed=0)[:count]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(("block_size", "margin"), [(0, 0.05), (4, 0.05), (None, 0.1)])
@pytest.mark.parametrize(
    ("profile", "streams"), [(CPU, 2), slow(CPU, 1), slow(GPU, 8), slow(CPU, 8), slow(GPU, 1), slow(GPU, 64)]
)
def test_throughput_is_close_to_the_engines(system, profile, streams, block_size, margin):
    """`auto` has the wider margin, since the simulator knows the acceptance that the engine has to learn."""
    simulated = system(profile, speculative_config={"placement": "inline"})
    if block_size is not None:
        simulated = simulated.with_block_size(block_size)
    requests = sample_requests(max(4 * streams, 16))
    predicted = Simulation(simulated, requests).run(streams).now
    assert predicted == pytest.approx(seconds_on_the_engine(simulated, requests, streams), rel=margin)


@pytest.mark.parametrize("streams", [4, slow(8), slow(32)])
def test_auto_keeps_up_with_a_good_block_size_where_verifying_is_nearly_free(system, streams):
    requests = sample_requests(4 * streams)
    auto_seconds = seconds_on_the_engine(system(GPU), requests, streams)
    fixed_seconds = seconds_on_the_engine(system(GPU).with_block_size(4), requests, streams)
    assert fixed_seconds / auto_seconds >= 0.95
