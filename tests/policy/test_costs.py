from leadout.policy.costs import CostCurve


def test_a_size_that_is_slow_the_first_time_does_not_end_the_curve():
    compiled = set()

    def time_pass(tokens, cached):
        first = tokens not in compiled
        compiled.add(tokens)
        return max(0.01, tokens / 25_600) + (tokens == 32 and first)

    assert CostCurve.measure(time_pass, 2048).sizes[-1] == 512
