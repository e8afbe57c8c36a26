"""Activation functions, plain and gated."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import CLAMP_LIMIT, CLAMP_SLOPE
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import saturating_store

_BLOCK = 1024
_CLAMP_LIMIT = tl.constexpr(CLAMP_LIMIT)
_CLAMP_SLOPE = tl.constexpr(CLAMP_SLOPE)
# GELU's tanh approximation equals x * sigmoid(_GELU_SLOPE * (x + _GELU_CUBIC * x^3)).
_GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715)


def activate(gpu: Gpu, x: Tensor, activation: str, gated: bool, dtype: torch.dtype) -> Tensor:
    """Apply an activation to `x`, [tokens, width], and return the result in `dtype`.

    If `gated`, `x` is [tokens, 2 * width], and the second half multiplies the activation of the first.
    """
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = gpu.empty(len(x), width, dtype=dtype)
    gpu.launch(_activation_kernel, len(x), triton.cdiv(width, _BLOCK))(
        x, x.stride(0), out, width, ACTIVATION=activation, GATED=gated, BLOCK=_BLOCK
    )
    return out


@triton.jit
def _activation_kernel(
    x: tensor,
    x_stride: tensor,
    out: tensor,
    width: tensor,
    ACTIVATION: constexpr,
    GATED: constexpr,
    BLOCK: constexpr,
) -> None:
    """Grid: (tokens, blocks of columns)."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = x + token * x_stride + column
    mask = column < width
    values = tl.load(pointers, mask, 0.0).to(tl.float32)
    if ACTIVATION == "tanh":
        values = tanh(values)
    elif ACTIVATION == "sigmoid":
        values = tl.sigmoid(values)
    elif ACTIVATION == "silu":
        values *= tl.sigmoid(values)
    elif ACTIVATION == "gelu_tanh":
        values *= tl.sigmoid((values + values * values * values * _GELU_CUBIC) * _GELU_SLOPE)
    else:
        tl.static_assert(ACTIVATION == "clamped")
        values = tl.minimum(values, _CLAMP_LIMIT)
        values *= tl.sigmoid(values * _CLAMP_SLOPE)
    if GATED:
        up = tl.load(pointers + width, mask, 0.0).to(tl.float32)
        if ACTIVATION == "clamped":
            up = tl.clamp(up, -_CLAMP_LIMIT, _CLAMP_LIMIT) + 1
        values *= up
    saturating_store(out + token * width + column, values, mask)


@triton.jit
def tanh(x: tensor) -> tensor:
    """Compute tanh by way of sigmoid. Triton has it only in libdevice, which its interpreter lacks."""
    return 2 * tl.sigmoid(2 * x) - 1
