"""Sizes a model without loading it, by building it on empty weights."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.kernels.interface import Kernels, Matrix
from leadout.kernels.reference import ReferenceKernels
from leadout.loader.quantization.base import WeightFormat
from leadout.loader.quantization.config import QuantConfig
from leadout.loader.quantization.on_load import format_once_loaded
from leadout.loader.stored_tensor import Shape
from leadout.loader.weights import Rows, row_shards


class WeightInventory:
    """`Weights` that hand out placeholders, and record which tensors a model needs and their memory.

    `bits` is what float weights would be quantized to as they load, or 0.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        quant_config: QuantConfig,
        group: TensorParallelGroup,
        bits: int = 0,
    ) -> None:
        self.kernels: Kernels = ReferenceKernels(torch.device("cpu"))
        self.dtype = dtype
        self.quant_config = quant_config
        self.group = group
        self._bits = bits

        self.shapes: dict[str, Shape] = {}  # of the whole tensors, as the files must hold them
        self.integer_names: set[str] = set()
        self.ignored_prefixes: tuple[str, ...] = ()
        self.tied: dict[str, str] = {}  # the original's name, by the copy's
        self.bytes = 0  # of this rank's shards, once loaded

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        for name, outputs in row_shards(rows):
            self.shapes[name] = (outputs.total, inputs.total)
            self.bytes += self.format_of(name).size_bytes(outputs, inputs)
        return Matrix(torch.empty(0), 0)

    def experts(self, rows_by_expert: Sequence[Rows], inputs: Shard) -> Matrix:
        placeholders = [self.matrix(rows, inputs) for rows in rows_by_expert]
        return placeholders[0]

    def vector(self, rows: Rows) -> Tensor:
        size = 0
        for name, shard in row_shards(rows):
            self.shapes[name] = (shard.total,)
            size += shard.size
        self.bytes += size * torch.float32.itemsize
        return torch.zeros(size)

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        self.shapes[name] = shape
        self.bytes += math.prod(shape) * dtype.itemsize
        if not dtype.is_floating_point:
            self.integer_names.add(name)
        return torch.zeros(shape, dtype=dtype)

    def ignore(self, prefix: str) -> None:
        self.ignored_prefixes += (prefix,)

    def tie(self, copy: str, original: str) -> None:
        self.ignore(copy)
        self.tied[copy] = original

    def format_of(self, name: str) -> WeightFormat:
        """The format that the weight `name` is expected to be held in."""
        return format_once_loaded(name, self.quant_config.expected_format(name, self.dtype), self._bits)
