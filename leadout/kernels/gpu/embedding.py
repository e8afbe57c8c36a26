"""The embedding lookup, from the same packed weight that a tied LM head multiplies by."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.formats import widen_float8
from leadout.kernels.gpu.quantization import scale_arguments
from leadout.kernels.interface import Matrix

_BLOCK = 1024
_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)


def embed(gpu: Gpu, token_ids: Tensor, table: Matrix) -> Tensor:
    """Gather rows of `table` as float32: [tokens] -> [tokens, hidden size]."""
    width = table.data.shape[1]
    out = gpu.empty(len(token_ids), width)
    gpu.launch(_embed_kernel, len(token_ids), triton.cdiv(width, _BLOCK))(
        token_ids, table.data, table.scales, out, width, BLOCK=_BLOCK, **scale_arguments(table)
    )
    return out


@triton.jit
def _embed_kernel(
    token_ids: tensor,
    table: tensor,
    scales: tensor,
    out: tensor,
    width: tensor,
    scale_row_stride: tensor,
    scale_block_stride: tensor,
    OUTPUTS_PER_SCALE: constexpr,
    BLOCK: constexpr,
) -> None:
    """Grid: (tokens, blocks of columns)."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < width
    token_id = tl.load(token_ids + token)
    values = widen_float8(tl.load(table + token_id * width + column, mask, 0.0)).to(tl.float32)
    if scales is not None:
        row_scales = scales + token_id // OUTPUTS_PER_SCALE * scale_row_stride
        values *= tl.load(row_scales + column // _SCALE_BLOCK * scale_block_stride, mask, 0.0)
    tl.store(out + token * width + column, values, mask)
