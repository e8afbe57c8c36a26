"""The narrow number formats that weights, caches and activations are stored in."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from leadout.kernels.constants import FLOAT8_MAX, FLOAT16_MAX, MXFP4_BLOCK

_FLOAT8_MAX, _FLOAT16_MAX = tl.constexpr(FLOAT8_MAX), tl.constexpr(FLOAT16_MAX)
_MXFP4_BLOCK = tl.constexpr(MXFP4_BLOCK)


@triton.jit
def widen(stored: tensor) -> tensor:
    """float8, or its bits, as float16. Anything else is left as it is."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.uint16)
        moved = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        stored = moved.to(tl.float16, bitcast=True) * 256  # the exponents' biases differ by 8
    elif stored.dtype == tl.float8e4nv:
        stored = stored.to(tl.float16)
    return stored


@triton.jit
def widen_mxfp4(pairs: tensor, exponents: tensor) -> tensor:
    """Rows of codes, two to a byte, as float32. Each row has an exponent for each block of them."""
    codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.uint16)
    values = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.float16, bitcast=True).to(tl.float32)
    # An exponent is float32's own, and 14 makes up for float16's bias in the values.
    scales = ((exponents.to(tl.int32) + 14) << 23).to(tl.float32, bitcast=True)
    blocks = values.reshape(exponents.shape[0], exponents.shape[1], _MXFP4_BLOCK)
    return (blocks * scales[:, :, None]).reshape(codes.shape)


@triton.jit
def narrow(values: tensor, dtype: constexpr) -> tensor:
    """float32 `values` in another format. float16 and float8 saturate."""
    if dtype.primitive_bitwidth == 8:
        values = _float8_bits(values).to(dtype, bitcast=True)
    elif dtype == tl.float16:
        values = tl.minimum(tl.maximum(values, -_FLOAT16_MAX), _FLOAT16_MAX)
    return values.to(dtype)


@triton.jit
def write(pointers: tensor, values: tensor, mask: tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def _float8_bits(values: tensor) -> tensor:
    """Rounds to even in integers, so that every card, and the interpreter, gives the same bits."""
    magnitude = tl.minimum(tl.abs(values), _FLOAT8_MAX)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (magnitude + 2.0**14).to(tl.int32, bitcast=True) & 0xF  # that sum's last place is float8's
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (sign | tl.where(magnitude < 2.0**-6, subnormal, normal)).to(tl.uint8)
