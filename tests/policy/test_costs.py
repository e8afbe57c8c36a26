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
    curve = CostCurve([2, 3, 16], [0.1, 0.15, 0.4], per_attended=1e-4, level=1.3, block_rows=block_rows)
    sizes = np.arange(40)
    assert curve.seconds_of(sizes, 7 * sizes) == pytest.approx(
        [curve.seconds(size, 7 * size) for size in sizes]
    )
    for position in 0, 1:
        expected = [curve.draft_seconds(position, size, 5) for size in sizes]
        assert curve.draft_seconds_of(np.array(position), sizes, 5) == pytest.approx(expected)
