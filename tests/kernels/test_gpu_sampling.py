"""Triton's sampler and its noise, against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

pytest.importorskip("triton")

import triton
import triton.language as tl

from leadout.kernels import reference
from leadout.kernels.gpu import top_k_top_p
from leadout.kernels.gpu.sampling import gumbel_noise
from leadout.kernels.interface import SamplingMetadata
from tests.kernels.common import REFERENCE, sampling_metadata
from tests.kernels.gpu_common import FLOAT32_KERNELS, GPU

pytestmark = pytest.mark.usefixtures("patched_interpreter")


def sample_on_gpu(logits, metadata):
    gpu_metadata = SamplingMetadata(*(field.to(GPU.device) for field in metadata))
    token_ids, confidences = FLOAT32_KERNELS.sample(logits.to(GPU.device), gpu_metadata)
    return token_ids.cpu(), confidences.cpu()


@pytest.mark.slow
@given(
    vocab_size=st.integers(1, 40) | st.just(9001),
    temperature=st.sampled_from([0, 1e-5, 0.3, 1, 1e5]),
    top_k=st.sampled_from([0, 1, 5, 40, 2**62]),
    top_p=st.sampled_from([1, 0.93, 0.41, 1e-30]),
    seed=st.integers(-(2**63), 2**63 - 1),
    kind=st.sampled_from(["plain", "tied", "masked"]),
)
def test_it_samples_what_the_reference_samples(vocab_size, temperature, top_k, top_p, seed, kind):
    padded = 4 * torch.randn(3, vocab_size + 5, generator=torch.manual_seed(seed % 2**31))
    if kind == "masked":
        all_but_first = padded[:, 1:]
        all_but_first[all_but_first < 2] = -torch.inf
    elif kind == "tied":
        padded.round_()
    logits = padded[:, :vocab_size]  # a strided view
    metadata = sampling_metadata(3, temperature, top_k, top_p, seed)
    token_ids, confidences = sample_on_gpu(logits, metadata)
    expected_ids, expected_confidences = REFERENCE.sample(logits, metadata)
    assert token_ids.tolist() == expected_ids.tolist()
    assert_close(confidences, expected_confidences, atol=2e-3, rtol=0)


def smallest_kept_logit(logits, temperature, top_k, top_p):
    scores = reference._noisy_scores(logits, temperature, top_k, top_p, seed=0, position=0)
    return logits[scores > -torch.inf].min()


@pytest.mark.parametrize(
    ("kind", "top_k", "top_p", "searches_row"),
    [
        ("plain", 8, 1, False),
        ("plain", 5, 0.8, False),
        ("plain", 0, 0.3, False),
        ("plain", 60, 0.99, True),
        ("plain", 0, 0.999, True),
        ("in one group", 30, 1, False),
        ("tied", 3, 1, True),
        ("masked", 20, 0.9, False),
    ],
)
def test_the_whole_row_is_searched_only_if_the_candidates_fall_short(
    monkeypatch, kind, top_k, top_p, searches_row
):
    torch.manual_seed(0)
    logits = 3 * torch.randn(1001)
    if kind == "in one group":
        logits[64:96] += 20
    elif kind == "tied":
        logits.clamp_(max=4)
    elif kind == "masked":
        logits[4:-2] = -torch.inf
    blocks = []
    search = top_k_top_p._search

    def note_search(*args):
        blocks.append(args[-1])
        return search(*args)

    monkeypatch.setattr(top_k_top_p, "CANDIDATE_GROUPS", 8)
    if GPU.device.type == "cpu":  # only the interpreter can call Python
        monkeypatch.setattr(top_k_top_p, "_search", note_search)
    metadata = SamplingMetadata(*(field.to(GPU.device) for field in sampling_metadata(1, 1, top_k, top_p)))
    threshold = top_k_top_p.find_thresholds(GPU, logits[None].to(GPU.device), metadata)
    assert threshold.item() == smallest_kept_logit(logits, 1, top_k, top_p)
    assert all((block is not None) == searches_row for block in blocks)


@triton.jit
def write_noise(seed_and_position, out, VOCAB_SIZE: tl.constexpr):
    token = tl.arange(0, VOCAB_SIZE)
    tl.store(out + token, gumbel_noise(tl.load(seed_and_position), tl.load(seed_and_position + 1), token))


@pytest.mark.parametrize(("seed", "position"), [(0, 0), (-(2**63), 131071), (2**63 - 1, 5)])
def test_its_noise_is_the_reference_noise_even_in_the_tail(seed, position):
    vocab_size = 1 << 14
    noise = GPU.empty(vocab_size)
    write_noise[1,](torch.tensor([seed, position], device=GPU.device), noise, vocab_size)
    assert_close(noise.cpu().double(), reference.gumbel_noise(seed, position, vocab_size), atol=5e-6, rtol=0)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_broken_model_still_yields_tokens_in_range(temperature):
    logits = torch.randn(6, 50)
    for row, fault in enumerate([torch.nan, torch.inf, -torch.inf]):
        logits[row] = fault
        logits[row + 3, 7] = fault
    token_ids, confidences = sample_on_gpu(logits, sampling_metadata(6, temperature, top_k=5, top_p=0.9))
    assert all(0 <= token_id < 50 for token_id in token_ids)
    assert confidences.isfinite().all()
