"""The CPU's sampler against the reference, and its distribution against transformers'."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close
from transformers import TopKLogitsWarper, TopPLogitsWarper

from leadout.kernels.reference import gumbel_noise
from tests.kernels.common import CPU_KERNELS, REFERENCE, sampling_metadata


@given(
    vocab_size=st.integers(1, 40) | st.just(3001),
    temperature=st.sampled_from([0, 1e-5, 0.3, 1, 5]),
    top_k=st.sampled_from([0, 1, 5, 40, 10**6]),
    top_p=st.sampled_from([1, 0.93, 0.41, 1e-30]),
    seed=st.integers(-(2**63), 2**63 - 1),
    with_ties=st.booleans(),
)
def test_the_cpu_samples_what_the_reference_samples(vocab_size, temperature, top_k, top_p, seed, with_ties):
    logits = 4 * torch.randn(8, vocab_size, generator=torch.manual_seed(seed % 2**31))
    if with_ties:
        logits.round_()
    metadata = sampling_metadata(8, temperature, top_k, top_p, seed)
    token_ids, confidences = CPU_KERNELS.sample(logits, metadata)
    expected_ids, expected_confidences = REFERENCE.sample(logits, metadata)
    assert token_ids.tolist() == expected_ids.tolist()
    assert_close(confidences, expected_confidences, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1, 0, 1), (0.6, 7, 1), (1.5, 0, 0.8), (1, 9, 0.7)]
)
def test_samples_follow_the_distribution_that_transformers_defines(temperature, top_k, top_p):
    vocab_size = 20
    num_samples = 40_000
    logits = torch.randn(1, vocab_size, generator=torch.manual_seed(1))
    kept = TopKLogitsWarper(top_k or vocab_size)(None, logits / temperature)
    kept = TopPLogitsWarper(top_p)(None, kept)
    expected_counts = kept[0].double().softmax(0) * num_samples

    metadata = sampling_metadata(num_samples, temperature, top_k, top_p, seed=3)
    token_ids, _ = CPU_KERNELS.sample(logits.expand(num_samples, -1), metadata)
    counts = token_ids.bincount(minlength=vocab_size)
    is_kept = expected_counts > 0
    assert not counts[~is_kept].any()
    assert stats.chisquare(counts[is_kept], expected_counts[is_kept]).pvalue > 0.001


def test_noise_is_gumbel_and_unrelated_between_neighbouring_seeds_and_positions():
    noises = torch.stack([gumbel_noise(seed, position, 50_000) for seed in (0, 1) for position in (0, 1)])
    assert stats.kstest(noises.flatten(), stats.gumbel_r.cdf).pvalue > 0.001
    assert (noises.corrcoef() - torch.eye(4)).abs().max() < 0.02


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_model_still_yields_tokens_in_range(fault, temperature):
    logits = torch.randn(2, 50)
    logits[0] = fault
    logits[1, 7] = fault
    token_ids, _ = CPU_KERNELS.sample(logits, sampling_metadata(2, temperature, top_k=5, top_p=0.9))
    assert all(0 <= token_id < 50 for token_id in token_ids)
