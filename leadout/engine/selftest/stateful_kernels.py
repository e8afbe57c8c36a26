"""Checks the Triton kernels that use a KV cache or a recurrent state, as `kernels.py` does the others."""

from typing import NamedTuple

import torch

from leadout.engine.selftest import cases
from leadout.engine.selftest.cases import FLOAT8, FLOAT8_VALUES
from leadout.engine.selftest.compare import (
    REFERENCE,
    TOLERANCE,
    assert_same_bits,
    checked_error,
    report_agreement,
)
from leadout.engine.selftest.harness import AttentionHarness, DeltaHarness
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.attention import PARTITION_SIZE, num_kv_splits
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import AttentionParams, DeltaShape, StateSlot


class _Heads(NamedTuple):
    """The heads of an attention layer."""

    kv_heads: int
    queries_per_kv: int
    size: int

    def random_qkv(self, *lengths: int) -> list[torch.Tensor]:
        """Return [length, heads + 2 * KV heads, head size] for a sequence of each length."""
        all_heads = (self.queries_per_kv + 2) * self.kv_heads
        return [torch.randn(length, all_heads, self.size) for length in lengths]


def check_rope_and_cache(gpu: Gpu) -> str:
    """Check RoPE, and how each dtype of KV cache rounds.

    A lone token attends only to itself, which reads its cached value back.
    """
    ties = (FLOAT8_VALUES[1:] + FLOAT8_VALUES[:-1]) / 2
    near_ties = torch.cat([ties.nextafter(0 * ties), ties.nextafter(2 * ties)])
    too_large = torch.tensor([1e9, -1e9])
    values = torch.cat([FLOAT8_VALUES, ties, near_ties, too_large, torch.randn(1024)])[:1024]
    kv_heads = 8
    qkv = [torch.cat([torch.randn(1, 2 * kv_heads, 128), values.view(1, kv_heads, 128)], 1)]

    errors = []
    for variant in cases.with_and_without_fp8_cores(gpu):
        for cache_dtype in torch.float32, torch.float16, FLOAT8:
            tested = AttentionHarness(GpuKernels(variant, torch.float32), qkv, kv_heads, cache_dtype)
            reference = AttentionHarness(REFERENCE, qkv, kv_heads, cache_dtype)
            queries = tested.queries[0]
            errors.append(checked_error(queries, reference.queries[0], TOLERANCE[queries.dtype]))
            message = f"a {cache_dtype} cache rounds wrongly"
            assert_same_bits(tested.attend({0: 1}), reference.attend({0: 1}), message)
    return f"within {max(errors):.0e} of the reference, and caches round alike"


def check_attention(gpu: Gpu) -> str:
    """Check attention against the reference, and that it is batch invariant.

    The batch mixes prefill, verification and decoding. Parts of it are then run in batches of other shapes,
    and must give the same bits.
    """
    longest = num_kv_splits(kv_heads=1) * PARTITION_SIZE + 70  # so that a split has a second partition
    # (heads, the KV cache's dtype, the length of the sequence that decodes)
    layers = [
        (_Heads(2, 3, 64), torch.float16, PARTITION_SIZE),
        (_Heads(1, 2, 10), torch.float32, longest),
        (_Heads(1, 1, 256), FLOAT8, 40),
    ]
    if cases.is_real(gpu):
        for heads in _Heads(8, 4, 128), _Heads(2, 7, 64), _Heads(4, 1, 96), _Heads(4, 6, 256):
            layers += [(heads, torch.float16, longest), (heads, FLOAT8, longest)]

    errors = []
    # {sequence: how many of its last tokens are queries}. These are rows 0 to 36, 37 to 53, and 54.
    query_lengths = {0: 37, 1: 17, 2: 1}
    for heads, cache_dtype, decode_length in layers:
        dtype = torch.float32 if cache_dtype == torch.float32 else cases.narrow_dtype(gpu)
        qkv = heads.random_qkv(37, PARTITION_SIZE + 9, decode_length)
        tested = AttentionHarness(GpuKernels(gpu, dtype), qkv, heads.kv_heads, cache_dtype)
        reference = AttentionHarness(REFERENCE, qkv, heads.kv_heads, cache_dtype)
        batched = tested.attend(query_lengths, padding=3)
        errors.append(checked_error(batched, reference.attend(query_lengths, padding=3), TOLERANCE[dtype]))
        # Sequence 1 verifies its 17 tokens with no other sequence in the batch.
        assert_same_bits(tested.attend({1: 17}), batched[37:54])
        # The fifth of those tokens is decoded alone, as if the 12 after it did not exist yet. In the batch,
        # it shared a tile with tokens that reach the next partition.
        assert_same_bits(tested.attend({1: 1}, skip_last=12), batched[41:42])
        # The token that sequence 2 decoded is verified, as the second of two.
        assert_same_bits(tested.attend({2: 2})[1:], batched[54:55])
    return report_agreement(errors)


def check_sliding_windows(gpu: Gpu) -> str:
    """Check sliding windows and non-causal attention, with sinks, a softcap and partial RoPE."""
    # (heads, window, causal)
    layers = [(_Heads(1, 2, 16), 13, True), (_Heads(1, 1, 512), 5, False)]
    if cases.is_real(gpu):
        layers += [
            (_Heads(2, 8, 64), 128, True),
            (_Heads(4, 2, 256), 1024, True),
            (_Heads(1, 8, 512), 0, True),
            (_Heads(2, 4, 128), 0, False),
        ]

    errors = []
    dtype = torch.float16
    query_lengths = {0: 21, 1: 3}
    for heads, window, causal in layers:
        qkv = heads.random_qkv(PARTITION_SIZE + 9, 3 * window + 3)
        sinks = torch.randn(heads.kv_heads * heads.queries_per_kv)
        params = AttentionParams(heads.size**-0.5, window, causal, softcap=3.0, sinks=sinks)
        rotary_dim = heads.size // 4
        tested = AttentionHarness(GpuKernels(gpu, dtype), qkv, heads.kv_heads, dtype, params, rotary_dim)
        reference = AttentionHarness(REFERENCE, qkv, heads.kv_heads, dtype, params, rotary_dim)
        batched = tested.attend(query_lengths, padding=2)
        errors.append(checked_error(batched, reference.attend(query_lengths, padding=2), TOLERANCE[dtype]))
        assert_same_bits(tested.attend({0: 1}), batched[20:21])
    return report_agreement(errors)


def check_gated_delta(gpu: Gpu) -> str:
    """Check the Gated DeltaNet kernel against the reference, and that speculation does not change its output.

    One prefill of 22 tokens gives the expected rows. The same tokens are then run over several passes, with
    a rejected draft token, replays of accepted ones and a start from a snapshot, and must give the same bits.
    """
    if cases.is_real(gpu):
        shape = DeltaShape(key_heads=16, value_heads=48, key_size=128, value_size=128, conv_kernel_size=4)
    else:
        shape = DeltaShape(key_heads=1, value_heads=2, key_size=6, value_size=5, conv_kernel_size=4)
    x = torch.randn(23, shape.channels + 2 * shape.value_heads)
    rejected = x[22:]
    tested = DeltaHarness(GpuKernels(gpu, torch.float32), shape)

    prefill = [(StateSlot(source=-1, slot=0, replayed=0, certain=22), x[:22])]
    expected = tested.run(prefill, padding=2)
    error = checked_error(expected, DeltaHarness(REFERENCE, shape).run(prefill, padding=2), 3e-5)

    # 17 certain tokens with a snapshot after 16, then two draft tokens that are right, and one that is not.
    with_draft = StateSlot(source=-1, slot=1, replayed=0, certain=17, snapshot=2, snapshot_after=16)
    assert_same_bits(tested.run([(with_draft, torch.cat([x[:19], rejected]))])[:19], expected[:19])

    # That sequence replays its two accepted tokens, while another starts from the snapshot.
    replaying = StateSlot(source=1, slot=1, replayed=2, certain=3)
    from_snapshot = StateSlot(source=2, slot=0, replayed=0, certain=2)
    resumed = tested.run([(replaying, x[19:21]), (from_snapshot, x[16:18])], padding=1)
    assert_same_bits(resumed[:4], expected[[19, 20, 16, 17]])

    replaying_again = StateSlot(source=1, slot=1, replayed=1, certain=2)
    assert_same_bits(tested.run([(replaying_again, x[21:22])]), expected[21:22])
    return report_agreement([error])
