"""compressed-tensors' integer weights: packed into 32-bit words, or as plain int8. `fp8.py` has its FP8."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from leadout.distributed.shard import Shard
from leadout.kernels.integer import IntegerRows
from leadout.loader.quantization.base import StoredWeight, TensorReader
from leadout.loader.quantization.integer import (
    ReorderableFormat,
    covering_words,
    group_size_of,
    unpack_words,
)
from leadout.loader.stored_tensor import FLOAT_DTYPES, TORCH_DTYPES, Shape, StoredTensor, require_tensor

_SIGN_BIT = 0x80  # flipping it adds 128 to a signed byte


@dataclass(frozen=True)
class CompressedIntegerFormat(ReorderableFormat):
    """`weight_packed` is [outputs, inputs * bits / 32], or else `weight` is int8 [outputs, inputs].

    `weight_scale` is [outputs, groups], or a single value. An asymmetric weight has a `weight_zero_point` for
    each scale, which is packed along the outputs if the codes are packed.
    """

    is_packed: bool = True

    def find(self, name: str, shape: Shape, stored: Mapping[str, StoredTensor]) -> StoredWeight | None:
        outputs, inputs = shape
        is_packed = f"{name}_packed" in stored
        if is_packed:
            # Each of a config's groups has its own scheme, so the tensors decide.
            has_8_bits = stored[f"{name}_packed"].shape[-1:] == (math.ceil(inputs / 4),)
            bits = 8 if has_8_bits else 4
            require_tensor(stored, f"{name}_packed", (outputs, math.ceil(inputs * bits / 32)), "I32")
        elif name in stored and stored[name].dtype == "I8":
            bits = 8
            require_tensor(stored, name, shape, "I8")
        else:
            return None

        scales = stored.get(f"{name}_scale")
        num_groups = scales.shape[-1] if scales and scales.shape else 1
        is_single_scale = scales is not None and math.prod(scales.shape) == 1
        scale_shape = scales.shape if scales and is_single_scale else (outputs, num_groups)
        scales = require_tensor(stored, f"{name}_scale", scale_shape, *FLOAT_DTYPES)

        has_zero_points = f"{name}_zero_point" in stored
        if has_zero_points and is_packed and not is_single_scale:
            require_tensor(stored, f"{name}_zero_point", (math.ceil(outputs * bits / 32), num_groups), "I32")
        elif has_zero_points:
            require_tensor(stored, f"{name}_zero_point", scale_shape, "I8")

        layout = self.layout._replace(
            bits=bits,
            group_size=group_size_of(scales, num_groups, inputs, self.layout.group_size),
            scale_dtype=TORCH_DTYPES[scales.dtype],
            zero_point="code" if has_zero_points else "midpoint",
        )
        found = replace(self, layout=layout, is_packed=is_packed)
        if f"{name}_g_idx" in stored:
            require_tensor(stored, f"{name}_g_idx", (inputs,), "I32")
            found = replace(found, group_index_suffix=".weight_g_idx")
        names = [name + suffix for suffix in ("", "_packed", "_shape", "_scale", "_zero_point", "_g_idx")]
        return StoredWeight(found, [name for name in names if name in stored])

    def read_rows(self, tensors: TensorReader, name: str, rows: slice, inputs: Shard) -> IntegerRows:
        bits = self.layout.bits
        if self.is_packed:
            codes = unpack_words(tensors.read(f"{name}_packed", rows), bits)[:, : inputs.total]
        else:
            codes = tensors.read(name, rows).view(torch.uint8) ^ _SIGN_BIT
        scales = _rows_of(tensors.read(f"{name}_scale"), rows)
        whole_rows = IntegerRows(self.layout, codes, scales)
        if self.layout.zero_point == "code":
            whole_rows = whole_rows._replace(zero_points=self._read_zero_points(tensors, name, rows))
        return self.sort_and_cut_inputs(tensors, name, whole_rows, inputs)

    def _read_zero_points(self, tensors: TensorReader, name: str, rows: slice) -> torch.Tensor:
        """The unsigned codes that stand for 0, [rows, groups]."""
        bits = self.layout.bits
        stored = tensors.read(f"{name}_zero_point")
        if stored.dtype == torch.int8:
            return (_rows_of(stored, rows).int() + 2 ** (bits - 1)).to(torch.uint8)
        words, within_words = covering_words(rows, bits)
        return unpack_words(stored[words].T, bits)[:, within_words].T


def _rows_of(parameters: torch.Tensor, rows: slice) -> torch.Tensor:
    """Some outputs' scales or zero points, [rows, groups]. A single value serves them all."""
    if parameters.numel() == 1:
        return parameters.reshape(1, 1).expand(rows.stop - rows.start, 1)
    return parameters[rows]
