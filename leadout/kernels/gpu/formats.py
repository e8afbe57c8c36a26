"""Conversions to and from the narrow formats that weights, KV caches and activations are stored in."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from leadout.kernels.constants import FLOAT8_MAX, FLOAT16_MAX, MXFP4_BLOCK

_FLOAT8_MAX = tl.constexpr(FLOAT8_MAX)
_FLOAT16_MAX = tl.constexpr(FLOAT16_MAX)
_MXFP4_BLOCK = tl.constexpr(MXFP4_BLOCK)


@triton.jit
def widen_float8(stored: tensor) -> tensor:
    """Convert FP8, or its bits as uint8, to float16. Any other dtype is returned as it is."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        float16_bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        stored = float16_bits.to(tl.float16, bitcast=True) * 256  # the exponents' biases differ by 8
    elif stored.dtype == tl.float8e4nv:
        stored = stored.to(tl.float16)
    return stored


@triton.jit
def dequantize_mxfp4(packed: tensor, exponents: tensor) -> tensor:
    """Convert MXFP4, [rows, k / 2] with `exponents` [rows, k / MXFP4_BLOCK], to float32 [rows, k]."""
    codes = tl.interleave(packed & 15, packed >> 4).to(tl.uint16)
    float16_bits = ((codes & 8) << 12) | ((codes & 7) << 9)
    values = float16_bits.to(tl.float16, bitcast=True).to(tl.float32)
    # An exponent has float32's own bias, and the 14 makes up for float16's bias in the values.
    scales = ((exponents.to(tl.int32) + 14) << 23).to(tl.float32, bitcast=True)
    blocks = values.reshape(exponents.shape[0], exponents.shape[1], _MXFP4_BLOCK)
    return (blocks * scales[:, :, None]).reshape(codes.shape)


@triton.jit
def saturating_cast(values: tensor, dtype: constexpr) -> tensor:
    """Convert float32 to `dtype`, saturating if that is float16, FP8 or FP8's bits as uint8."""
    if dtype.primitive_bitwidth == 8:
        values = _float8_bits(values).to(dtype, bitcast=True)
    elif dtype == tl.float16:
        values = tl.minimum(tl.maximum(values, -_FLOAT16_MAX), _FLOAT16_MAX)
    return values.to(dtype)


@triton.jit
def saturating_store(pointers: tensor, values: tensor, mask: tensor) -> None:
    """Store float32 `values` in the pointers' dtype, by way of `saturating_cast`."""
    tl.store(pointers, saturating_cast(values, pointers.dtype.element_ty), mask)


@triton.jit
def _float8_bits(values: tensor) -> tensor:
    """Round float32 to the nearest even FP8, as uint8.

    It works in integers, so that every GPU, and the interpreter, gives the same bits.
    """
    magnitude = tl.minimum(tl.abs(values), _FLOAT8_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # that sum's last place is FP8's
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (sign | tl.where(magnitude < 2.0**-6, subnormal, normal)).to(tl.uint8)
