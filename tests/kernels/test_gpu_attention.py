"""Triton's attention and Gated DeltaNet, on shapes and inputs beyond the self-test's."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

pytest.importorskip("triton")

from leadout.engine.selftest.harness import AttentionHarness, DeltaHarness
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.attention import PARTITION_SIZE, num_kv_splits
from leadout.kernels.interface import AttentionParams, Batch, DeltaShape, StateSlot
from tests.kernels.common import FLOAT8, REFERENCE, seeds
from tests.kernels.gpu_common import FLOAT32_KERNELS, GPU

pytestmark = pytest.mark.usefixtures("patched_interpreter")
KEYS_IN_ONE_ROUND = (
    num_kv_splits(kv_heads=1) * PARTITION_SIZE
)  # after which a split gets its second partition


def ragged_batches(max_new_tokens, max_sequences):
    """Return a strategy for lists of (cached tokens, new tokens)."""
    sequence = st.tuples(st.integers(0, 600), st.integers(1, max_new_tokens))
    return st.lists(sequence, min_size=1, max_size=max_sequences)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    sequences=ragged_batches(max_new_tokens=40, max_sequences=4),
    kv_heads=st.integers(1, 3),
    queries_per_kv=st.sampled_from([1, 3, 8]),
    head_size=st.sampled_from([2, 10, 64, 72, 128, 256]),
    dtype=st.sampled_from([torch.float16, torch.float32, FLOAT8]),
    padding=st.integers(0, 3),
    seed=seeds,
)
def test_attention_over_any_ragged_batch(
    sequences, kv_heads, queries_per_kv, head_size, dtype, padding, seed
):
    torch.manual_seed(seed)
    all_heads = (queries_per_kv + 2) * kv_heads
    qkv = [torch.randn(cached + new, all_heads, head_size) for cached, new in sequences]
    query_lengths = {index: new for index, (_, new) in enumerate(sequences)}
    tested = AttentionHarness(FLOAT32_KERNELS, qkv, kv_heads, dtype)
    reference = AttentionHarness(REFERENCE, qkv, kv_heads, dtype)

    batched = tested.attend(query_lengths, padding=padding)
    tolerance = 2e-5 if dtype == torch.float32 else 5e-3
    assert_close(batched.cpu(), reference.attend(query_lengths, padding=padding), atol=tolerance, rtol=0)
    assert torch.equal(tested.attend({0: 1}, skip_last=query_lengths[0] - 1), batched[:1])


@pytest.mark.slow
@settings(max_examples=15)
@given(
    sequences=ragged_batches(max_new_tokens=70, max_sequences=2),
    heads=st.sampled_from([1, 3]),
    window=st.sampled_from([0, 1, 17, PARTITION_SIZE, PARTITION_SIZE + 1]),
    causal=st.booleans(),
    softcap=st.sampled_from([0, 2.0]),
    mean_sink=st.sampled_from([None, 0, 200, -200]),
    rotary_dim=st.sampled_from([0, 4, 10]),
    seed=seeds,
)
def test_attention_with_any_parameters(
    sequences, heads, window, causal, softcap, mean_sink, rotary_dim, seed
):
    torch.manual_seed(seed)
    qkv = [torch.randn(cached + new, heads + 2, 10) for cached, new in sequences]
    query_lengths = {index: new for index, (_, new) in enumerate(sequences)}
    sinks = None if mean_sink is None else mean_sink + torch.randn(heads)
    params = AttentionParams(0.4, window, causal, softcap, sinks)
    tested = AttentionHarness(FLOAT32_KERNELS, qkv, 1, torch.float16, params, rotary_dim)
    reference = AttentionHarness(REFERENCE, qkv, 1, torch.float16, params, rotary_dim)

    batched = tested.attend(query_lengths, padding=1)
    assert_close(batched.cpu(), reference.attend(query_lengths, padding=1), atol=5e-3, rtol=0)
    # Without causality, only the last token sees the same keys alone as in the batch.
    last_row = query_lengths[0] - 1
    row = query_lengths[0] // 2 if causal else last_row
    assert torch.equal(tested.attend({0: 1}, skip_last=last_row - row)[0], batched[row])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "length"),
    [(20, KEYS_IN_ONE_ROUND + 9), (KEYS_IN_ONE_ROUND + 30, KEYS_IN_ONE_ROUND + PARTITION_SIZE + 31)],
)
def test_a_window_that_wraps_round_the_kv_splits(window, length):
    qkv = [torch.randn(length, 3, 4)]
    params = AttentionParams(1, window)
    tested = AttentionHarness(FLOAT32_KERNELS, qkv, 1, torch.float16, params)
    reference = AttentionHarness(REFERENCE, qkv, 1, torch.float16, params)
    batched = tested.attend({0: 12})
    assert_close(batched.cpu(), reference.attend({0: 12}), atol=5e-3, rtol=0)
    assert torch.equal(tested.attend({0: 1}), batched[-1:])


def test_queries_and_keys_attend_alike_from_one_rope_call_or_from_two():
    kernels = GpuKernels(GPU, torch.float16)
    params = AttentionParams(1)
    qkv = torch.randn(5, 4, 6).to(GPU.device)
    qkv[2, 0, 5] = 1e6  # which must saturate either way
    cos_sin = torch.randn(5, 4).to(GPU.device)
    positions = torch.arange(5, device=GPU.device)
    batch = Batch(positions, positions, positions, positions.new_tensor([0, 5]), positions.new_tensor([[0]]))

    pages = kernels.allocate_pages(1, 1, 6, torch.float16)
    queries = kernels.rope_and_cache(qkv, cos_sin, batch, pages)
    from_one_call = kernels.attend(queries, batch, pages, params)

    pages = kernels.allocate_pages(1, 1, 6, torch.float16)
    assert kernels.rope_and_cache(qkv[:, 2:], cos_sin, batch, pages).shape == (5, 0, 6)
    queries = kernels.rope_and_cache(qkv[:, :2], cos_sin, batch, None)
    assert torch.equal(kernels.attend(queries, batch, pages, params), from_one_call)


@pytest.mark.slow
@settings(max_examples=12)
@given(
    shape=st.sampled_from([DeltaShape(2, 4, 3, 5, 4), DeltaShape(1, 1, 128, 20, 2)]),
    max_draft_tokens=st.sampled_from([0, 5]),
    data=st.data(),
)
def test_gated_delta_leaves_the_states_of_the_reference_after_any_passes(shape, max_draft_tokens, data):
    torch.manual_seed(0)
    tested = DeltaHarness(FLOAT32_KERNELS, shape, max_draft_tokens)
    reference = DeltaHarness(REFERENCE, shape, max_draft_tokens)
    own_slot = 1
    snapshot_slot = 2
    possible_sources = [-1]
    num_logged = 0
    for _ in range(3):
        source = data.draw(st.sampled_from(possible_sources))
        num_new = data.draw(st.integers(1, 6))
        replayed = data.draw(st.integers(0, num_logged if source == own_slot else 0))
        num_rows = replayed + num_new
        certain = data.draw(st.integers(max(num_rows - max_draft_tokens, 0), num_rows))
        snapshot_after = data.draw(st.integers(0, certain))
        snapshot = snapshot_slot if snapshot_after else -1
        state_slot = StateSlot(source, own_slot, replayed, certain, snapshot, snapshot_after)

        sequences = [(state_slot, torch.randn(num_new, shape.channels + 2 * shape.value_heads))]
        assert_close(tested.run(sequences, padding=1).cpu(), reference.run(sequences, padding=1))
        assert_close([state.cpu() for state in tested.states], list(reference.states), equal_nan=True)
        possible_sources = [own_slot, snapshot_slot] if snapshot_after else [own_slot]
        num_logged = num_rows - certain
