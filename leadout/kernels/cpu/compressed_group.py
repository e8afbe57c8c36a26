"""Packs a group of bfloat16 weights into 12 bits each, and unpacks it, in SIMD registers.

A weight's high byte is its sign and the top 7 bits of its exponent. Among neighbouring weights those 7 bits
nearly always lie within 8 of some base, so the high byte fits in 4 bits. A group is four registers of
weights. It is stored as three: two of low bytes, and one of 4-bit codes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from leadout.kernels.cpu.codegen import (
    I8,
    I32,
    I64,
    constant,
    emit_call,
    emit_load,
    emit_splat,
    emit_store,
)
from leadout.kernels.cpu.tile import PANEL_COLUMNS

GROUP_WEIGHTS = 4 * PANEL_COLUMNS
PACKED_GROUP_ELEMENTS = 3 * PANEL_COLUMNS  # of 16 bits
NUM_EXPONENTS = 8  # values of a high byte's exponent bits that a code can stand for

_BYTES = ir.VectorType(I8, 2 * PANEL_COLUMNS)  # one register
_WORDS = ir.VectorType(I32, _BYTES.count // 4)
# A code has the bits of a high byte that vary. Rotated by 4, these are exactly the other bits of a word.
_CODE_BITS = 0x87
_SHUFFLE_BYTES = 16  # x86 interleaves bytes only within this many


@intrinsic
def pack_group(_: Any, weights: Any, base: Any, packed: Any) -> Any:
    """Store a group of `weights` at `packed`. One whose exponent is out of reach of `base` is garbled."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        source, base, destination = args
        bases = emit_splat(builder, base, _BYTES.count)
        codes = []
        for half in range(2):
            first = emit_load(builder, _emit_register_address(builder, source, 2 * half), _BYTES)
            second = emit_load(builder, _emit_register_address(builder, source, 2 * half + 1), _BYTES)
            low_bytes, high_bytes = _emit_shuffle(builder, first, second, _deinterleaving())
            emit_store(builder, _emit_register_address(builder, destination, half), low_bytes)
            codes.append(builder.and_(builder.sub(high_bytes, bases), constant(_BYTES, _CODE_BITS)))
        both_codes = builder.or_(codes[0], _emit_rotate_left(builder, codes[1], 28))
        emit_store(builder, _emit_register_address(builder, destination, 2), both_codes)

    return types.void(weights, types.uint8, packed), generate


@intrinsic
def unpack_group(_: Any, packed: Any, base: Any, weights: Any) -> Any:
    """Undo `pack_group`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        source, base, destination = args
        bases = emit_splat(builder, base, _BYTES.count)
        both_codes = emit_load(builder, _emit_register_address(builder, source, 2), _BYTES)
        for half, codes in enumerate([both_codes, _emit_rotate_left(builder, both_codes, 4)]):
            low_bytes = emit_load(builder, _emit_register_address(builder, source, half), _BYTES)
            high_bytes = builder.add(builder.and_(codes, constant(_BYTES, _CODE_BITS)), bases)
            first, second = _emit_shuffle(builder, low_bytes, high_bytes, _interleaving())
            emit_store(builder, _emit_register_address(builder, destination, 2 * half), first)
            emit_store(builder, _emit_register_address(builder, destination, 2 * half + 1), second)

    return types.void(packed, types.uint8, weights), generate


def _interleaving() -> list[int]:
    """Return the shuffle from a register of low bytes and one of high bytes to two registers of weights."""
    half = _SHUFFLE_BYTES // 2
    order = []
    for register in range(2):
        for start in range(register * half, _BYTES.count, _SHUFFLE_BYTES):
            for low_byte in range(start, start + half):
                order += [low_byte, _BYTES.count + low_byte]
    return order


def _deinterleaving() -> list[int]:
    """Return the shuffle that undoes `_interleaving`."""
    order = _interleaving()
    return [order.index(byte) for byte in range(len(order))]


def _emit_shuffle(
    builder: ir.IRBuilder, first: ir.Value, second: ir.Value, order: list[int]
) -> list[ir.Value]:
    """Rearrange the bytes of two registers into two others."""
    indices = ir.VectorType(I32, _BYTES.count)
    halves = order[: _BYTES.count], order[_BYTES.count :]
    return [builder.shuffle_vector(first, second, indices(half)) for half in halves]


def _emit_rotate_left(builder: ir.IRBuilder, register: ir.Value, bits: int) -> ir.Value:
    """Rotate each 32-bit word of a register."""
    words = builder.bitcast(register, _WORDS)
    rotated = emit_call(
        builder, f"llvm.fshl.v{_WORDS.count}i32", _WORDS, words, words, constant(_WORDS, bits)
    )
    return builder.bitcast(rotated, _BYTES)


def _emit_register_address(builder: ir.IRBuilder, pointer: ir.Value, index: int) -> ir.Value:
    return builder.gep(pointer, [I64(index * PANEL_COLUMNS)])
