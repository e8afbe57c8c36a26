"""How the CPU back end holds integer weights, and the table that tells its kernels where everything is.

A weight is one or more parts, side by side, each with an `IntegerLayout` of its own. A part is cut into
panels of PANEL_COLUMNS outputs. A panel holds each field of `PackedRows` in turn, as [elements, columns], so
that a vector load gives one element of every column. An element of the codes or of their high bits is a
32-bit word, which covers four neighbouring inputs. A block is QUANT_GROUP_SIZE inputs.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.cpu.allocator import SlabAllocator
from leadout.kernels.cpu.tile import CACHE_LINE, PANEL_COLUMNS
from leadout.kernels.integer import IntegerLayout, IntegerWeight, PackedRows

# The table holds numbers in place of a layout's dtype and kind of zero point.
BFLOAT16_SCALES = 0
FLOAT16_SCALES = 1
FLOAT32_SCALES = 2
MIDPOINT = 0
ZERO_CODE = 1
ZERO_VALUE = 2
_SCALE_DTYPES = {
    torch.bfloat16: BFLOAT16_SCALES,
    torch.float16: FLOAT16_SCALES,
    torch.float32: FLOAT32_SCALES,
}
_ZERO_POINTS = {"midpoint": MIDPOINT, "code": ZERO_CODE, "value": ZERO_VALUE}

# A part's row in the table. Under the name of each field of `PackedRows` is its offset in a panel, in bytes.
_PART_COLUMNS = (
    "tile",  # the address of the code that multiplies its panels
    "first_byte",
    "panel_bytes",
    "first_output",
    "outputs",
    "bits",
    "blocks_per_group",
    "subgroup_size",
    "scale_dtype",
    "zero_point",
    *PackedRows._fields,
)
PART = np.dtype([(name, np.int64) for name in _PART_COLUMNS])


class TileKind(NamedTuple):
    """What a tile is compiled for: all of a layout but its group size, in the table's numbers."""

    bits: int
    subgroup_size: int
    scale_dtype: int
    zero_point: int

    @classmethod
    def of(cls, layout: IntegerLayout) -> "TileKind":
        scale_dtype = _SCALE_DTYPES[layout.scale_dtype]
        return cls(layout.bits, layout.subgroup_size, scale_dtype, _ZERO_POINTS[layout.zero_point])


def pack_parts(
    parts: Sequence[IntegerWeight], allocator: SlabAllocator, tile_address: Callable[[TileKind], int]
) -> tuple[Tensor, np.ndarray]:
    """Read `parts` into new memory. Returns that, as uint8 [bytes], and the table, [parts] of PART."""
    table = np.zeros(len(parts), PART)
    part_bytes: list[int] = []
    first_output = 0
    for row, part in zip(table, parts, strict=True):
        _describe(row, part)
        row["tile"] = tile_address(TileKind.of(part.layout))
        row["first_byte"] = sum(part_bytes)
        row["first_output"] = first_output
        first_output += part.outputs
        num_panels = part.num_experts * math.ceil(part.outputs / PANEL_COLUMNS)
        part_bytes.append(num_panels * int(row["panel_bytes"]))

    data = allocator.zeros((sum(part_bytes),), torch.uint8)
    for row, part, memory in zip(table, parts, data.split(part_bytes), strict=True):
        _fill_panels(memory.view(-1, int(row["panel_bytes"])), row, part)
    return data, table


def _describe(row: np.void, part: IntegerWeight) -> None:
    """Fill in a part's row of the table, but for its tile and its place among the other parts."""
    layout = part.layout
    row["outputs"] = part.outputs
    row["blocks_per_group"] = layout.group_size // QUANT_GROUP_SIZE
    for name, number in TileKind.of(layout)._asdict().items():
        row[name] = number
    offset = 0
    for name, (length, dtype) in layout.fields(part.inputs).items():
        row[name] = offset
        offset += PANEL_COLUMNS * length * dtype.itemsize
    row["panel_bytes"] = math.ceil(offset / CACHE_LINE) * CACHE_LINE


def _fill_panels(panels: Tensor, row: np.void, part: IntegerWeight) -> None:
    """Read a part's rows into `panels`, uint8 [panels, bytes]."""
    fields = {}  # each a view of [panels, PANEL_COLUMNS, elements]
    for name, (length, dtype) in part.layout.fields(part.inputs).items():
        field = panels.narrow(1, int(row[name]), PANEL_COLUMNS * length * dtype.itemsize)
        element_dtype = torch.int32 if name in ("codes", "high_bits") else dtype
        fields[name] = field.view(element_dtype).unflatten(1, (-1, PANEL_COLUMNS)).mT

    panels_per_expert = len(panels) // part.num_experts
    for place, packed in part.packed_rows():
        rows = torch.arange(place.start, place.stop)
        outputs = rows % part.outputs
        panel_indices = rows // part.outputs * panels_per_expert + outputs // PANEL_COLUMNS
        for name, field in fields.items():
            values = getattr(packed, name).contiguous().view(field.dtype)
            field[panel_indices, outputs % PANEL_COLUMNS] = values
