"""FP8 weights, with a scale for each tensor, output channel or square block."""

import math
import re

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.constants import SCALE_BLOCK

# A weight's name with one of these names its scales. Despite "inv", both kinds multiply the weight.
SCALE_SUFFIXES = ("_scale_inv", "_scale")

_LARGE_PROJECTION = re.compile(r"_proj(_qkv|_z)?\.weight$")


def is_usually_quantized(weight_name: str) -> bool:
    """Whether FP8 checkpoints usually quantize this weight, as they do a layer's large projections.

    Only the files can say for certain, and a model is sized before they are downloaded.
    """
    return bool(_LARGE_PROJECTION.search(weight_name))


def row_bytes(inputs: Shard, blockwise: bool) -> int:
    """The memory that one output's weights and scales take once loaded."""
    num_scales = scale_columns(inputs).size if blockwise else 1
    return inputs.size + num_scales * torch.float32.itemsize


def scale_shapes(outputs: int, inputs: int) -> list[tuple[int, ...]]:
    """The shapes in which the scales of a weight of [outputs, inputs] may be stored."""
    per_tensor: list[tuple[int, ...]] = [(), (1,), (1, 1)]
    per_channel = (outputs, 1)
    per_block = (math.ceil(outputs / SCALE_BLOCK), math.ceil(inputs / SCALE_BLOCK))
    return [*per_tensor, per_channel, per_block]


def scale_columns(inputs: Shard) -> Shard:
    """The columns of blockwise scales that cover a shard of a weight's inputs."""
    first = inputs.start // SCALE_BLOCK
    end = math.ceil(inputs.stop / SCALE_BLOCK)
    # The kernels count blocks from the shard's first input.
    if inputs.start % SCALE_BLOCK and end - first > 1:
        raise StartupError(
            f"its FP8 scales cover {SCALE_BLOCK} inputs each, and {inputs.total} inputs would be cut at "
            f"{inputs.start}. Use fewer ranks."
        )
    return Shard(math.ceil(inputs.total / SCALE_BLOCK), first, end)


def shard_weight(weight: Tensor, scales: Tensor, outputs: Shard, inputs: Shard) -> tuple[Tensor, Tensor]:
    """Cut a shard out of a stored weight and its scales.

    Returns the weight, [outputs.size, inputs.size], and float32 scales, [outputs.size, 1 or input blocks].
    Every output gets a row of scales, so that weights can be stacked whatever their layouts.
    """
    scales = torch.atleast_2d(scales.float())
    if len(scales) == outputs.total:
        outputs_per_scale = 1
    elif len(scales) == 1:
        outputs_per_scale = outputs.total
    else:
        outputs_per_scale = SCALE_BLOCK
    scales = scales[torch.arange(outputs.start, outputs.stop) // outputs_per_scale]
    if scales.shape[1] != 1:
        scales = scales[:, scale_columns(inputs).indices]
    return weight[outputs.indices, inputs.indices], scales


def dequantize(weight: Tensor, scales: Tensor) -> Tensor:
    """A weight, [outputs, inputs], in float32. `scales` is [outputs, 1 or input blocks]."""
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(SCALE_BLOCK, dim=1)[:, : weight.shape[1]]
    return weight.float() * scales
