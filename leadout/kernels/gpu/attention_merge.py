"""The last step of split-KV attention: it merges the splits, applies any gate, and quantizes the result."""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.gpu.quantization import ActivationBuffers, store_activations

LOG2_E = tl.constexpr(math.log2(math.e))
NO_SCORE = tl.constexpr(-1e30)  # below any score, yet finite, so that its differences are too
_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)


class SplitResults(NamedTuple):
    """Attention to each KV split alone. A row is token * queries for each KV head + head in the group."""

    outputs: Tensor  # [KV heads, splits, rows, head size], undefined where a row has no keys in the split
    lses: Tensor  # [KV heads, splits, rows] log-sum-exps in base 2, at most NO_SCORE where it has none


def merge_splits(
    gpu: Gpu,
    splits: SplitResults,
    starts: Tensor,
    sinks: Tensor | None,
    gate: Tensor | None,
    buffers: ActivationBuffers,
) -> None:
    """Write attention's output to `buffers`, multiplied by the sigmoid of `gate` if there is one.

    Both are [tokens, heads * head size]. A padding token comes out as 0.
    """
    kv_heads, num_splits, num_rows, head_size = splits.outputs.shape
    queries_per_kv = num_rows // buffers.num_tokens
    gpu.launch(_merge_splits_kernel, buffers.num_tokens, triton.cdiv(buffers.width, SCALE_BLOCK))(
        splits.outputs,
        splits.lses,
        starts,
        sinks,
        gate,
        0 if gate is None else gate.stride(0),
        buffers.num_tokens,
        len(starts) - 1,
        SPLITS=num_splits,
        KV_HEADS=kv_heads,
        QUERIES_PER_KV=queries_per_kv,
        HEAD_SIZE=head_size,
        BLOCK_IN_ONE_HEAD=head_size % SCALE_BLOCK == 0,
        num_warps=2,
        **buffers.launch_arguments,
    )


@triton.jit(do_not_specialize=["starts", "num_tokens", "num_sequences"])
def _merge_splits_kernel(
    split_outputs: tensor,
    split_lses: tensor,
    starts: tensor,
    sinks: tensor,
    gate: tensor,
    gate_stride: tensor,
    num_tokens: tensor,
    num_sequences: tensor,
    out: tensor,
    out_float8: tensor,
    out_scales: tensor,
    OUT_DTYPE: constexpr,
    SPLITS: constexpr,
    KV_HEADS: constexpr,
    QUERIES_PER_KV: constexpr,
    HEAD_SIZE: constexpr,
    BLOCK_IN_ONE_HEAD: constexpr,
) -> None:
    """Average the splits' outputs, weighted by their log-sum-exps. Grid: (tokens, blocks of columns)."""
    WIDTH: tl.constexpr = KV_HEADS * QUERIES_PER_KV * HEAD_SIZE
    token = tl.program_id(0)
    block = tl.program_id(1)
    column = block * _SCALE_BLOCK + tl.arange(0, _SCALE_BLOCK)[None, :]
    if BLOCK_IN_ONE_HEAD:  # it then shares one weight for each split
        head = tl.full((1, 1), 0, tl.int32) + block * _SCALE_BLOCK // HEAD_SIZE
    else:
        head = tl.minimum(column, WIDTH - 1) // HEAD_SIZE
    split = tl.arange(0, SPLITS)[:, None]
    first_row = (head // QUERIES_PER_KV * SPLITS + split) * num_tokens * QUERIES_PER_KV
    row = first_row + token * QUERIES_PER_KV + head % QUERIES_PER_KV
    is_real_token = token < tl.load(starts + num_sequences)
    lse = tl.load(split_lses + row, split < tl.where(is_real_token, SPLITS, 0), NO_SCORE)

    max_lse = tl.max(lse, 0)[None, :]
    weights = tl.exp2(lse - max_lse)
    denominator = tl.sum(weights, 0)[None, :]
    if sinks is not None:
        denominator += tl.exp2(tl.load(sinks + head) * LOG2_E - max_lse)
    pointers = split_outputs + row.to(tl.int64) * HEAD_SIZE + column % HEAD_SIZE
    outputs = tl.load(pointers, lse > NO_SCORE, 0.0)
    merged = tl.sum(outputs.to(tl.float32) * weights, 0)[None, :] / denominator
    if gate is not None:
        merged *= tl.sigmoid(tl.load(gate + token.to(tl.int64) * gate_stride + column, column < WIDTH, 0.0))
    store_activations(out, out_float8, out_scales, merged, token, block, num_tokens, WIDTH, OUT_DTYPE)
