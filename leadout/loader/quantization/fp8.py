"""FP8 weights, with a scale for each tensor, output channel or square block."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.constants import SCALE_BLOCK
from leadout.loader.quantization.base import ScaledWeight, Stack, StoredWeight, TensorReader, WeightFormat
from leadout.loader.stored_tensor import FLOAT_DTYPES, FP8, Shape, StoredTensor, require_tensor

# A weight's name with one of these names its scales. Despite "inv", both kinds multiply the weight.
SCALE_SUFFIXES = ("_scale_inv", "_scale")

ScaleLayout = Literal["block", "channel", "tensor"]


@dataclass(frozen=True)
class Fp8Format(WeightFormat):
    """float8_e4m3fn weights. Each row gets scales of its own, so any two layouts can be stacked."""

    # It serves to size and shard a model. When a weight is read, the shape of its own scales decides.
    scale_layout: ScaleLayout = field(default="tensor", compare=False)
    scale_suffix: str = "_scale"

    def find(self, name: str, shape: Shape, stored: Mapping[str, StoredTensor]) -> StoredWeight | None:
        if name not in stored or stored[name].dtype != FP8:
            return None
        weight = require_tensor(stored, name, shape, FP8)
        for suffix in SCALE_SUFFIXES:
            scales = stored.get(name + suffix)
            if scales is None:
                continue
            if scales.dtype not in FLOAT_DTYPES or scales.shape not in _scale_shapes(*shape):
                raise StartupError(
                    f"{scales.path}: {scales.key} is {scales.shape} of {scales.dtype}, which is not a float "
                    f"for each tensor, channel or block of a weight that is {shape}."
                )
            return StoredWeight(Fp8Format(self.scale_layout, suffix), [name, name + suffix])
        raise StartupError(f"{weight.path} stores {weight.key} as FP8, but it has no scales.")

    def size_bytes(self, outputs: Shard, inputs: Shard) -> int:
        scales_per_row = _scale_columns(inputs).size if self.scale_layout == "block" else 1
        return outputs.size * (inputs.size + scales_per_row * torch.float32.itemsize)

    def read(self, tensors: TensorReader, stack: Stack) -> ScaledWeight:
        values = []
        scales = []
        for name, outputs in stack.shards:
            values.append(tensors.read(name, outputs.indices)[:, stack.inputs.indices])
            scales.append(_shard_scales(tensors.read(name + self.scale_suffix), outputs, stack.inputs))
        columns = max(part.shape[1] for part in scales)
        return ScaledWeight.concatenate(stack, values, [part.expand(-1, columns) for part in scales])


def dequantize(weight: Tensor, scales: Tensor) -> Tensor:
    """A weight, [outputs, inputs], in float32. `scales` is [outputs, 1 or input blocks]."""
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(SCALE_BLOCK, dim=1)[:, : weight.shape[1]]
    return weight.float() * scales


def _scale_shapes(outputs: int, inputs: int) -> list[Shape]:
    """The shapes in which the scales of a weight of [outputs, inputs] may be stored."""
    per_tensor: list[Shape] = [(), (1,), (1, 1)]
    per_channel = (outputs, 1)
    per_block = (math.ceil(outputs / SCALE_BLOCK), math.ceil(inputs / SCALE_BLOCK))
    return [*per_tensor, per_channel, per_block]


def _scale_columns(inputs: Shard) -> Shard:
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


def _shard_scales(stored: Tensor, outputs: Shard, inputs: Shard) -> Tensor:
    """Cut a shard out of a weight's stored scales, as float32 [outputs.size, 1 or input blocks]."""
    scales = torch.atleast_2d(stored.float())
    if len(scales) == outputs.total:
        outputs_per_scale = 1
    elif len(scales) == 1:
        outputs_per_scale = outputs.total
    else:
        outputs_per_scale = SCALE_BLOCK
    scales = scales[torch.arange(outputs.start, outputs.stop) // outputs_per_scale]
    if scales.shape[1] == 1:
        return scales
    return scales[:, _scale_columns(inputs).indices]
