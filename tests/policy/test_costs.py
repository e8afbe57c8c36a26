import pytest

from leadout.policy.allocation import Offer, Pass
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


def test_with_experts_guesses_pay_in_a_crowd_and_not_alone():
    curve = CostCurve.measure(with_experts(512, 10), 2048)
    alone, crowd = (Pass(curve, CostCurve.free(), 0.0, tokens, 0) for tokens in (1, 64))
    offer = Offer([0.7] * 4, context=0)
    assert alone.fastest([offer]).sizes == [0]
    assert not crowd.saturated and min(crowd.fastest([offer] * 64).sizes) >= 2
