import random

import numpy as np
import pytest

from leadout.policy.allocation import Candidates, StepModel
from leadout.policy.costs import CostCurve


def test_a_size_that_is_slow_the_first_time_does_not_end_the_curve():
    compiled = set()

    def time_pass(tokens, cached):
        first = tokens not in compiled
        compiled.add(tokens)
        return max(0.01, tokens / 25_600) + (tokens == 32 and first)

    assert CostCurve.measure(time_pass, 2048).sizes[-1] == 512


def with_experts(experts, chosen):
    """A pass reads each expert that one of its tokens chose, until arithmetic takes longer than that."""

    def time_pass(tokens, cached):
        touched = 1 - (1 - chosen / experts) ** tokens
        return 0.0001 + max(0.1 * touched, tokens / 5000)

    return time_pass


@pytest.mark.parametrize(("experts", "chosen"), [(32, 4), (128, 4), (256, 8), (512, 10)])
def test_a_curve_that_experts_make_steep_at_first_is_timed_until_arithmetic_is_the_limit(experts, chosen):
    curve = CostCurve.measure(time_pass := with_experts(experts, chosen), 2048)
    assert curve.sizes[-1] == 1024
    for tokens in (1, 8, 24, 100, 400, 3000):
        assert curve.seconds(tokens) == pytest.approx(time_pass(tokens, 0), rel=0.05)


def test_with_experts_draft_tokens_pay_in_a_crowd_and_not_alone():
    curve = CostCurve.measure(with_experts(512, 10), 2048)

    def block_sizes(requests):
        step = StepModel(curve, CostCurve.free(), 0.0, requests, 0)
        assert not step.saturated
        none = np.zeros(requests)
        return step.allocate(Candidates(np.full((requests, 4), 0.7), none, none > 0, none + 1)).sizes

    assert block_sizes(1) == [0]
    assert min(block_sizes(64)) >= 2


@pytest.mark.parametrize("block_rows", [0, 4])
def test_arrays_of_sizes_cost_what_each_size_does(block_rows):
    curve = CostCurve([2, 3, 16], [0.1, 0.15, 0.4], 1e-4, 1.3, block_rows, per_kv_token=1e-3)
    sizes = np.arange(40)
    assert curve.seconds_of(sizes, 7 * sizes, 9) == pytest.approx(
        [curve.seconds(size, 7 * size, 9) for size in sizes]
    )
    for position in 0, 1:
        expected = [curve.draft_seconds(position, size, 5) for size in sizes]
        assert curve.draft_seconds_of(np.array(position), sizes, 5) == pytest.approx(expected)


def true_seconds(tokens, attended, kv_tokens):
    return max(0.1, 0.02 * tokens) + 1e-6 * attended + 1e-5 * kv_tokens


@pytest.mark.parametrize("sequences", [1, 16])
def test_reading_a_context_is_timed_apart_from_attending_to_it(sequences):
    def time_pass(tokens, cached):
        return true_seconds(tokens, tokens * cached, sequences * cached)

    curve = CostCurve.measure(time_pass, 2048, sequences)
    assert (curve.per_kv_token, curve.per_attended) == pytest.approx((1e-5, 1e-6))


def test_load_that_begins_after_the_sizes_are_timed_is_not_taken_for_attention():
    slowdown = 1.0

    def time_pass(tokens, cached):
        nonlocal slowdown
        if cached:
            slowdown = 3.5
        return slowdown * true_seconds(tokens, tokens * cached, cached)

    curve = CostCurve.measure(time_pass, 2048)
    assert (curve.per_kv_token, curve.per_attended) == pytest.approx((1e-5, 1e-6))


def test_two_disturbed_passes_are_not_taken_for_attention():
    slowdowns = iter([1.4, 1.6])

    def time_pass(tokens, cached):
        slowdown = next(slowdowns, 1.0) if cached else 1.0
        return slowdown * true_seconds(tokens, tokens * cached, cached)

    curve = CostCurve.measure(time_pass, 2048)
    assert (curve.per_kv_token, curve.per_attended) == pytest.approx((1e-5, 1e-6))


@pytest.mark.parametrize("seed", range(5))
def test_every_term_is_fitted_online_after_a_start_on_a_busy_machine(seed):
    generator = random.Random(seed)
    curve = CostCurve.measure(
        lambda tokens, cached: true_seconds(tokens, tokens * cached, cached) * generator.uniform(1.5, 3), 2048
    )

    def random_pass():
        sequences = generator.choice([1, 2, 4])
        tokens = sequences * generator.randint(1, 8)
        context = generator.choice([100, 2000, 30_000])
        return tokens, tokens * context, sequences * context

    for _ in range(1000):
        shape = random_pass()
        stall = 5 if generator.random() < 0.01 else 1
        curve.observe(*shape, true_seconds(*shape) * generator.gauss(1, 0.05) * stall)
    shapes = [random_pass() for _ in range(100)]
    errors = [abs(curve.seconds(*shape) / true_seconds(*shape) - 1) for shape in shapes]
    assert np.mean(errors) < 0.06


def test_a_change_of_load_leaves_the_shape_of_the_curve_alone():
    curve = CostCurve.measure(lambda tokens, cached: true_seconds(tokens, 0, 0), 0)
    for slowdown in [1] * 100 + [2] * 50:
        curve.observe(5, 0, 0, 0.1 * slowdown)
    assert curve.seconds(5) == pytest.approx(0.2, rel=0.03)
    assert curve.seconds(1) == pytest.approx(0.2, rel=0.12)
