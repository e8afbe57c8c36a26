"""Conversions between float32 and the narrow formats that weights and KV caches are stored in.

Numba has no narrow floats, so they travel as their bits, and the integer type tells the format:
bfloat16 as uint16, float16 as int16, float8 (e4m3) as uint8, and a pair of MXFP4 codes as int8.
A pair of bfloat16 weights for `bfloat16_dot.py` is a uint32.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from leadout.kernels.constants import FLOAT8_MAX, FLOAT16_MAX
from leadout.kernels.cpu.codegen import F32, I8, I16, I32, constant, emit_call, emit_concatenate, emit_load
from leadout.kernels.cpu.compiler import CPU_FEATURES, IS_ARM64

BFLOAT16 = types.uint16
FLOAT16 = types.int16
FLOAT8 = types.uint8
MXFP4 = types.int8
BFLOAT16_PAIR = types.uint32

# On other CPUs LLVM would call a conversion routine that Numba does not link.
_HAS_FLOAT16_CONVERSION = "f16c" in CPU_FEATURES or IS_ARM64

# The bias of each format's exponent.
_FLOAT32_BIAS = 127
_FLOAT16_BIAS = 15
_FLOAT8_BIAS = 7
_MXFP4_BIAS = 1


@intrinsic
def read(_: Any, pointer: Any) -> Any:
    """Read one number in any format but MXFP4, as float32."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.extract_element(emit_read(builder, args[0], pointer.dtype, 1), I32(0))

    return types.float32(pointer), generate


@intrinsic
def write(_: Any, pointer: Any, value: Any) -> Any:
    """Store one float32 in the pointer's format: float32, or float16 or float8, which saturate."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        destination, number = args
        if pointer.dtype != types.float32:
            number = _emit_narrow(builder, number, pointer.dtype)
        builder.store(number, destination)

    return types.void(pointer, types.float32), generate


def emit_read(builder: ir.IRBuilder, pointer: ir.Value, stored_type: Any, lanes: int) -> ir.Value:
    """Load `lanes` numbers of `stored_type`, and widen them exactly to float32."""
    floats = ir.VectorType(F32, lanes)
    words = ir.VectorType(I32, lanes)
    halves = ir.VectorType(I16, lanes)
    if stored_type == types.float32:
        return emit_load(builder, pointer, floats)
    if stored_type == FLOAT8:
        # By way of float16, whose subnormals, unlike float32's, cost the CPU nothing extra.
        codes = builder.sext(emit_load(builder, pointer, ir.VectorType(I8, lanes)), halves)
        shifted = builder.shl(codes, constant(halves, 7))
        widened = _emit_widen_float16(builder, builder.and_(shifted, constant(halves, 0xBF80)))
        return builder.fmul(widened, constant(floats, 2.0 ** (_FLOAT16_BIAS - _FLOAT8_BIAS)))
    bits = emit_load(builder, pointer, halves)
    if stored_type == BFLOAT16:
        return builder.bitcast(builder.shl(builder.zext(bits, words), constant(words, 16)), floats)
    return _emit_widen_float16(builder, bits)


def emit_read_mxfp4(builder: ir.IRBuilder, pointer: ir.Value, lanes: int) -> ir.Value:
    """Load `lanes / 2` bytes of MXFP4 as float32: the low nibbles first, then the high ones.

    Each code's bits are moved into a float16, so the values are too small by the difference of the
    formats' biases. `emit_read_mxfp4_scales` makes up for that.
    """
    pairs = ir.VectorType(I16, lanes // 2)
    halves = ir.VectorType(I16, lanes)
    codes = builder.zext(emit_load(builder, pointer, ir.VectorType(I8, pairs.count)), pairs)
    low = builder.shl(codes, constant(pairs, 12))
    high = builder.shl(codes, constant(pairs, 8))
    shifted = builder.ashr(emit_concatenate(builder, low, high), constant(halves, 3))
    return _emit_widen_float16(builder, builder.and_(shifted, constant(halves, 0x8E00)))


def emit_read_mxfp4_scales(builder: ir.IRBuilder, pointer: ir.Value, lanes: int) -> ir.Value:
    """Load `lanes` MXFP4 scales, as the float32 factors for the values of `emit_read_mxfp4`.

    A scale above 2^113 would overflow. No real one comes near that.
    """
    words = ir.VectorType(I32, lanes)
    exponents = builder.zext(emit_load(builder, pointer, ir.VectorType(I8, lanes)), words)
    rebiased = builder.add(exponents, constant(words, _FLOAT16_BIAS - _MXFP4_BIAS))
    return builder.bitcast(builder.shl(rebiased, constant(words, 23)), ir.VectorType(F32, lanes))


def _emit_widen_float16(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    """Convert a vector of float16 bit patterns to float32."""
    lanes = bits.type.count
    floats = ir.VectorType(F32, lanes)
    if _HAS_FLOAT16_CONVERSION:
        return builder.fpext(builder.bitcast(bits, ir.VectorType(ir.HalfType(), lanes)), floats)
    words = ir.VectorType(I32, lanes)
    shifted = builder.shl(builder.sext(bits, words), constant(words, 13))
    unscaled = builder.bitcast(builder.and_(shifted, constant(words, 0x8FFFE000)), floats)
    return builder.fmul(unscaled, constant(floats, 2.0 ** (_FLOAT32_BIAS - _FLOAT16_BIAS)))


def _emit_narrow(builder: ir.IRBuilder, value: ir.Value, stored_type: Any) -> ir.Value:
    """Convert one float32 to the bits of the nearest finite float16 or float8."""
    if stored_type == FLOAT16:
        limit = FLOAT16_MAX
        bias = _FLOAT16_BIAS
        dropped_bits = 13
    else:
        limit = FLOAT8_MAX
        bias = _FLOAT8_BIAS
        dropped_bits = 20
    value = emit_call(builder, "llvm.minnum.f32", F32, value, F32(limit))
    value = emit_call(builder, "llvm.maxnum.f32", F32, value, F32(-limit))
    if stored_type == FLOAT16 and _HAS_FLOAT16_CONVERSION:
        return builder.bitcast(builder.fptrunc(value, ir.HalfType()), I16)

    # Adding a number whose last place is the narrow format's, and taking it off again, rounds to even.
    bits = builder.bitcast(value, I32)
    magnitude = emit_call(builder, "llvm.fabs.f32", F32, value)
    power_of_two = builder.bitcast(builder.and_(bits, I32(0x7F800000)), F32)
    smallest_normal = F32(2.0 ** (1 - bias))
    power_of_two = emit_call(builder, "llvm.maxnum.f32", F32, power_of_two, smallest_normal)
    rounder = builder.fmul(power_of_two, F32(2.0**dropped_bits))
    rounded = builder.fsub(builder.fadd(magnitude, rounder), rounder)

    rebiased = builder.fmul(rounded, F32(2.0 ** (bias - _FLOAT32_BIAS)))
    magnitude_bits = builder.lshr(builder.bitcast(rebiased, I32), I32(dropped_bits))
    sign_bit = builder.shl(builder.lshr(bits, I32(31)), I32(stored_type.bitwidth - 1))
    return builder.trunc(builder.or_(sign_bit, magnitude_bits), ir.IntType(stored_type.bitwidth))
