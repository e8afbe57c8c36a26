"""Emits the loads that unpack a panel of `integer_layout.py` into registers."""

from typing import NamedTuple

from llvmlite import ir
from numba import types

from leadout.kernels.cpu.codegen import F32, I8, I32, I64, constant, emit_load
from leadout.kernels.cpu.formats import BFLOAT16, FLOAT16, emit_read
from leadout.kernels.cpu.integer_layout import (
    BFLOAT16_SCALES,
    FLOAT16_SCALES,
    FLOAT32_SCALES,
    ZERO_CODE,
    ZERO_VALUE,
    TileKind,
)
from leadout.kernels.cpu.tile import PANEL_COLUMNS

FLOATS = ir.VectorType(F32, PANEL_COLUMNS)
_WORDS = ir.VectorType(I32, PANEL_COLUMNS)
_SCALE_TYPES = {BFLOAT16_SCALES: BFLOAT16, FLOAT16_SCALES: FLOAT16, FLOAT32_SCALES: types.float32}


class Affine(NamedTuple):
    """The float32 vectors that turn codes into weights: `scales * code + offsets`."""

    scales: ir.Value
    offsets: ir.Value


class PanelReader(NamedTuple):
    """Emits loads from one panel. Each gives a vector with a lane for every column."""

    builder: ir.IRBuilder
    kind: TileKind
    part: dict[str, ir.Value]  # the panel's row of its weight's table
    panel: ir.Value

    def load_codes(self, block: ir.Value, word: int) -> ir.Value:
        """Load the codes of four neighbouring inputs of a block, with a byte for each."""
        bits = self.kind.bits
        if bits in (4, 8):
            return self._unpack("codes", bits, block, word, 0)
        low = self._unpack("codes", 4, block, word, 0)
        high = self._unpack("high_bits", bits - 4, block, word, 4)
        return self.builder.or_(low, high)

    def load_group(self, group: ir.Value) -> Affine:
        """Load one group's scales and offsets."""
        builder = self.builder
        scales = self._load_floats("scales", group)
        if self.kind.zero_point == ZERO_VALUE:
            return Affine(scales, self._load_floats("zero_points", group))
        if self.kind.zero_point == ZERO_CODE:
            zero_codes = builder.uitofp(self._load_bytes("zero_points", group), FLOATS)
        else:
            zero_codes = constant(FLOATS, 2.0 ** (self.kind.bits - 1))
        return Affine(scales, builder.fmul(scales, builder.fneg(zero_codes)))

    def load_subgroup(self, subgroup: ir.Value, of_group: Affine) -> Affine:
        """Load the scales and offsets of a K-quant's subgroup, which are multiples of its group's."""
        builder = self.builder
        subscales = builder.sitofp(self._load_bytes("subscales", subgroup), FLOATS)
        sub_zero_points = subscales  # Q6_K's offsets follow its scales
        if self.kind.zero_point == ZERO_VALUE:
            sub_zero_points = builder.sitofp(self._load_bytes("sub_zero_points", subgroup), FLOATS)
        scales = builder.fmul(of_group.scales, subscales)
        return Affine(scales, builder.fmul(of_group.offsets, sub_zero_points))

    def _unpack(self, field: str, width: int, block: ir.Value, word: int, lowest_bit: int) -> ir.Value:
        """Undo `pack_bits` for a word of values of `width` bits. Each goes to `lowest_bit` of its byte."""
        builder = self.builder
        layer, stored_word = divmod(word, width)
        element = builder.add(builder.mul(block, I64(width)), I64(stored_word))
        packed = emit_load(builder, self._address(field, element, 4), _WORDS)
        distance = layer * width - lowest_bit
        shift = builder.lshr if distance >= 0 else builder.shl
        mask = (2**width - 1) * 0x01010101 << lowest_bit
        return builder.and_(shift(packed, constant(_WORDS, abs(distance))), constant(_WORDS, mask))

    def _load_floats(self, field: str, element: ir.Value) -> ir.Value:
        """Load an element in the scales' dtype, as float32."""
        stored_type = _SCALE_TYPES[self.kind.scale_dtype]
        address = self._address(field, element, stored_type.bitwidth // 8)
        return emit_read(self.builder, address, stored_type, PANEL_COLUMNS)

    def _load_bytes(self, field: str, element: ir.Value) -> ir.Value:
        return emit_load(self.builder, self._address(field, element, 1), ir.VectorType(I8, PANEL_COLUMNS))

    def _address(self, field: str, element: ir.Value, itemsize: int) -> ir.Value:
        builder = self.builder
        offset = builder.mul(element, I64(PANEL_COLUMNS * itemsize))
        return builder.gep(self.panel, [builder.add(self.part[field], offset)])
