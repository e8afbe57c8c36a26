"""Activation functions, plain and gated."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import CLAMP_LIMIT, CLAMP_SLOPE, SCALE_BLOCK
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.quantization import ActivationBuffers, store_activations

_BLOCKS_PER_PROGRAM = 8
_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)
_CLAMP_LIMIT = tl.constexpr(CLAMP_LIMIT)
_CLAMP_SLOPE = tl.constexpr(CLAMP_SLOPE)
# GELU's tanh approximation equals x * sigmoid(_GELU_SLOPE * (x + _GELU_CUBIC * x^3)).
_GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715)


def activate(gpu: Gpu, x: Tensor, activation: str, buffers: ActivationBuffers) -> None:
    """Apply an activation to `x`, [tokens, width], and write the result to `buffers`.

    If `x` is twice as wide as they are, its second half multiplies the activation of the first.
    """
    num_tokens = buffers.num_tokens
    width = buffers.width
    gpu.launch(_activation_kernel, num_tokens, triton.cdiv(width, _BLOCKS_PER_PROGRAM * SCALE_BLOCK))(
        x,
        x.stride(0),
        num_tokens,
        width,
        ACTIVATION=activation,
        GATED=x.shape[1] == 2 * width,
        BLOCKS=_BLOCKS_PER_PROGRAM,
        **buffers.launch_arguments,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def _activation_kernel(
    x: tensor,
    x_stride: tensor,
    num_tokens: tensor,
    width: tensor,
    out: tensor,
    out_float8: tensor,
    out_scales: tensor,
    OUT_DTYPE: constexpr,
    ACTIVATION: constexpr,
    GATED: constexpr,
    BLOCKS: constexpr,
) -> None:
    """Grid: (tokens, tiles of columns)."""
    token = tl.program_id(0)
    block = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    column = block * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)[None, :]
    pointers = x + token.to(tl.int64) * x_stride + column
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
    store_activations(out, out_float8, out_scales, values, token, block, num_tokens, width, OUT_DTYPE)


@triton.jit
def tanh(x: tensor) -> tensor:
    """Compute tanh by way of sigmoid. Triton has it only in libdevice, which its interpreter lacks."""
    return 2 * tl.sigmoid(2 * x) - 1
