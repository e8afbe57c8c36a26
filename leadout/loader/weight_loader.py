"""Loads one rank's shards of a checkpoint's weights, packed for the back end that will use them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.composite import MatrixPart, stack_parts
from leadout.kernels.integer import IntegerWeight
from leadout.kernels.interface import Kernels, Matrix
from leadout.loader.dummy_tensors import DummyTensors
from leadout.loader.quantization import fp8
from leadout.loader.quantization.base import FloatFormat, ScaledWeight, Stack, WeightFormat, concatenate_rows
from leadout.loader.quantization.config import QuantConfig
from leadout.loader.quantization.on_load import format_once_loaded
from leadout.loader.stored_tensor import Shape
from leadout.loader.tensor_files import TensorFiles
from leadout.loader.weights import Rows, row_shards


class _Part(NamedTuple):
    """Neighbouring projections of a stack that one kernel call can multiply."""

    format: WeightFormat | None  # None if the experts' formats differ
    input_order: Tensor | None  # [experts, inputs]
    stack: Stack


class WeightLoader:
    """`Weights` that are read from `files`, which must have been checked against the model.

    It reads one matrix at a time, so that a model passes from the disk to a GPU through little RAM.
    `bits` is what float weights are quantized to as they load, or 0.
    """

    def __init__(
        self,
        files: TensorFiles | DummyTensors,
        dtype: torch.dtype,
        quant_config: QuantConfig,
        kernels: Kernels,
        group: TensorParallelGroup,
        bits: int = 0,
    ) -> None:
        self.dtype = dtype
        self.quant_config = quant_config
        self.kernels = kernels
        self.group = group
        self.files = files
        self._bits = bits

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        return self._load(Stack([row_shards(rows)], inputs, has_experts=False))

    def experts(self, rows_by_expert: Sequence[Rows], inputs: Shard) -> Matrix:
        return self._load(Stack([row_shards(rows) for rows in rows_by_expert], inputs, has_experts=True))

    def vector(self, rows: Rows) -> Tensor:
        parts = [
            self.files.read(name, shard.indices).to(self._float_format(name).dtype)
            for name, shard in row_shards(rows)
        ]
        return concatenate_rows(parts).to(self.kernels.device, torch.float32, copy=True)

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.files.read(name).to(self.kernels.device, dtype, copy=True)

    def ignore(self, prefix: str) -> None:
        """Do nothing, since unused tensors were dealt with when the files were checked."""

    def tie(self, copy: str, original: str) -> None:
        """Do nothing, since tied weights were compared when the files were checked."""

    def _load(self, stack: Stack) -> Matrix:
        """Read and pack a stack. Projections in different formats each keep their own."""
        parts = self._split_into_parts(stack)
        weights = [self._read(part) for part in parts]
        integer_weights = [weight for weight in weights if isinstance(weight, IntegerWeight)]
        if len(integer_weights) == len(parts) and all(part.input_order is None for part in parts):
            matrix = self.kernels.pack_integer(integer_weights)
        else:
            packed = [self._pack(weight, part) for weight, part in zip(weights, parts, strict=True)]
            matrix = stack_parts(packed)
        self.files.release()
        return matrix

    def _split_into_parts(self, stack: Stack) -> list[_Part]:
        """Cut a stack wherever its format or the order of its inputs changes."""
        parts: list[_Part] = []
        for shards in zip(*stack.shards_by_expert, strict=True):  # one projection of every expert
            names = [name for name, _ in shards]
            formats = {self._format(name) for name in names}
            weight_format = formats.pop() if len(formats) == 1 else None
            input_order = self._input_order(weight_format, names, stack.inputs)
            shards_by_expert = [[shard] for shard in shards]
            if parts and parts[-1].format == weight_format and _equal(parts[-1].input_order, input_order):
                earlier = parts.pop().stack.shards_by_expert
                shards_by_expert = [[*before, shard] for before, shard in zip(earlier, shards, strict=True)]
            parts.append(_Part(weight_format, input_order, stack._replace(shards_by_expert=shards_by_expert)))
        return parts

    def _input_order(
        self, weight_format: WeightFormat | None, names: list[str], inputs: Shard
    ) -> Tensor | None:
        """The order of each expert's inputs, [experts, inputs], or None if all are in order."""
        if weight_format is None:
            return None
        orders = [weight_format.input_order(self.files, name) for name in names]
        if all(order is None for order in orders):
            return None
        return torch.stack([torch.arange(inputs.total) if order is None else order for order in orders])

    def _read(self, part: _Part) -> ScaledWeight | IntegerWeight:
        if part.format is not None:
            return part.format.read(self.files, part.stack)
        # One kernel call multiplies all the experts, so those in FP8 beside float ones are dequantized.
        values = [self._read_as_floats(name, shard, part.stack.inputs) for name, shard in part.stack.shards]
        return ScaledWeight.concatenate(part.stack, values, [])

    def _read_as_floats(self, name: str, outputs: Shard, inputs: Shard) -> Tensor:
        weight_format = self.files.formats.get(name) or self._float_format(name)
        if not isinstance(weight_format, FloatFormat | fp8.Fp8Format):
            raise StartupError(f"{name} is quantized otherwise than other experts of its layer.")
        weight = weight_format.read(self.files, Stack([[(name, outputs)]], inputs, has_experts=False))
        if weight.scales is None:
            return weight.values
        return fp8.dequantize(weight.values, weight.scales).to(self.dtype)

    def _pack(self, weight: ScaledWeight | IntegerWeight, part: _Part) -> MatrixPart:
        if isinstance(weight, IntegerWeight):
            matrix = self.kernels.pack_integer([weight])
        elif part.stack.has_experts:
            matrix = self.kernels.pack_experts(*weight)
        else:
            matrix = self.kernels.pack(*weight)
        if part.input_order is None:
            return MatrixPart(matrix)
        return MatrixPart(matrix, part.input_order.to(self.kernels.device))

    def _format(self, name: str) -> WeightFormat:
        stored_format = self.files.formats.get(name) or self._float_format(name)
        return format_once_loaded(name, stored_format, self._bits)

    def _float_format(self, name: str) -> FloatFormat:
        """The format of a tensor that is stored as floats: the model's dtype, unless it has its own."""
        named_format = self.quant_config.named_format(name)
        return named_format if isinstance(named_format, FloatFormat) else FloatFormat(self.dtype)


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)
