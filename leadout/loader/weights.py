"""Hands a model its tensors by name: one rank's share of each, packed for the back end that will use it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.constants import MXFP4_BLOCK
from leadout.kernels.interface import Kernels, Matrix, QuantizingKernels, quantized_bytes
from leadout.kernels.reference import ReferenceKernels
from leadout.loader.quantization import fp8
from leadout.loader.tensor_files import Shape, TensorFiles

Rows = Mapping[str, Shard | list[Shard]]  # for each tensor's name, the run or runs of its rows to take

# Only the files know which weights are FP8, but by custom those of the layers' large projections are.
CUSTOMARY_FP8 = re.compile(r"_proj(_qkv|_z)?\.weight$")
# Under `quantization`, what chooses experts or sets a recurrence's rates is small, and is left exact.
_NEVER_ROUNDED = re.compile(r"(\.gate|\.gate\.wg|_gate|router|router\.proj|in_proj_[ab]|centroids)\.weight$")
_TOKEN_TABLE = re.compile(r"(embed_\w+|lm_head|wte|wpe)\.weight$")


def _bits_for(name: str, bits: int) -> int:
    """0 leaves a matrix as it is. An error in a token table reaches the logits directly, so it keeps 8."""
    return 0 if not bits or _NEVER_ROUNDED.search(name) else 8 if _TOKEN_TABLE.search(name) else bits


def runs(rows: Rows) -> list[tuple[str, Shard]]:
    return [
        (name, run) for name, each in rows.items() for run in (each if isinstance(each, list) else [each])
    ]


class Weights(Protocol):
    """Several tensors' rows come stacked into one, so that one product serves them all."""

    kernels: Kernels
    group: TensorParallelGroup
    dtype: torch.dtype  # of the weights that are not quantised
    layout: fp8.Layout | None  # of those that are

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix: ...

    def experts(self, each: Sequence[Rows], inputs: Shard) -> Matrix: ...

    def vector(self, rows: Rows) -> Tensor: ...

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        """All of a small one, with no rounding. It may hold integers, if `dtype` does."""

    def ignore(self, prefix: str) -> None:
        """Tensors whose names start so are of no use, and it is no error if the files hold them."""

    def tie(self, copy: str, original: str) -> None:
        """One matrix serves for both. If the files hold the copy too, it must not differ."""


class Inventory:
    """Weights that hold nothing. Building a model on them lists the tensors that it needs, and their size."""

    def __init__(
        self, dtype: torch.dtype, layout: fp8.Layout | None, group: TensorParallelGroup, bits: int = 0
    ) -> None:
        self.kernels: Kernels = ReferenceKernels(torch.device("cpu"))
        self.dtype, self.layout, self.group, self._bits = dtype, layout, group, bits
        self.shapes: dict[str, Shape] = {}
        self.integers: set[str] = set()
        self.ignored: tuple[str, ...] = ()
        self.tied: dict[str, str] = {}
        self.bytes = 0

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        for name, share in runs(rows):
            self.shapes[name] = share.total, inputs.total
            self.bytes += share.size * self._row_bytes(name, inputs)
        return Matrix(torch.empty(0), 0)

    def experts(self, each: Sequence[Rows], inputs: Shard) -> Matrix:
        matrices = [self.matrix(rows, inputs) for rows in each]
        return matrices[0]

    def vector(self, rows: Rows) -> Tensor:
        self.shapes |= {name: (share.total,) for name, share in runs(rows)}
        size = sum(share.size for _, share in runs(rows))
        self.bytes += size * torch.float32.itemsize
        return torch.zeros(size)

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        self.shapes[name] = shape
        self.bytes += math.prod(shape) * dtype.itemsize
        if not dtype.is_floating_point:
            self.integers.add(name)
        return torch.zeros(shape, dtype=dtype)

    def ignore(self, prefix: str) -> None:
        self.ignored += (prefix,)

    def tie(self, copy: str, original: str) -> None:
        self.ignore(copy)
        self.tied[copy] = original

    def _row_bytes(self, name: str, inputs: Shard) -> int:
        if bits := _bits_for(name, self._bits):
            return quantized_bytes(inputs.size, bits)
        if self.layout == "mxfp4" and ".experts." in name:
            return inputs.size // 2 + _mxfp4_blocks(inputs).size
        if self.layout in (None, "mxfp4") or not CUSTOMARY_FP8.search(name):
            return inputs.size * self.dtype.itemsize
        scales = fp8.block_columns(inputs).size if self.layout == "block" else 1
        return inputs.size + scales * torch.float32.itemsize


class Loader:
    """Reads one matrix at a time, so that a model goes from the disk to a card through little RAM."""

    def __init__(
        self,
        files: TensorFiles,
        dtype: torch.dtype,
        layout: fp8.Layout | None,
        kernels: Kernels,
        group: TensorParallelGroup,
        bits: int = 0,
    ) -> None:
        self._files, self.dtype, self.layout, self.kernels, self.group = files, dtype, layout, kernels, group
        self._bits = bits

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        values, scales = self._stacked(runs(rows), inputs)
        return self._rounded(rows, values[None], scales) or self.kernels.pack(values, scales)

    def experts(self, each: Sequence[Rows], inputs: Shard) -> Matrix:
        values, scales = self._stacked([run for rows in each for run in runs(rows)], inputs)
        values = values.unflatten(0, (len(each), -1))
        scales = None if scales is None else scales.unflatten(0, (len(each), -1))
        return self._rounded(each[0], values, scales) or self.kernels.pack_experts(values, scales)

    def vector(self, rows: Rows) -> Tensor:
        parts = [self._files.read(name)[share.indices].to(self.dtype) for name, share in runs(rows)]
        return _stack(parts).to(self.kernels.device, torch.float32, copy=True)

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._files.read(name).to(self.kernels.device, dtype, copy=True)

    def ignore(self, prefix: str) -> None:
        pass

    def tie(self, copy: str, original: str) -> None:
        pass

    def _rounded(self, rows: Rows, values: Tensor, scales: Tensor | None) -> Matrix | None:
        """One with scales is narrow already, even if the config does not say so."""
        bits = _bits_for(next(iter(rows)), self._bits) if scales is None else 0
        return (
            self.kernels.pack_quantized(values, bits)
            if bits and isinstance(self.kernels, QuantizingKernels)
            else None
        )

    def _stacked(self, rows: list[tuple[str, Shard]], inputs: Shard) -> tuple[Tensor, Tensor | None]:
        parts = [self._part(name, share, inputs) for name, share in rows]
        self._files.release()
        scales = [each for _, each in parts if each is not None]
        if len(scales) == len(parts):
            columns = max(each.shape[1] for each in scales)
            return _stack([part for part, _ in parts]), torch.cat(
                [each.expand(-1, columns) for each in scales]
            )
        # A stack has one dtype, so FP8 parts beside wider ones are widened.
        widened = (part if each is None else fp8.widen(part, each) for part, each in parts)
        return _stack([part.to(self.dtype) for part in widened]), None

    def _part(self, name: str, rows: Shard, inputs: Shard) -> tuple[Tensor, Tensor | None]:
        values = self._files.read(name)[rows.indices]
        if name not in self._files.scales:
            return values[:, inputs.indices], None
        scales = self._files.read(self._files.scales[name])
        if values.dtype != torch.uint8:
            return values[:, inputs.indices], fp8.scales_by_row(scales, rows, inputs)
        blocks = _mxfp4_blocks(inputs)
        return values[:, blocks.times(MXFP4_BLOCK // 2).indices], scales[rows.indices, blocks.indices]


def _mxfp4_blocks(inputs: Shard) -> Shard:
    if any(edge % MXFP4_BLOCK for edge in inputs):
        raise StartupError(
            f"its MXFP4 scales cover {MXFP4_BLOCK} inputs each, and a rank would hold {inputs.size} of "
            f"{inputs.total}."
        )
    return Shard(*(edge // MXFP4_BLOCK for edge in inputs))


def _stack(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()
