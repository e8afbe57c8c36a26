"""Each Triton kernel against the reference, and bit for bit against itself in other batches.

A card gets real sizes. The interpreter gets small ones, and no bfloat16, whose products it gets wrong.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any, get_args

import torch
from torch import Tensor

from leadout.kernels import interface
from leadout.kernels.constants import FLOAT8_MAX, MXFP4_BLOCK, PAGE_SIZE, SCALE_BLOCK
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.attention import LANES, SPLIT
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import AttentionParams, Batch, Kernels, KVPages, SamplingMetadata, StateSlot
from leadout.kernels.reference import ReferenceKernels

FLOAT8, REFERENCE = torch.float8_e4m3fn, ReferenceKernels(torch.device("cpu"))
_TOLERANCE = {torch.float32: 3e-5, torch.float16: 3e-3, torch.bfloat16: 1e-2}  # of the largest value
_FLOAT8_VALUES = torch.arange(256).byte().view(FLOAT8).float().nan_to_num().unique()


def product(gpu: Gpu) -> str:
    errors = []
    for dtype in _dtypes(gpu):
        for outputs, inputs in _weight_shapes(gpu):
            weight, x = torch.randn(outputs, inputs).to(dtype), torch.randn(_rows(gpu), inputs).to(dtype)
            errors.append(_check_product(GpuKernels(gpu, dtype), x.float(), weight, None, 1e-4))
    return _agrees(errors)


def fp8(gpu: Gpu) -> str:
    errors = []
    for each in _with_and_without_float8(gpu):
        for (outputs, inputs), blocked in zip(_weight_shapes(gpu), (True, False, True), strict=False):
            blocks, rows = math.ceil(inputs / SCALE_BLOCK), _rows(gpu)
            weight = _FLOAT8_VALUES[torch.randint(len(_FLOAT8_VALUES), [outputs, inputs])].to(FLOAT8)
            # Tokens that lose nothing as float8, so that the tolerance need not hide a wrong scale.
            x = _FLOAT8_VALUES[torch.randint(len(_FLOAT8_VALUES), [rows, blocks, SCALE_BLOCK])]
            x[..., 0] = FLOAT8_MAX
            x = (x * 2.0 ** torch.randint(-3, 3, [rows, blocks, 1])).flatten(1)[:, :inputs]
            scales = torch.rand(outputs, blocks if blocked else 1)
            errors.append(_check_product(GpuKernels(each, _dtypes(gpu)[-1]), x, weight, scales, 5e-3))
    return _agrees(errors)


def cublas(gpu: Gpu) -> str:
    errors = []
    for dtype in _dtypes(gpu):
        kernels = GpuKernels(gpu, dtype, batch_invariant=False)
        weight = torch.randn(_weight_shapes(gpu)[0]).to(dtype)
        x = torch.randn(_weight_shapes(gpu)[0][1]).to(dtype)
        result = kernels.linear(x[None].to(gpu.device), kernels.pack(weight))
        errors.append(_error(result, REFERENCE.linear(x[None].float(), REFERENCE.pack(weight)), 1e-3))
    return f"within {max(errors):.0e} of the reference"


def norm(gpu: Gpu) -> str:
    errors = []
    for dtype in _dtypes(gpu):
        for width in 54, 4096, 5120:
            kernels = GpuKernels(gpu, dtype)
            x, residual = torch.randn(2, 5, width)
            weight = torch.randn(width)
            on_card = [each.to(gpu.device, copy=True) for each in (x, residual, weight)]
            alone = kernels.add_norm(on_card[0][3:4].clone(), on_card[1][3:4].clone(), on_card[2], 1e-5)
            together = kernels.add_norm(on_card[0], on_card[1], on_card[2], 1e-5)
            errors.append(_error(together, REFERENCE.add_norm(x, residual, weight, 1e-5), _TOLERANCE[dtype]))
            _same(on_card[1], residual, "the residual is not the sum")
            _same(alone, together[3:4])
    for size in 10, 256:
        x, weight = torch.randn(19, 5, 2 * size), torch.randn(3, size)
        heads = partial(kernels.norm, weight=weight.to(gpu.device), eps=1e-5)
        together = _in_any_batch(heads, x.to(gpu.device)[..., size:])
        errors.append(_error(together, REFERENCE.norm(x[..., size:], weight, 1e-5), 3e-5))
    return _agrees(errors)


def activation(gpu: Gpu) -> str:
    errors = []
    for dtype, width in zip(_dtypes(gpu), (75, 1100, 3072), strict=False):
        kernels, x = GpuKernels(gpu, dtype), torch.randn(3, 2 * width) * torch.tensor([[1], [5], [30]])
        for name in get_args(interface.Gating):
            together = _in_any_batch(partial(kernels.gated, gating=name), x.to(gpu.device))
            errors.append(_error(together, REFERENCE.gated(x, name), _TOLERANCE[dtype]))
        for name in get_args(interface.Activation):
            together = _in_any_batch(partial(kernels.activate, activation=name), x.to(gpu.device)[:, width:])
            errors.append(_error(together, REFERENCE.activate(x[:, width:], name), 3e-5))
    return _agrees(errors)


def rope_and_cache(gpu: Gpu) -> str:
    """A lone token attends only to itself, which reads its value back."""
    ties = (_FLOAT8_VALUES[1:] + _FLOAT8_VALUES[:-1]) / 2
    hard = [
        _FLOAT8_VALUES,
        ties,
        ties.nextafter(0 * ties),
        ties.nextafter(2 * ties),
        torch.tensor([1e9, -1e9]),
    ]
    values = torch.cat([*hard, torch.randn(1024)])[:1024].view(1, 8, 128)
    qkv, errors = torch.cat([torch.randn(1, 16, 128), values], 1), []
    for each in _with_and_without_float8(gpu):
        for dtype in torch.float32, torch.float16, FLOAT8:
            ours, theirs = (Cached(k, [qkv], 8, dtype) for k in (GpuKernels(each, torch.float32), REFERENCE))
            errors.append(_error(ours.queries[0], theirs.queries[0], _TOLERANCE[ours.queries[0].dtype]))
            _same(ours.attend({0: 1}), theirs.attend({0: 1}), f"a {dtype} cache rounds wrongly")
    return f"within {max(errors):.0e} of the reference, and caches round alike"


def attention(gpu: Gpu) -> str:
    """Prefill, verification and decoding side by side. The longest context goes once round the lanes."""
    errors, runs, longest = [], {0: 37, 1: 17, 2: 1}, LANES * SPLIT + 70
    cases = [(2, 3, 64, torch.float16, SPLIT), (1, 2, 10, torch.float32, longest), (1, 1, 256, FLOAT8, 40)]
    if _is_a_card(gpu):
        shapes = (8, 4, 128), (2, 7, 64), (4, 1, 96), (4, 6, 256)
        cases += [(*shape, dtype, longest) for shape in shapes for dtype in (torch.float16, FLOAT8)]
    for kv_heads, group, size, cache_dtype, context in cases:
        dtype = torch.float32 if cache_dtype == torch.float32 else _dtypes(gpu)[-1]
        qkv = [torch.randn(length, (group + 2) * kv_heads, size) for length in (37, SPLIT + 9, context)]
        ours, theirs = (Cached(k, qkv, kv_heads, cache_dtype) for k in (GpuKernels(gpu, dtype), REFERENCE))
        together = ours.attend(runs, padding=3)
        errors.append(_error(together, theirs.attend(runs, padding=3), _TOLERANCE[dtype]))
        _same(ours.attend({1: 17}), together[37:54])
        _same(ours.attend({1: 1}, back=12), together[41:42])  # its neighbours reached the next split
        _same(ours.attend({2: 2})[1:], together[54:55])
    return _agrees(errors)


def windows(gpu: Gpu) -> str:
    """With sinks, a softcap, runs that see all of themselves, and heads that are only partly rotated."""
    errors, runs = [], {0: 21, 1: 3}
    cases = [(1, 2, 16, 13, True), (1, 1, 512, 5, False)]
    if _is_a_card(gpu):
        cases += [(2, 8, 64, 128, True), (4, 2, 256, 1024, True), (1, 8, 512, 0, True), (2, 4, 128, 0, False)]
    for kv_heads, group, size, window, causal in cases:
        qkv = [torch.randn(length, (group + 2) * kv_heads, size) for length in (SPLIT + 9, 3 * window + 3)]
        sight = AttentionParams(size**-0.5, window, causal, 3.0, torch.randn(kv_heads * group))
        ours, theirs = (
            Cached(k, qkv, kv_heads, torch.float16, sight, rotated=size // 4)
            for k in (GpuKernels(gpu, torch.float16), REFERENCE)
        )
        together = ours.attend(runs, padding=2)
        errors.append(_error(together, theirs.attend(runs, padding=2), _TOLERANCE[torch.float16]))
        _same(ours.attend({0: 1}), together[20:21])
    return _agrees(errors)


def experts(gpu: Gpu) -> str:
    count, tokens, outputs, inputs = (8, 300, 300, 2880) if _is_a_card(gpu) else (3, 20, 10, 160)
    dtype, errors = _dtypes(gpu)[-1], []
    weights = torch.randn(count, outputs, inputs)
    codes = torch.randint(256, [count, outputs, inputs // 2]).byte()
    exponents = torch.randint(120, 130, [count, outputs, inputs // MXFP4_BLOCK]).byte()
    scales = torch.rand(count, outputs, math.ceil(inputs / SCALE_BLOCK))

    def mix(kernels: Kernels, matrix: interface.Matrix, rows: Tensor) -> Tensor:
        routes = kernels.route(rows[:, inputs:], 2, renormalize=False)
        return kernels.combine(kernels.linear_experts(rows[:, :inputs], matrix, routes), routes)

    # Tokens that lose nothing in any format, and then logits with ties.
    rows = torch.cat([torch.randn(tokens, inputs).sign(), torch.randn(tokens, count).round()], 1)
    kernels = GpuKernels(gpu, dtype)
    for stored in (weights.to(dtype), None), (weights.to(FLOAT8), scales), (codes, exponents):
        together = _in_any_batch(partial(mix, kernels, kernels.pack_experts(*stored)), rows.to(gpu.device))
        errors.append(_error(together, mix(REFERENCE, REFERENCE.pack_experts(*stored), rows), 5e-3))
    return _agrees(errors)


def delta(gpu: Gpu) -> str:
    """One pass, against a prefill with a rejected guess, a replay, and a start from a snapshot."""
    shape = interface.DeltaShape(*((16, 48, 128, 128, 4) if _is_a_card(gpu) else (1, 2, 6, 5, 4)))
    kernels, x = GpuKernels(gpu, torch.float32), torch.randn(23, shape.channels + 2 * shape.value_heads)
    ours, whole = Recurrent(kernels, shape), [(StateSlot(-1, 0, 0, 22), x[:22])]
    together = ours.run(whole, padding=2)
    error = _error(together, Recurrent(REFERENCE, shape).run(whole, padding=2), 3e-5)
    _same(ours.run([(StateSlot(-1, 1, 0, 17, 2, 16), x[[*range(19), 22]])])[:19], together[:19])
    resumed = ours.run([(StateSlot(1, 1, 2, 3), x[19:21]), (StateSlot(2, 0, 0, 2), x[16:18])], padding=1)
    _same(resumed[:4], together[[19, 20, 16, 17]])
    _same(ours.run([(StateSlot(1, 1, 1, 2), x[21:22])]), together[21:22])
    return _agrees([error])


def sampling(gpu: Gpu) -> str:
    kernels, errors = GpuKernels(gpu, torch.float32), []
    settings = [
        (0, 0, 1),
        (1, 0, 1),
        (1e-5, 0, 1),
        (0.7, 20, 0.95),
        (5, 40, 1),
        (1.3, 0, 0.41),
        (1, 1, 1e-30),
    ]
    for vocabulary in 151_936 if _is_a_card(gpu) else 2100, 33:
        columns = torch.tensor(settings * 2).T.contiguous()
        seeds = torch.randint(-(2**63), 2**63 - 1, [rows := columns.shape[1]])
        positions = 999 * torch.arange(rows)
        draws = SamplingMetadata(columns[0], columns[1].long(), columns[2], seeds, positions)
        logits = 3 * torch.randn(rows, vocabulary)
        logits[len(settings) :].round_()  # for ties
        on_card = logits.to(gpu.device), *(field.to(gpu.device) for field in draws)
        tokens, shares = kernels.sample(on_card[0], SamplingMetadata(*on_card[1:]))
        expected_tokens, expected_shares = REFERENCE.sample(logits, draws)
        _same(tokens, expected_tokens, "the tokens are not the reference's")
        errors.append(_error(shares, expected_shares, 2e-3))
        alone = [each[3:4].clone() for each in on_card]
        _same(kernels.sample(alone[0], SamplingMetadata(*alone[1:]))[1], shares[3:4])
    return f"the reference's tokens, and its confidences within {max(errors):.0e}"


class Cached:
    """Sequences of `qkv` on scattered pages, in a cache that otherwise holds NaN."""

    def __init__(
        self,
        kernels: Kernels,
        qkv: Sequence[Tensor],
        kv_heads: int,
        dtype: torch.dtype,
        sight: AttentionParams | None = None,
        rotated: int | None = None,
    ) -> None:
        self._kernels, self._lengths, size = kernels, [len(each) for each in qkv], qkv[0].shape[2]
        width, generator = math.ceil(max(self._lengths) / PAGE_SIZE), torch.Generator().manual_seed(0)
        self._tables = torch.randperm(len(qkv) * width, generator=generator).view(-1, width)
        self._sight = sight or AttentionParams(size**-0.5)
        if self._sight.sinks is not None:
            self._sight = self._sight._replace(sinks=self._sight.sinks.to(kernels.device))
        self._pages: KVPages = kernels.allocate_pages(self._tables.numel() + 1, kv_heads, size, dtype)
        for cache in self._pages:
            cache.view(torch.uint8).fill_(255)
        batch = self._batch(dict(enumerate(self._lengths)), 0, padding=1)
        angles = 7 * torch.rand(
            len(batch.slots), (size if rotated is None else rotated) // 2, generator=generator
        )
        inputs = torch.cat([*qkv, qkv[0][:1]]), torch.cat([angles.cos(), angles.sin()], 1)
        rows, rotation = (each.to(kernels.device) for each in inputs)
        self.queries = kernels.rope_and_cache(rows, rotation, batch, self._pages).split([*self._lengths, 1])

    def attend(self, runs: dict[int, int], back: int = 0, padding: int = 0) -> Tensor:
        """For each {sequence: tokens}, those that end `back` before its end."""
        spans = [self.queries[i][self._lengths[i] - back - count :][:count] for i, count in runs.items()]
        queries = torch.cat([*spans, *[self.queries[-1]] * padding])
        batch, window = self._batch(runs, back, padding), self._sight.window
        for table, start in zip(batch.page_tables[: len(runs) if window else 0], batch.starts, strict=False):
            behind = max(int(batch.positions[start]) - window + 1, 0) // PAGE_SIZE
            table[:behind] = self._tables.numel()  # NaN
        return self._kernels.attend(queries, batch, self._pages, self._sight)

    def _batch(self, runs: dict[int, int], back: int, padding: int) -> Batch:
        spans = {i: torch.arange(count) + self._lengths[i] - back - count for i, count in runs.items()}
        slots = [self._tables[i, at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for i, at in spans.items()]
        zeros = torch.zeros(padding, dtype=torch.int64)
        positions = torch.cat([*spans.values(), zeros])
        starts = [0, *accumulate([*runs.values(), *[0] * padding])]
        tables = torch.nn.functional.pad(self._tables[[*runs]], [0, padding, 0, padding])
        fields = 0 * positions, positions, torch.cat([*slots, zeros - 1]), torch.tensor(starts), tables
        return Batch(*(field.to(self._kernels.device) for field in fields))


class Recurrent:
    """A Gated DeltaNet layer with two seats and a snapshot, which start out as NaN."""

    def __init__(self, kernels: Kernels, shape: interface.DeltaShape, guesses: int = 3) -> None:
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        weights = (
            draw(shape.channels, shape.conv_kernel_size),
            draw(shape.value_heads).exp() / 9,
            draw(shape.value_heads),
        )
        self._kernels = kernels
        self._weights = interface.DeltaWeights(*(w.to(kernels.device) for w in weights))
        self.states = kernels.allocate_states(shape, 2, 1, guesses)
        for part in self.states:
            part.fill_(torch.nan)

    def run(self, runs: Sequence[tuple[StateSlot, Tensor]], padding: int = 0) -> Tensor:
        x = torch.nn.functional.pad(torch.cat([rows for _, rows in runs]), [0, 1, 0, padding])
        starts = [0, *accumulate([len(rows) for _, rows in runs] + [0] * padding)]
        seats = [seat for seat, _ in runs] + [StateSlot(0, 0, 0, 0, 0)] * padding
        fields: list[Any] = [*[[0] * len(x)] * 3, starts, seats]
        batch = Batch(*(torch.tensor(field, device=self._kernels.device) for field in fields))
        return self._kernels.gated_delta(
            x.to(self._kernels.device)[:, :-1], self._weights, batch, self.states
        )


def _check_product(kernels: Kernels, x: Tensor, weight: Tensor, scales: Tensor | None, limit: float) -> float:
    ours, theirs, ids = kernels.pack(weight, scales), REFERENCE.pack(weight, scales), torch.tensor([3, -1, 0])
    ids %= len(weight)
    _same(kernels.embed(ids.to(kernels.device), ours), REFERENCE.embed(ids, theirs), "an embedding is wrong")
    together = _in_any_batch(lambda rows: kernels.linear(rows, ours), x.to(kernels.device))
    return _error(together[::13], REFERENCE.linear(x[::13], theirs), limit)


def _in_any_batch(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    together = function(x)
    for rows in 1, 16, 17, 40, 100:  # every tile of a product
        if rows < len(x):
            _same(function(x[-rows:].clone()), together[-rows:])
    return together


def _is_a_card(gpu: Gpu) -> bool:
    return gpu.device.type == "cuda"


def _dtypes(gpu: Gpu) -> list[torch.dtype]:
    return [torch.float32, torch.float16, *([torch.bfloat16] if _is_a_card(gpu) else [])]


def _weight_shapes(gpu: Gpu) -> list[tuple[int, int]]:
    return [(4096, 12288), (1031, 2100), (24576, 1024)] if _is_a_card(gpu) else [(40, 1100), (70, 150)]


def _rows(gpu: Gpu) -> int:
    return 700 if _is_a_card(gpu) else 66


def _with_and_without_float8(gpu: Gpu) -> list[Gpu]:
    return [gpu, replace(gpu, architecture=80)] if gpu.has_float8 else [gpu]


def _error(result: Tensor, expected: Tensor, limit: float) -> float:
    error = float((result.cpu().float() - expected).abs().max() / expected.abs().max())
    if result.shape != expected.shape or not error <= limit:
        raise AssertionError(
            f"{[*result.shape]} {result.dtype} is {error:.1e} from the reference, over {limit}"
        )
    return error


def _same(result: Tensor, expected: Tensor, otherwise: str = "a row depends on its batch") -> None:
    if not torch.equal(result.cpu(), expected.cpu()):
        raise AssertionError(f"{otherwise}, in {[*result.shape]} {result.dtype}")


def _agrees(errors: Sequence[float]) -> str:
    return f"within {max(errors):.0e} of the reference, and batch-invariant"
