"""The real planner on hardware that it was not told about, replaying the default pair's acceptance."""

import math
import random

import pytest

from benchmarks.replay import CPU, GPU, Case, scripts_for
from benchmarks.replay_auto import AutoServer
from benchmarks.replay_server import FixedServer
from leadout.policy.account import PROBE_TIME_SHARE, Account
from leadout.policy.allocation import StepModel
from leadout.policy.costs import CostCurve
from leadout.policy.request_view import RequestView

slow = pytest.mark.slow


def changed(hardware, factor):
    """The hardware with each pass of both models taking `factor(now)` times as long."""

    def scaled(pass_time):
        return lambda now, *shape: factor(now) * pass_time(now, *shape)

    return hardware._replace(target=scaled(hardware.target), drafter=scaled(hardware.drafter))


def with_target(hardware, seconds_for):
    return hardware._replace(target=lambda now, tokens, _, kv_tokens: seconds_for(tokens) + 1e-7 * kv_tokens)


def noisy():
    generator = random.Random(0)
    return changed(
        CPU, lambda now: generator.lognormvariate(0, 0.2) * (4 if generator.random() < 0.02 else 1)
    )


def busy_at_start():
    generator = random.Random(1)
    return changed(CPU, lambda now: generator.uniform(1, 3) if now < 20 else 1)


WORLDS = {
    "tiles": lambda: with_target(CPU, lambda tokens: 0.11 * math.ceil(tokens / 6)),
    "no free rows": lambda: with_target(CPU, lambda tokens: 0.03 + 0.05 * tokens),
    "experts": lambda: with_target(GPU, lambda tokens: 0.002 + max(0.03 * (1 - 0.94**tokens), 1e-4 * tokens)),
    "slow hop": lambda: GPU._replace(hop_s=0.03),
    "noise": noisy,
    "drift": lambda: changed(CPU, lambda now: 1.5 + 0.5 * math.sin(now / 3)),
    "busy at start": busy_at_start,
}


def ratios(world, scripts, streams):
    """The speed of `auto` over bypass, and over the best fixed size."""
    auto = AutoServer(world())
    started_at = auto.now
    auto_s = auto.serve(scripts, streams)
    fixed_s = []
    for size in 0, 1, 2, 3, 5, 8:
        fixed = FixedServer(world(), size)
        fixed.now = started_at
        fixed_s.append(fixed.serve(scripts, streams))
    return fixed_s[0] / auto_s, min(fixed_s) / auto_s


@pytest.mark.parametrize("streams", [pytest.param(1, marks=slow), 4])
@pytest.mark.parametrize("world", WORLDS)
def test_auto_keeps_up_whatever_the_shape_of_the_costs(world, streams):
    over_bypass, over_best = ratios(WORLDS[world], scripts_for(Case(), 40, 100, 40), streams)
    assert over_bypass >= 0.98
    assert over_best >= 0.95


@pytest.mark.parametrize("world", WORLDS)
def test_a_useless_drafter_costs_little_in_any_of_them(world):
    over_bypass, _ = ratios(WORLDS[world], scripts_for(Case(is_useless=True), 40, 100, 40), 2)
    assert over_bypass >= 0.98


@pytest.mark.parametrize(("context", "pays"), [(100, False), (30_000, True)])
def test_in_a_large_batch_draft_tokens_pay_by_sharing_the_read_of_a_long_context(context, pays):
    server = AutoServer(CPU)
    kv_tokens = 64 * context
    step = StepModel(server.profile(CPU.target), server.profile(CPU.drafter), 0.0, 64, kv_tokens, kv_tokens)
    views = [RequestView(8, context, lag=1, generated=10, left=500)] * 64
    assert all(server.speculator.planner.plan(views, step, step, stops_early=False).draft_sizes) == pays


def test_the_account_stops_a_planner_whose_costs_are_wrong_and_never_corrected(monkeypatch):
    """It believes that drafting is free. Only the account sees the time that steps really take."""
    monkeypatch.setattr(CostCurve, "observe", lambda *_: None)
    monkeypatch.setattr("leadout.policy.costs.Delay.observe", lambda *_: None)
    scripts = scripts_for(Case(), 40, 100, 40)
    slow_hop = GPU._replace(hop_s=0.1)
    assert FixedServer(slow_hop, 0).serve(scripts, 1) / AutoServer(slow_hop).serve(scripts, 1) >= 0.99


def test_the_planner_s_own_time_is_charged_to_it():
    scripts = scripts_for(Case(is_useless=True), 40, 100, 40)
    slow_host = GPU._replace(planning_s=2e-3)
    assert FixedServer(slow_host, 0).serve(scripts, 1) / AutoServer(slow_host).serve(scripts, 1) >= 0.99


@pytest.mark.parametrize("seed", range(5))
def test_whatever_the_losses_the_account_keeps_them_to_its_share_of_the_time(seed):
    generator = random.Random(seed)
    account = Account()
    total_s = 0.0
    lost_s = 0.0
    for _ in range(20_000):
        loss_s = 0.0 if account.is_backed_off else generator.uniform(-1, 2)
        account.note_step(1 + loss_s, 1.0, -loss_s, progress=0.01)
        total_s += 1 + loss_s
        lost_s += loss_s
    assert 0 < lost_s <= PROBE_TIME_SHARE * total_s + 10


@pytest.mark.parametrize("block_size", [0, 3])
@pytest.mark.parametrize("cache_tokens", [math.inf, 1200])
def test_the_quick_server_takes_the_time_that_the_real_speculator_does(block_size, cache_tokens):
    scripts = scripts_for(Case(), 100, 100, 30)
    quick_s = FixedServer(GPU, block_size, cache_tokens).serve(scripts, 8)
    real_s = AutoServer(GPU, cache_tokens, block_size).serve(scripts, 8)
    assert quick_s == pytest.approx(real_s, rel=0.025)
