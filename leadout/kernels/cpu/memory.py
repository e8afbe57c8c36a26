"""Pointers, and the number formats that weights and caches are stored in.

Numba has no narrow floats, so they travel as their bits: bfloat16 as uint16, float16 as int16, float8
(e4m3) as uint8, and a pair of MXFP4 codes as int8.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from leadout.kernels.constants import FLOAT8_MAX, FLOAT16_MAX
from leadout.kernels.cpu.compiler import ARCHITECTURE, FEATURES

BFLOAT16, FLOAT16, FLOAT8, MXFP4 = types.uint16, types.int16, types.uint8, types.int8
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()

# Elsewhere LLVM would call a conversion routine that Numba does not link.
_NATIVE_FLOAT16 = "f16c" in FEATURES or ARCHITECTURE in ("aarch64", "arm64")
_FLOAT16_BIAS, _FLOAT8_BIAS, _MXFP4_BIAS = 15, 7, 1


@intrinsic
def at(_: Any, base: Any, index: Any) -> Any:
    """A pointer to `base[index]`. Unlike a slice, it costs no reference count and no check.

    Nor does it keep an array alive: Numba frees one after the last line that names it.
    """

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        given = cgutils.unpack_tuple(b, args[1]) if isinstance(index, types.BaseTuple) else [args[1]]
        if isinstance(base, types.CPointer):
            return b.gep(args[0], given)
        array = context.make_array(base)(context, b, args[0])
        return cgutils.get_item_pointer(context, b, base, array, given + [I64(0)] * (base.ndim - len(given)))

    return types.CPointer(base.dtype)(base, index), generate


@intrinsic
def cast(_: Any, pointer: Any, dtype: Any) -> Any:
    """The same address, as a pointer to numbers of another type."""
    result = types.CPointer(dtype.instance_type)

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return b.bitcast(args[0], context.get_value_type(result))

    return result(pointer, dtype), generate


@intrinsic
def claim(_: Any, counter: Any) -> Any:
    """The next number from a counter that threads share, so that a slowed thread takes less work."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        data = context.make_array(counter)(context, b, args[0]).data
        return b.atomic_rmw("add", data, I64(1), "monotonic")

    return types.int64(counter), generate


@intrinsic
def read(_: Any, pointer: Any) -> Any:
    """One stored number, as float32."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return b.extract_element(emit_read(b, args[0], pointer.dtype, 1), I32(0))

    return types.float32(pointer), generate


@intrinsic
def write(_: Any, pointer: Any, value: Any) -> Any:
    """Store one float32 in a cache."""

    def generate(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        b.store(
            args[1] if pointer.dtype == types.float32 else _emit_narrow(b, args[1], pointer.dtype), args[0]
        )

    return types.void(pointer, types.float32), generate


def emit_call(b: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, signature, name), args)


def emit_prefetch(b: ir.IRBuilder, pointer: ir.Value) -> None:
    line = b.bitcast(pointer, cgutils.voidptr_t)
    emit_call(b, "llvm.prefetch.p0", ir.VoidType(), line, I32(0), I32(2), I32(1))  # data, into L2


def emit_multiply_add(b: ir.IRBuilder, *vectors: ir.Value) -> ir.Value:
    return emit_call(b, f"llvm.fmuladd.v{vectors[0].type.count}f32", vectors[0].type, *vectors)


def emit_splat(b: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    first = b.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, I32(0))
    return b.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def emit_load(b: ir.IRBuilder, pointer: ir.Value, vector: ir.VectorType) -> ir.Value:
    return b.load(b.bitcast(pointer, vector.as_pointer()), align=1)


def emit_store(b: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    b.store(value, b.bitcast(pointer, value.type.as_pointer()), align=4)


def emit_read(b: ir.IRBuilder, pointer: ir.Value, stored: Any, lanes: int) -> ir.Value:
    """`lanes` stored numbers, widened exactly to float32."""
    floats, words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    if stored == types.float32:
        return emit_load(b, pointer, floats)
    halves = ir.VectorType(I16, lanes)
    if stored == FLOAT8:
        # By way of float16, whose subnormals, unlike float32's, cost the CPU nothing extra.
        moved = b.shl(b.sext(emit_load(b, pointer, ir.VectorType(I8, lanes)), halves), halves([7] * lanes))
        widened = _emit_widen_float16(b, b.and_(moved, halves([0xBF80] * lanes)))
        return b.fmul(widened, floats([2.0 ** (_FLOAT16_BIAS - _FLOAT8_BIAS)] * lanes))
    bits = emit_load(b, pointer, halves)
    if stored == BFLOAT16:
        return b.bitcast(b.shl(b.zext(bits, words), words([16] * lanes)), floats)
    return _emit_widen_float16(b, bits)


def emit_read_mxfp4(b: ir.IRBuilder, pointer: ir.Value, lanes: int) -> ir.Value:
    """The low codes of `lanes / 2` bytes and then the high ones, each with its bits moved into a float16."""
    pairs, halves = ir.VectorType(I16, lanes // 2), ir.VectorType(I16, lanes)
    codes = b.zext(emit_load(b, pointer, ir.VectorType(I8, pairs.count)), pairs)
    low, high = (b.shl(codes, pairs([shift] * pairs.count)) for shift in (12, 8))
    moved = b.ashr(
        b.shuffle_vector(low, high, ir.VectorType(I32, lanes)([*range(lanes)])), halves([3] * lanes)
    )
    return _emit_widen_float16(b, b.and_(moved, halves([0x8E00] * lanes)))


def emit_read_mxfp4_scales(b: ir.IRBuilder, pointer: ir.Value, lanes: int) -> ir.Value:
    """Their powers of two, which also make up for float16's bias. No real scale nears the limit, 2^113."""
    words = ir.VectorType(I32, lanes)
    exponents = b.zext(emit_load(b, pointer, ir.VectorType(I8, lanes)), words)
    rebiased = b.add(exponents, words([_FLOAT16_BIAS - _MXFP4_BIAS] * lanes))
    return b.bitcast(b.shl(rebiased, words([23] * lanes)), ir.VectorType(F32, lanes))


def _emit_widen_float16(b: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    lanes = bits.type.count
    floats, words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    if _NATIVE_FLOAT16:
        return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), lanes)), floats)
    moved = b.and_(b.shl(b.sext(bits, words), words([13] * lanes)), words([0x8FFFE000] * lanes))
    return b.fmul(b.bitcast(moved, floats), floats([2.0 ** (127 - _FLOAT16_BIAS)] * lanes))


def _emit_narrow(b: ir.IRBuilder, value: ir.Value, stored: Any) -> ir.Value:
    """The bits of the nearest finite float16 or float8."""
    limit, bias, dropped = (
        (FLOAT16_MAX, _FLOAT16_BIAS, 13) if stored == FLOAT16 else (FLOAT8_MAX, _FLOAT8_BIAS, 20)
    )
    value = emit_call(b, "llvm.minnum.f32", F32, value, F32(limit))
    value = emit_call(b, "llvm.maxnum.f32", F32, value, F32(-limit))
    if stored == FLOAT16 and _NATIVE_FLOAT16:
        return b.bitcast(b.fptrunc(value, ir.HalfType()), I16)
    # Adding a number whose last place is the narrow format's, and taking it off again, rounds to even.
    magnitude = emit_call(b, "llvm.fabs.f32", F32, value)
    binade = b.bitcast(b.and_(b.bitcast(value, I32), I32(0x7F800000)), F32)
    large = b.fmul(emit_call(b, "llvm.maxnum.f32", F32, binade, F32(2.0 ** (1 - bias))), F32(2.0**dropped))
    rebiased = b.fmul(b.fsub(b.fadd(magnitude, large), large), F32(2.0 ** (bias - 127)))
    sign = b.shl(b.lshr(b.bitcast(value, I32), I32(31)), I32(stored.bitwidth - 1))
    return b.trunc(b.or_(sign, b.lshr(b.bitcast(rebiased, I32), I32(dropped))), ir.IntType(stored.bitwidth))
