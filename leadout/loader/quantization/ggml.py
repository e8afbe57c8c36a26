"""GGUF's quantized types. A row is a run of blocks, each with its own scales before or after its codes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.integer import IntegerLayout, IntegerRows
from leadout.loader.quantization.base import StoredWeight, TensorReader
from leadout.loader.quantization.integer import IntegerFormat
from leadout.loader.stored_tensor import Shape, StoredTensor, require_tensor

_K_BLOCK = 256  # weights in a block of a K-quant
_Fields = tuple[Tensor, ...]  # those of `IntegerRows` after its layout, each [blocks, its length in a block]


def _unpack(packed: Tensor, width: int, run: int) -> Tensor:
    """Unpack values of `width` bits from [blocks, bytes]. In each `run` bytes, the lowest bits come first."""
    shifts = torch.arange(0, 8, width, dtype=torch.uint8)[:, None]
    return (packed.unflatten(1, (-1, 1, run)) >> shifts & 2**width - 1).flatten(1)


def _float16(two_bytes: Tensor) -> Tensor:
    return two_bytes.contiguous().view(torch.float16)


def _q8_0(blocks: Tensor) -> _Fields:
    scale, signed_codes = blocks.split([2, 32], dim=1)
    return signed_codes ^ 0x80, _float16(scale)


def _q4_0(blocks: Tensor) -> _Fields:
    scale, codes = blocks.split([2, 16], dim=1)
    return _unpack(codes, 4, 16), _float16(scale)


def _q4_1(blocks: Tensor) -> _Fields:
    scale, minimum, codes = blocks.split([2, 2, 16], dim=1)
    return _unpack(codes, 4, 16), _float16(scale), _float16(minimum)


def _q5_0(blocks: Tensor) -> _Fields:
    scale, high_bits, low_bits = blocks.split([2, 4, 16], dim=1)
    return _unpack(low_bits, 4, 16) | _unpack(high_bits, 1, 1) << 4, _float16(scale)


def _q5_1(blocks: Tensor) -> _Fields:
    scale, minimum, high_bits, low_bits = blocks.split([2, 2, 4, 16], dim=1)
    return _unpack(low_bits, 4, 16) | _unpack(high_bits, 1, 1) << 4, _float16(scale), _float16(minimum)


def _q4_k(blocks: Tensor) -> _Fields:
    parameters, codes = blocks.split([16, 128], dim=1)
    return _unpack(codes, 4, 32), *_k_parameters(parameters)


def _q5_k(blocks: Tensor) -> _Fields:
    parameters, high_bits, low_bits = blocks.split([16, 32, 128], dim=1)
    return _unpack(low_bits, 4, 32) | _unpack(high_bits, 1, 32) << 4, *_k_parameters(parameters)


def _k_parameters(parameters: Tensor) -> _Fields:
    """The scale, the zero point and their eight 6-bit multipliers each, of Q4_K's or Q5_K's blocks.

    The first four multipliers of each kind have a byte to themselves. The last four share a byte with the
    other kind, and keep their top two bits in the spare bits of the first four.
    """
    scale, minimum, first_scales, first_minimums, shared = parameters.split([2, 2, 4, 4, 4], dim=1)
    subscales = torch.cat([first_scales & 0x3F, shared & 0x0F | first_scales >> 6 << 4], dim=1)
    sub_minimums = torch.cat([first_minimums & 0x3F, shared >> 4 | first_minimums >> 6 << 4], dim=1)
    return _float16(scale), -_float16(minimum), subscales.view(torch.int8), sub_minimums.view(torch.int8)


def _q6_k(blocks: Tensor) -> tuple[Tensor, Tensor, None, Tensor]:
    low_bits, high_bits, subscales, scale = blocks.split([128, 64, 16, 2], dim=1)
    codes = _unpack(low_bits, 4, 64) | _unpack(high_bits, 2, 32) << 4
    return codes, _float16(scale), None, subscales.view(torch.int8)


class _Type(NamedTuple):
    layout: IntegerLayout  # its group is the type's block
    unpack: Callable[[Tensor], tuple[Tensor | None, ...]]


_TYPES = {
    "Q8_0": _Type(IntegerLayout(8, 32, torch.float16, "midpoint"), _q8_0),
    "Q4_0": _Type(IntegerLayout(4, 32, torch.float16, "midpoint"), _q4_0),
    "Q4_1": _Type(IntegerLayout(4, 32, torch.float16, "value"), _q4_1),
    "Q5_0": _Type(IntegerLayout(5, 32, torch.float16, "midpoint"), _q5_0),
    "Q5_1": _Type(IntegerLayout(5, 32, torch.float16, "value"), _q5_1),
    "Q4_K": _Type(IntegerLayout(4, _K_BLOCK, torch.float16, "value", subgroup_size=32), _q4_k),
    "Q5_K": _Type(IntegerLayout(5, _K_BLOCK, torch.float16, "value", subgroup_size=32), _q5_k),
    "Q6_K": _Type(IntegerLayout(6, _K_BLOCK, torch.float16, "midpoint", subgroup_size=16), _q6_k),
}


@dataclass(frozen=True)
class GgmlFormat(IntegerFormat):
    """One of GGUF's types. Its tensors are read as uint8 [outputs, bytes in a row]."""

    type_name: str
    # If llama.cpp's converter moved runs of a weight's inputs: where each run is stored, in our order.
    stored_runs: tuple[int, ...] = ()

    @classmethod
    def named(cls, type_name: str, stored_runs: tuple[int, ...] = ()) -> "GgmlFormat":
        return cls(_TYPES[type_name].layout, type_name, stored_runs)

    def find(self, name: str, shape: Shape, stored: Mapping[str, StoredTensor]) -> StoredWeight | None:
        if name not in stored:
            return None
        require_tensor(stored, name, shape, self.type_name)
        return StoredWeight(self, [name])

    def shard_layout(self, inputs: Shard) -> IntegerLayout:
        layout = super().shard_layout(inputs)
        if not self.stored_runs:
            return layout
        run_length = inputs.total // len(self.stored_runs)
        if run_length % QUANT_GROUP_SIZE:
            raise StartupError(f"Value heads of {run_length} cut through the blocks of {self.type_name}.")
        return layout._replace(group_size=math.gcd(layout.group_size, run_length))

    def read_rows(self, tensors: TensorReader, name: str, rows: slice, inputs: Shard) -> IntegerRows:
        stored = tensors.read(name, rows)
        blocks = stored.reshape(len(stored) * inputs.total // self.layout.group_size, -1)
        fields = [
            None if field is None else field.reshape(len(stored), -1)
            for field in _TYPES[self.type_name].unpack(blocks)
        ]
        whole_rows = IntegerRows(self.layout, *fields)  # type: ignore[arg-type]
        if not self.stored_runs:
            return self.cut_inputs(whole_rows, inputs)
        runs = torch.arange(inputs.total).view(len(self.stored_runs), -1)
        columns = runs[list(self.stored_runs)].flatten()[inputs.indices]
        return whole_rows.select_inputs(columns, self.shard_layout(inputs).group_size)
