"""FP8 checkpoints: recognising one by its config, and finding the scales for a share of a weight."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.constants import SCALE_BLOCK

# What has an FP8 scale of its own, or else that the experts are MXFP4.
Layout = Literal["block", "channel", "tensor", "mxfp4"]

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # added to a weight's name. Both kinds multiply it.
_FINEST_FIRST = ("block", "channel", "tensor")
_BLOCK = [SCALE_BLOCK, SCALE_BLOCK]


def read_layout(name: str, quantization: Mapping[str, Any] | None) -> Layout | None:
    """The finest layout that a `quantization_config` names. Each weight's own scales have the last word."""
    match quantization:
        case None | {} if not quantization:
            return None
        case {"quant_method": "fp8"}:
            block = quantization.get("weight_block_size")
            if block in (None, _BLOCK):
                return "block" if block else "tensor"
            raise _unsupported(name, f"fp8 in blocks of {block}")
        case {"quant_method": "mxfp4"}:
            return "mxfp4"
        case {"quant_method": "compressed-tensors", "config_groups": {**groups}} if groups:
            return min((_group_layout(name, group) for group in groups.values()), key=_FINEST_FIRST.index)
        case {"quant_method": method}:
            raise _unsupported(name, method)
    raise _unsupported(name, "a method that its quantization_config does not name")


def _group_layout(name: str, group: Any) -> Layout:
    match group:
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "channel" | "tensor" as layout}}:
            return layout
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": block}}:
            if block == _BLOCK:
                return "block"
            raise _unsupported(name, f"compressed-tensors, float8 in blocks of {block}")
        case {"weights": {"type": kind, "num_bits": bits, "strategy": strategy}}:
            raise _unsupported(name, f"compressed-tensors, {kind}{bits} by {strategy}")
    raise _unsupported(name, "compressed-tensors, in a scheme that does not describe its weights")


def _unsupported(name: str, method: str) -> StartupError:
    return StartupError(
        f"{name} is quantized with {method}. leadout reads bfloat16, float16 and float32 weights, FP8 "
        f"ones with a scale for each tensor, channel or block of {_BLOCK}, and gpt-oss's MXFP4: set model to "
        "such a checkpoint."
    )


def scale_shapes(outputs: int, inputs: int) -> list[tuple[int, ...]]:
    """Those that a weight's scales may have."""
    return [
        (),
        (1,),
        (1, 1),
        (outputs, 1),
        (math.ceil(outputs / SCALE_BLOCK), math.ceil(inputs / SCALE_BLOCK)),
    ]


def block_columns(inputs: Shard) -> Shard:
    """The blocks that a share of the inputs lies in. The kernels count them from its start."""
    first, end = inputs.start // SCALE_BLOCK, math.ceil(inputs.stop / SCALE_BLOCK)
    if inputs.start % SCALE_BLOCK and end - first > 1:
        raise StartupError(
            f"its FP8 scales cover {SCALE_BLOCK} inputs each, and {inputs.total} inputs would be cut at "
            f"{inputs.start}. Use fewer ranks."
        )
    return Shard(math.ceil(inputs.total / SCALE_BLOCK), first, end)


def scales_by_row(stored: Tensor, rows: Shard, inputs: Shard) -> Tensor:
    """A row of scales for each row of the share, so that stacked weights keep their own."""
    scales = torch.atleast_2d(stored.float())
    rows_per_scale = 1 if len(scales) == rows.total else rows.total if len(scales) == 1 else SCALE_BLOCK
    scales = scales[torch.arange(rows.start, rows.stop) // rows_per_scale]
    return scales if scales.shape[1] == 1 else scales[:, block_columns(inputs).indices]


def widen(weight: Tensor, scales: Tensor) -> Tensor:
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(SCALE_BLOCK, dim=1)[:, : weight.shape[1]]
    return weight.float() * scales
