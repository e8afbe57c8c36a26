"""FP8 quantization: of activations before a matmul, and of weights as they load.

Activations have a scale for each SCALE_BLOCK inputs of each token, so that a token does not depend on its
batch. A weight's scales are [outputs or blocks of outputs, 1 or blocks of inputs], with any strides.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import FLOAT8_MAX, SCALE_BLOCK
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import saturating_cast, saturating_store
from leadout.kernels.gpu.tiles import MAX_BLOCK_M
from leadout.kernels.interface import MatmulInput, Matrix, QuantizedActivations

_QUANTIZE_BLOCK_M = 8

_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)
_FLOAT8_MAX = tl.constexpr(FLOAT8_MAX)
_MIN_MAGNITUDE = tl.constexpr(1e-20)  # keeps the scale of a block of zeros from being 0


def takes_float8(weight: Matrix) -> bool:
    """Return whether a weight is multiplied on FP8 tensor cores, and so needs FP8 activations."""
    return weight.data.dtype == torch.float8_e4m3fn


class ActivationBuffers:
    """Where a kernel writes activations, [tokens, width], in the forms that the `consumers` multiply by.

    That is FP8 with scales, or `dtype`, or both. With no consumers it is `dtype`.
    """

    def __init__(
        self, gpu: Gpu, num_tokens: int, width: int, dtype: torch.dtype, consumers: Sequence[Matrix]
    ) -> None:
        self.num_tokens = num_tokens
        self.width = width
        self._dtype = dtype
        self._unquantized: Tensor | None = None
        self._quantized: Tensor | None = None
        self._scales: Tensor | None = None
        float8_consumers = [weight for weight in consumers if takes_float8(weight)]
        if float8_consumers:
            self._quantized = gpu.empty(num_tokens, width, dtype=torch.float8_e4m3fn)
            # A matmul's last tile reads scales beyond the last token's, since a mask would cost registers.
            num_blocks = triton.cdiv(width, SCALE_BLOCK)
            num_scales = num_blocks * num_tokens
            self._scales = gpu.empty(num_scales + MAX_BLOCK_M)[:num_scales].view(num_blocks, num_tokens)
        if not consumers or len(float8_consumers) < len(consumers):
            self._unquantized = gpu.empty(num_tokens, width, dtype=dtype)

    @property
    def launch_arguments(self) -> dict[str, object]:
        """The keyword arguments of a kernel that passes them on to `store_activations`."""
        return {
            "out": self._unquantized,
            "out_float8": self._quantized,
            "out_scales": self._scales,
            "OUT_DTYPE": getattr(tl, str(self._dtype).removeprefix("torch.")),
        }

    @property
    def result(self) -> MatmulInput:
        """What the kernel has written."""
        if self._quantized is None or self._scales is None:
            assert self._unquantized is not None
            return self._unquantized
        return QuantizedActivations(self._quantized, self._scales, self._unquantized)


@triton.jit
def store_activations(
    out: tensor,
    out_float8: tensor,
    out_scales: tensor,
    values: tensor,
    token: tensor,
    block: tensor,
    num_tokens: tensor,
    width: tensor,
    OUT_DTYPE: constexpr,
) -> None:
    """Store float32 `values`, [rows, SCALE_BLOCK], in the `ActivationBuffers` that are not None.

    A row is one block of one token's columns, and `token` and `block` are [rows, 1] or scalars. Values are
    rounded to OUT_DTYPE first, so they get the bits that quantizing them in another launch would give.
    """
    token += tl.zeros((values.shape[0], 1), token.dtype)
    block += tl.zeros((values.shape[0], 1), block.dtype)
    column = block * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)[None, :]
    offsets = token.to(tl.int64) * width + column
    mask = (token < num_tokens) & (column < width)
    rounded = saturating_cast(values, OUT_DTYPE)
    if out is not None:
        tl.store(out + offsets, rounded, mask)
    if out_float8 is not None:
        widened = tl.where(mask, rounded.to(tl.float32), 0.0)
        scale = tl.maximum(tl.max(tl.abs(widened), 1)[:, None], _MIN_MAGNITUDE) / _FLOAT8_MAX
        saturating_store(out_float8 + offsets, widened / scale, mask)
        has_scale = (token < num_tokens) & (block * _SCALE_BLOCK < width)
        tl.store(out_scales + block * num_tokens + token, scale, has_scale)


def quantize_activations(gpu: Gpu, x: Tensor, weight: Matrix, dtype: torch.dtype) -> QuantizedActivations:
    """Round `x`, [tokens, inputs], to `dtype`, and quantize it for a weight that `takes_float8`."""
    num_tokens, inputs = x.shape
    buffers = ActivationBuffers(gpu, num_tokens, inputs, dtype, [weight])
    grid = (triton.cdiv(num_tokens, _QUANTIZE_BLOCK_M), triton.cdiv(inputs, SCALE_BLOCK))
    gpu.launch(_quantize_fp8_kernel, *grid)(
        x, num_tokens, inputs, BLOCK_M=_QUANTIZE_BLOCK_M, **buffers.launch_arguments
    )
    assert isinstance(buffers.result, QuantizedActivations)
    return buffers.result


@triton.jit(do_not_specialize=["num_tokens"])
def _quantize_fp8_kernel(
    x: tensor,
    num_tokens: tensor,
    inputs: tensor,
    out: tensor,
    out_float8: tensor,
    out_scales: tensor,
    OUT_DTYPE: constexpr,
    BLOCK_M: constexpr,
) -> None:
    """Grid: (tiles of tokens, blocks of inputs)."""
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    block = tl.program_id(1)
    column = block * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)[None, :]
    mask = (token < num_tokens) & (column < inputs)
    values = tl.load(x + token.to(tl.int64) * inputs + column, mask, 0.0).to(tl.float32)
    store_activations(out, out_float8, out_scales, values, token, block, num_tokens, inputs, OUT_DTYPE)


def quantize_weight(gpu: Gpu, weight: Matrix) -> Matrix:
    """Return an FP8 copy of an unquantized weight, with a scale for each square block."""
    outputs, inputs = weight.data.shape
    data = gpu.empty(outputs, inputs, dtype=torch.float8_e4m3fn)
    scales = gpu.empty(triton.cdiv(outputs, SCALE_BLOCK), triton.cdiv(inputs, SCALE_BLOCK))
    gpu.launch(_quantize_weight_kernel, *scales.shape)(
        weight.data, data, scales, outputs, inputs, num_warps=8
    )
    return Matrix(data, outputs, scales)


@triton.jit
def _quantize_weight_kernel(
    weight: tensor, out: tensor, scales: tensor, outputs: tensor, inputs: tensor
) -> None:
    """Grid: (blocks of outputs, blocks of inputs)."""
    row = tl.program_id(0) * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)[:, None]
    column = tl.program_id(1) * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)[None, :]
    offsets = row.to(tl.int64) * inputs + column
    mask = (row < outputs) & (column < inputs)
    values = tl.load(weight + offsets, mask, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), _MIN_MAGNITUDE) / _FLOAT8_MAX
    saturating_store(out + offsets, values / scale, mask)
    tl.store(scales + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), scale)


def has_square_blocks(scales: Tensor) -> bool:
    """Return whether each SCALE_BLOCK rows of FP8 scales, [..., outputs, blocks of inputs], are all alike."""
    if scales.is_meta:  # it has no values, so it is taken for what checkpoints with block scales hold
        return scales.shape[-1] > 1
    first_rows = scales[..., ::SCALE_BLOCK, :]
    repeated = first_rows.repeat_interleave(SCALE_BLOCK, dim=-2)
    return torch.equal(repeated[..., : scales.shape[-2], :], scales)


def scale_arguments(weight: Matrix) -> dict[str, int]:
    """Return the keyword arguments that tell a kernel how a weight's scales are laid out."""
    if weight.scales is None:
        return {"scale_row_stride": 0, "scale_block_stride": 0, "OUTPUTS_PER_SCALE": 1}
    num_rows, num_blocks = weight.scales.shape[-2:]
    return {
        "scale_row_stride": weight.scales.stride(-2),
        "scale_block_stride": weight.scales.stride(-1) if num_blocks > 1 else 0,
        "OUTPUTS_PER_SCALE": 1 if num_rows == weight.outputs else SCALE_BLOCK,
    }
