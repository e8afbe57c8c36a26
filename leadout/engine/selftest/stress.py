"""Looks for the faults that small runs hide: races between programs, and offsets that overflow 32 bits."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from leadout.engine.selftest.batches import LayerShapes, one_sequence, pages_for
from leadout.engine.selftest.compare import assert_same_bits
from leadout.engine.selftest.device import Device
from leadout.engine.selftest.item import CannotRunError
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.interface import AttentionParams, Batch, DeltaShape, DeltaWeights, StateSlot
from leadout.machine import gigabytes

_BLOCK = 16  # tokens
_CACHED_TOKENS = PAGE_SIZE + 3


def repeat_split_k(device: Device) -> str:
    """Check that a matmul whose programs add up one another's sums gives the same bits every time."""
    gpu = device.gpu
    dtype = device.dtype
    kernels = GpuKernels(gpu, dtype)
    shapes = LayerShapes.of(device.sizes.pair)
    # Both have few outputs and many inputs, which is when a matmul is split.
    down_proj = kernels.pack(gpu.empty(shapes.hidden_size, shapes.intermediate_size, dtype=dtype).normal_())
    if gpu.has_float8:
        down_proj = kernels.quantize_float8(down_proj)
    in_proj_ba = kernels.pack(
        gpu.empty(2 * shapes.delta.value_heads, shapes.hidden_size, dtype=dtype).normal_()
    )
    calls = []
    for weight, num_inputs in (down_proj, shapes.intermediate_size), (in_proj_ba, shapes.hidden_size):
        # Each size comes twice, so that a sum left over from the last call is a wrong one.
        for num_tokens in 1, 1, _BLOCK, _BLOCK:
            calls.append(partial(kernels.linear, gpu.empty(num_tokens, num_inputs).normal_(), weight))
    return _repeat(device, calls)


def repeat_gated_delta(device: Device) -> str:
    """Check that a prefill, and the verification that replays its log, give the same bits every time."""
    gpu = device.gpu
    kernels = GpuKernels(gpu, device.dtype)
    shape = LayerShapes.of(device.sizes.pair).delta
    weights = _delta_weights(device, shape)
    states = kernels.allocate_states(shape, num_slots=1, num_snapshots=1, max_draft_tokens=_BLOCK - 1)
    passes = (
        StateSlot(source=-1, slot=0, replayed=0, certain=8, snapshot=1, snapshot_after=4),
        StateSlot(source=0, slot=0, replayed=5, certain=6),
        StateSlot(source=0, slot=0, replayed=_BLOCK - 1, certain=_BLOCK),
    )
    calls = []
    for state_slot in passes:
        x = _delta_inputs(device, shape)
        calls.append(partial(kernels.gated_delta, x, weights, _delta_batch(device, state_slot), states))
    return _repeat(device, calls)


def check_large_caches(device: Device) -> str:
    """Check that the far ends of a KV cache and of the recurrent states work as their starts do."""
    num_elements = device.sizes.large_cache_elements
    needed = 2 * num_elements * torch.float32.itemsize
    total = device.memory().total
    if total < needed:
        raise CannotRunError(f"it needs a GPU of {gigabytes(needed)}, not {gigabytes(total)}")
    _check_large_kv_cache(device, num_elements)
    device.release_memory()
    _check_many_states(device, num_elements)
    return f"pages and states beyond element {num_elements:,} give the bits of the first ones"


def _repeat(device: Device, calls: Sequence[Callable[[], Tensor]]) -> str:
    """Replay a graph of the calls many times, and raise if any result differs from its first."""
    stream = device.new_stream()
    expected = [call() for call in calls]
    num_wrong = stream.zeros(1)

    def compare() -> None:
        results = [call() for call in calls]  # back to back, as in a model
        for result, first in zip(results, expected, strict=True):
            num_wrong.add_((result != first).any())

    replay = stream.capture(compare)
    repeats = device.sizes.stress_repeats
    for _ in range(repeats):
        stream.submit(replay)
    if num_wrong.item():
        raise AssertionError(f"{num_wrong.item()} of {repeats * len(calls)} results differ from the first")
    return f"{len(calls)} calls give the same bits {repeats:,} times"


def _check_large_kv_cache(device: Device, num_elements: int) -> None:
    gpu = device.gpu
    kernels = GpuKernels(gpu, device.dtype)
    shapes = LayerShapes.of(device.sizes.pair)
    near = torch.arange(pages_for(_CACHED_TOKENS))
    first_far_page = max(
        math.ceil(num_elements / (shapes.kv_heads * PAGE_SIZE * shapes.head_size)), len(near)
    )
    pages = kernels.allocate_pages(
        first_far_page + len(near), shapes.kv_heads, shapes.head_size, torch.float16
    )
    qkv = gpu.empty(_CACHED_TOKENS, shapes.heads + 2 * shapes.kv_heads, shapes.head_size).normal_()
    cos_sin = gpu.empty(_CACHED_TOKENS, shapes.head_size // 4).uniform_()

    def attend(page_table: Tensor) -> list[Tensor]:
        for cache in pages:
            cache.zero_()
        batch = one_sequence(page_table, 0, _CACHED_TOKENS, gpu.device)
        queries = kernels.rope_and_cache(qkv, cos_sin, batch, pages)
        output = kernels.attend(queries, batch, pages, AttentionParams(shapes.head_size**-0.5))
        # The pages are compared too, since a write and a read could both go to the same wrong place.
        return [output, *(cache[batch.page_tables[0]] for cache in pages)]

    for far_result, near_result in zip(attend(first_far_page + near), attend(near), strict=True):
        assert_same_bits(far_result, near_result, "a far page differs from a near one")


def _check_many_states(device: Device, num_elements: int) -> None:
    kernels = GpuKernels(device.gpu, device.dtype)
    shape = LayerShapes.of(device.sizes.pair).delta
    far_slot = math.ceil(num_elements / (shape.value_heads * shape.key_size * shape.value_size))
    states = kernels.allocate_states(shape, num_slots=far_slot + 1, num_snapshots=0, max_draft_tokens=2)
    weights = _delta_weights(device, shape)
    x = _delta_inputs(device, shape)

    def run(slot: int) -> list[Tensor]:
        """Write a state and a replay log, and then read both."""
        first = StateSlot(source=-1, slot=slot, replayed=0, certain=_BLOCK - 2)
        second = StateSlot(source=slot, slot=slot, replayed=2, certain=_BLOCK)
        outputs = [
            kernels.gated_delta(x, weights, _delta_batch(device, each), states) for each in (first, second)
        ]
        return [*outputs, *(state[slot].clone() for state in states)]

    for far_result, near_result in zip(run(far_slot), run(0), strict=True):
        assert_same_bits(far_result, near_result, "a far state slot differs from a near one")


def _delta_weights(device: Device, shape: DeltaShape) -> DeltaWeights:
    gpu = device.gpu
    return DeltaWeights(
        convolution=gpu.empty(shape.channels, shape.conv_kernel_size).normal_(),
        decay_rates=gpu.empty(shape.value_heads).uniform_(0.01, 0.2),
        decay_biases=gpu.empty(shape.value_heads).normal_(),
    )


def _delta_inputs(device: Device, shape: DeltaShape) -> Tensor:
    return device.gpu.empty(_BLOCK, shape.channels + 2 * shape.value_heads).normal_()


def _delta_batch(device: Device, state_slot: StateSlot) -> Batch:
    """Return the batch of one sequence with a block of new tokens."""
    batch = one_sequence(torch.arange(pages_for(_BLOCK)), 0, _BLOCK, device.gpu.device)
    return batch._replace(page_tables=torch.tensor([state_slot], device=device.gpu.device))
