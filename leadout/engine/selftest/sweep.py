"""Times the reference pair's matmuls with each tile, beside cuBLAS, and its attention at long contexts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from leadout.engine.selftest.batches import LayerShapes, one_sequence, pages_for
from leadout.engine.selftest.device import Device
from leadout.engine.selftest.item import Finding
from leadout.engine.selftest.models import load_engine
from leadout.engine.selftest.traffic import Traffic, make_request
from leadout.errors import StartupError
from leadout.kernels.gpu import GpuKernels, cublas, matmul, quantization
from leadout.kernels.gpu.tiles import MatmulShape, Tile, candidate_tiles
from leadout.kernels.interface import AttentionParams, KVPages, MatmulInput, Matrix, QuantizedActivations

_MAX_COPIES = 64
_MIN_GAIN = 0.02  # over the default tile. Less may be noise.
_SPLITS = (1, 2, 4, 8)
_MAX_TOKENS_FOR_SPLITS = 128  # beyond which one program runs all the splits anyway
_CUBLAS_TOKEN_ALIGNMENT = 4  # it reads the scales of so many tokens at once
_MAX_ERROR_LENGTH = 200


class _WeightNotingKernels(GpuKernels):
    """Notes a weight of each shape that it multiplies by."""

    def __init__(self, device: Device) -> None:
        super().__init__(device.gpu, device.dtype)
        self.weights: dict[MatmulShape, Matrix] = {}

    def linear(self, x: MatmulInput, weight: Matrix) -> Tensor:
        self.weights.setdefault(self.matmul_shape(weight), weight)
        return super().linear(x, weight)


class _Matmul:
    """One weight's matmul with some number of tokens, by any tile or split."""

    def __init__(self, device: Device, shape: MatmulShape, copies: Sequence[Matrix], num_tokens: int) -> None:
        self._device = device
        self._shape = shape
        self._copies = copies
        self._num_tokens = num_tokens
        x = device.gpu.empty(num_tokens, shape.inputs, dtype=device.dtype).normal_()
        # In serving, the kernel before the matmul has quantized the activations.
        self._x: MatmulInput = x
        if quantization.takes_float8(copies[0]):
            self._x = quantization.quantize_activations(device.gpu, x, copies[0], device.dtype)
        self.tiles = candidate_tiles(device.gpu, shape, num_tokens)[: device.sizes.max_candidates]
        splits = _SPLITS if num_tokens <= _MAX_TOKENS_FOR_SPLITS else ()
        self.splits = splits[: device.sizes.max_candidates]

    def result(self, tile: Tile) -> Tensor:
        return self._kernels(tile).linear(self._x, self._copies[0])

    def seconds(self, tile: Tile) -> float:
        kernels = self._kernels(tile)
        total_s = self._device.seconds(lambda: [kernels.linear(self._x, weight) for weight in self._copies])
        return total_s / len(self._copies)

    def seconds_with_split(self, split_k: int) -> float:
        with patch.object(matmul, "_choose_split_k", lambda *_: split_k):
            return self.seconds(self.tiles[0])

    def cublas_seconds(self) -> float | None:
        """Time `torch._scaled_mm`, or `torch.mm` for a weight with no scales."""
        x = self._x
        data, scales = (x.data, x.scales) if isinstance(x, QuantizedActivations) else (x, None)
        if scales is not None and self._num_tokens % _CUBLAS_TOKEN_ALIGNMENT:
            return None
        total_s = self._device.seconds(
            lambda: [cublas.multiply(data, scales, weight) for weight in self._copies]
        )
        return total_s / len(self._copies)

    def _kernels(self, tile: Tile) -> GpuKernels:
        return GpuKernels(self._device.gpu, self._device.dtype, tiles={self._shape: {self._num_tokens: tile}})


def sweep_matmuls(for_prefill: bool, device: Device) -> Finding:
    """Find the fastest tile for each matmul, and check that no tile changes a bit of the result."""
    token_counts = device.sizes.prefill_sweep_tokens if for_prefill else device.sizes.decode_sweep_tokens
    rows: list[dict[str, Any]] = []
    for shape, weight in _weights(device, generates=True).items():
        weight_bytes = weight.data.nbytes
        copies = [replace(weight, data=weight.data.clone()) for _ in range(_num_copies(device, weight_bytes))]
        for num_tokens in token_counts:
            row = {"shape": shape._asdict(), "tokens": num_tokens, "weight_bytes": weight_bytes}
            rows.append(row | _sweep(_Matmul(device, shape, copies, num_tokens)))

    num_changing = sum(len(row["tiles_that_change_bits"]) for row in rows)
    if num_changing:
        return Finding(f"{num_changing} tiles change the bits of a result", {"rows": rows}, passed=False)
    num_tiles = sum(len(row["tiles"]) for row in rows)
    num_beaten = sum(1 for row in rows if row["best_s"] < row["default_s"])
    return Finding(
        f"{num_tiles} tiles give the same bits, and beat the default in {num_beaten} of {len(rows)} cases",
        {"rows": rows},
    )


def launch_matmuls(device: Device) -> None:
    """Make every launch that `sweep_matmuls` does, so that they can be compiled beforehand."""
    for shape, weight in _weights(device, generates=False).items():
        for num_tokens in (*device.sizes.decode_sweep_tokens, *device.sizes.prefill_sweep_tokens):
            case = _Matmul(device, shape, [weight], num_tokens)
            for tile in case.tiles:
                case.result(tile)
            for split_k in case.splits:
                case.seconds_with_split(split_k)


def sweep_attention(device: Device) -> Finding:
    """Time one sequence's attention as it decodes, verifies and prefills, on scattered pages."""
    rows = []
    for context in device.sizes.contexts:
        rows += _time_attention(device, context)
    longest = next(row for row in rows if row["context"] == device.sizes.contexts[-1])
    rate = longest["cache_bytes"] / longest["seconds"]
    return Finding(f"decoding at {longest['context']:,} tokens reads {rate / 1e9:,.0f} GB/s", {"rows": rows})


def _weights(device: Device, generates: bool) -> dict[MatmulShape, Matrix]:
    """Return a weight of each shape that the pair multiplies by, as serving packs it."""
    sizes = device.sizes
    kernels = _WeightNotingKernels(device)
    settings = {**sizes.check_settings, "enforce_eager": True}
    engine, _ = load_engine(device, sizes.shallow_pair, kernels, timed=False, **settings)
    if generates:  # without it, only the profile runs are seen
        request = make_request(engine, 0, prompt_length=2, reply_length=3, sampled=False)
        Traffic(engine, [request], sizes.shallow_pair.block_size).finish()
    return dict(list(kernels.weights.items())[: sizes.max_candidates])


def _num_copies(device: Device, num_bytes: int) -> int:
    """How many copies of some data to read in turn, so that none is still in the L2 cache, as in a model."""
    return min(math.ceil(device.sizes.sweep_bytes / num_bytes), _MAX_COPIES)


def _sweep(case: _Matmul) -> dict[str, Any]:
    default, *others = case.tiles
    expected = case.result(default)
    times = {default: case.seconds(default)}
    changing = []
    errors = {}
    for tile in others:
        try:
            if torch.equal(case.result(tile), expected):
                times[tile] = case.seconds(tile)
            else:
                changing.append(tile._asdict())
        except StartupError as error:  # it does not compile, or does not fit
            errors[str(tile)] = str(error)
    best = min(times, key=times.__getitem__)
    if times[best] > (1 - _MIN_GAIN) * times[default]:
        best = default

    cublas_s = None
    try:
        cublas_s = case.cublas_seconds()
    except (RuntimeError, ValueError) as error:  # it takes only some shapes, on some GPUs
        errors["cublas"] = str(error)[:_MAX_ERROR_LENGTH]
    return {
        "default_s": times[default],
        "best_s": times[best],
        "best_tile": best._asdict(),
        "cublas_s": cublas_s,
        "tiles": [tile._asdict() | {"seconds": seconds} for tile, seconds in times.items()],
        "tiles_that_change_bits": changing,
        # These round differently, so they are only reported.
        "split_k_s": {split_k: case.seconds_with_split(split_k) for split_k in case.splits},
        "errors": errors,
    }


def _time_attention(device: Device, context: int) -> list[dict[str, Any]]:
    kernels = GpuKernels(device.gpu, device.dtype)
    shapes = LayerShapes.of(device.sizes.pair)
    num_pages = pages_for(context)

    def random_cache() -> KVPages:
        pages = kernels.allocate_pages(num_pages, shapes.kv_heads, shapes.head_size, torch.float16)
        return KVPages(pages.keys.normal_(), pages.values.normal_())

    caches = [random_cache()]
    cache_bytes = 2 * caches[0].keys.nbytes
    caches += [random_cache() for _ in range(_num_copies(device, cache_bytes) - 1)]
    page_table = torch.randperm(num_pages)
    params = AttentionParams(shapes.head_size**-0.5)

    def seconds(num_queries: int) -> float:
        batch = one_sequence(page_table, context - num_queries, num_queries, device.gpu.device)
        queries = device.gpu.empty(num_queries, shapes.heads, shapes.head_size, dtype=torch.float16).normal_()
        total_s = device.seconds(lambda: [kernels.attend(queries, batch, pages, params) for pages in caches])
        return total_s / len(caches)

    return [
        {
            "context": context,
            "queries": num_queries,
            "cache_bytes": cache_bytes,
            "seconds": seconds(num_queries),
        }
        for num_queries in device.sizes.attention_queries
    ]
