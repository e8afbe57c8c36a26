"""Integer weights as the back ends receive them: GGUF's, AWQ's, GPTQ's, compressed-tensors' and our own.

In all of those a weight is `scale * code + offset`, with a scale and an offset for each group of an output's
inputs. They differ in how those two are stored, which `IntegerLayout` describes.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from leadout.kernels.constants import QUANT_GROUP_SIZE

# How a group's offset is stored:
#   "midpoint"  not at all. The middle code stands for 0, so the offset is -scale * 2 ** (bits - 1).
#   "code"      as the code that stands for 0, in a byte. The offset is -scale * zero_point.
#   "value"     as the value of code 0, in the scales' dtype.
ZeroPoint = Literal["midpoint", "code", "value"]


class IntegerLayout(NamedTuple):
    """How the codes, scales and zero points of an integer weight are held."""

    bits: int  # 4, 5, 6 or 8
    group_size: int  # inputs that share a scale: a multiple of QUANT_GROUP_SIZE. The last group may be short
    scale_dtype: torch.dtype  # float16, bfloat16 or float32
    zero_point: ZeroPoint
    # In GGUF's K-quants, every 16 or 32 inputs have a signed byte that multiplies their group's scale.
    # With "value" zero points, another byte multiplies the zero point. Other formats have 0 here.
    subgroup_size: int = 0

    @property
    def low_bits(self) -> int:
        """The bits of a code that are packed together. The rest are packed apart, as its high bits."""
        return 8 if self.bits == 8 else 4

    def fields(self, inputs: int) -> dict[str, tuple[int, torch.dtype]]:
        """For each field of `PackedRows` that this layout has, its length and dtype in one row."""
        padded_inputs = math.ceil(inputs / QUANT_GROUP_SIZE) * QUANT_GROUP_SIZE
        num_groups = math.ceil(inputs / self.group_size)
        fields = {"codes": (padded_inputs * self.low_bits // 8, torch.uint8)}
        if self.bits > self.low_bits:
            fields["high_bits"] = (padded_inputs * (self.bits - self.low_bits) // 8, torch.uint8)
        fields["scales"] = (num_groups, self.scale_dtype)
        if self.zero_point == "value":
            fields["zero_points"] = (num_groups, self.scale_dtype)
        if self.zero_point == "code":
            fields["zero_points"] = (num_groups, torch.uint8)
        if self.subgroup_size:
            fields["subscales"] = (padded_inputs // self.subgroup_size, torch.int8)
            if self.zero_point == "value":
                fields["sub_zero_points"] = fields["subscales"]
        return fields

    def row_bytes(self, inputs: int) -> int:
        """The memory that one output takes."""
        return sum(length * dtype.itemsize for length, dtype in self.fields(inputs).values())


class PackedRows(NamedTuple):
    """Rows of an integer weight with their codes packed by `pack_bits`. Every field is [rows, its length]."""

    codes: Tensor
    high_bits: Tensor | None
    scales: Tensor
    zero_points: Tensor | None
    subscales: Tensor | None
    sub_zero_points: Tensor | None


class IntegerRows(NamedTuple):
    """A few rows of an integer weight, with a byte for each code, on their way from a file to a back end."""

    layout: IntegerLayout
    codes: Tensor  # uint8 [rows, inputs]
    scales: Tensor  # [rows, groups]
    zero_points: Tensor | None = None  # [rows, groups]
    subscales: Tensor | None = None  # int8 [rows, subgroups]
    sub_zero_points: Tensor | None = None  # int8 [rows, subgroups]

    def dequantize(self) -> Tensor:
        """The weights that these rows stand for, as float32 [rows, inputs]."""
        layout = self.layout
        inputs = torch.arange(self.codes.shape[1], device=self.codes.device)
        groups = inputs // layout.group_size
        scales = self.scales.float()[:, groups]
        if self.subscales is not None:
            scales = scales * self.subscales[:, inputs // layout.subgroup_size]
        if self.zero_points is None:
            return scales * (self.codes.float() - 2 ** (layout.bits - 1))
        zero_points = self.zero_points.float()[:, groups]
        if layout.zero_point == "code":
            return scales * (self.codes - zero_points)
        if self.sub_zero_points is not None:
            zero_points = zero_points * self.sub_zero_points[:, inputs // layout.subgroup_size]
        return scales * self.codes + zero_points

    def select_inputs(self, inputs: Tensor, group_size: int) -> "IntegerRows":
        """Keep only the columns `inputs`, in that order, and regroup them by `group_size`.

        Each new group must lie within one old group, whose scale it repeats, and subgroups must stay whole.
        """

        def select(field: Tensor | None, old_size: int, new_size: int) -> Tensor | None:
            return None if field is None else field[:, inputs[::new_size] // old_size]

        layout = self.layout
        return IntegerRows(
            layout._replace(group_size=group_size),
            self.codes[:, inputs],
            self.scales[:, inputs[::group_size] // layout.group_size],
            select(self.zero_points, layout.group_size, group_size),
            select(self.subscales, layout.subgroup_size, layout.subgroup_size),
            select(self.sub_zero_points, layout.subgroup_size, layout.subgroup_size),
        )

    def packed(self) -> PackedRows:
        """Pack the codes, after padding them to a multiple of QUANT_GROUP_SIZE inputs."""
        layout = self.layout
        codes = self.codes
        padding = -codes.shape[1] % QUANT_GROUP_SIZE
        if padding:
            codes = torch.nn.functional.pad(codes, (0, padding))
        high_bits = None
        if layout.bits > layout.low_bits:
            high_bits = pack_bits(codes >> layout.low_bits, layout.bits - layout.low_bits)
            codes = codes & 0x0F
        codes = pack_bits(codes, layout.low_bits)
        return PackedRows(
            codes, high_bits, self.scales, self.zero_points, self.subscales, self.sub_zero_points
        )


class IntegerWeight(NamedTuple):
    """An integer weight that is read a few rows at a time as it is packed.

    Unpacked, a 4-bit LM head alone could take gigabytes.
    """

    layout: IntegerLayout
    shape: tuple[int, ...]  # [outputs, inputs], or [experts, outputs, inputs]
    rows: Iterable[IntegerRows]  # one expert's after another's. They can be read only once

    @property
    def num_experts(self) -> int:
        """How many matrices it holds. A dense weight counts as one expert."""
        return math.prod(self.shape[:-2])

    @property
    def outputs(self) -> int:
        return self.shape[-2]

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    def packed_rows(self) -> Iterator[tuple[slice, PackedRows]]:
        """Read and pack the rows. Each batch comes with its place among all the experts' rows."""
        first_row = 0
        for rows in self.rows:
            end_row = first_row + len(rows.codes)
            yield slice(first_row, end_row), rows.packed()
            first_row = end_row

    def dequantize(self) -> Tensor:
        """The whole weight, in float32."""
        return torch.cat([rows.dequantize() for rows in self.rows]).view(self.shape)


def pack_bits(values: Tensor, width: int) -> Tensor:
    """Pack values of 1, 2, 4 or 8 bits: uint8 [rows, inputs] -> uint8 [rows, inputs * width / 8].

    Every QUANT_GROUP_SIZE values fill `4 * width` bytes: the lowest bits of all those bytes first, then the
    next bits. So a shift and a mask of neighbouring bytes give neighbouring values.
    """
    layers = values.unflatten(1, (-1, 8 // width, QUANT_GROUP_SIZE * width // 8))
    packed = layers[:, :, 0]
    for layer in range(1, 8 // width):
        packed = packed | layers[:, :, layer] << layer * width
    return packed.flatten(1)
