import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close
from transformers import TopKLogitsWarper, TopPLogitsWarper

from leadout.kernels.cpu import CpuKernels
from leadout.kernels.interface import SamplingMetadata
from leadout.kernels.reference import ReferenceKernels, gumbel_noise

CPU, REFERENCE = CpuKernels(), ReferenceKernels(torch.device("cpu"))


def draws(rows, temperature=1.0, top_k=0, top_p=1.0, seed=0):
    columns = [torch.full([rows], value) for value in (float(temperature), top_k, float(top_p), seed)]
    return SamplingMetadata(*columns, torch.arange(rows))


@given(
    vocabulary=st.integers(1, 40) | st.just(3001),
    temperature=st.sampled_from([0, 1e-5, 0.3, 1, 5]),
    top_k=st.sampled_from([0, 1, 5, 40, 10**6]),
    top_p=st.sampled_from([1, 0.93, 0.41, 1e-30]),
    seed=st.integers(-(2**63), 2**63 - 1),
    tied=st.booleans(),
)
def test_the_cpu_draws_what_the_reference_draws(vocabulary, temperature, top_k, top_p, seed, tied):
    logits = 4 * torch.randn(8, vocabulary, generator=torch.manual_seed(seed % 2**31))
    arguments = logits.round() if tied else logits, draws(8, temperature, top_k, top_p, seed)
    (tokens, shares), (expected_tokens, expected_shares) = (
        CPU.sample(*arguments),
        REFERENCE.sample(*arguments),
    )
    assert tokens.tolist() == expected_tokens.tolist()
    assert_close(shares, expected_shares, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 7, 1), (1.5, 0, 0.8), (1, 9, 0.7)]
)
def test_draws_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    logits, count = torch.randn(1, 20, generator=torch.manual_seed(1)), 40_000
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 20)(None, logits / temperature))
    expected = kept[0].double().softmax(0) * count
    tokens, _ = CPU.sample(logits.expand(count, -1), draws(count, temperature, top_k, top_p, seed=3))
    seen = tokens.bincount(minlength=20)
    assert not seen[expected == 0].any()
    assert stats.chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_noise_is_gumbel_and_unrelated_between_neighbouring_seeds_and_positions():
    noises = torch.stack([gumbel_noise(seed, position, 50_000) for seed in (0, 1) for position in (0, 1)])
    assert stats.kstest(noises.flatten(), stats.gumbel_r.cdf).pvalue > 0.001
    assert (noises.corrcoef() - torch.eye(4)).abs().max() < 0.02


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_model_still_yields_tokens_in_range(fault, temperature):
    logits = torch.randn(2, 50)
    logits[0], logits[1, 7] = fault, fault
    tokens, _ = CPU.sample(logits, draws(2, temperature, top_k=5, top_p=0.9))
    assert all(0 <= token < 50 for token in tokens)
