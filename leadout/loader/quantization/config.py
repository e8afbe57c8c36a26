"""Reads the `quantization_config` in a checkpoint's config.json, and refuses unsupported formats."""

from collections.abc import Mapping
from typing import Any, Literal

from leadout.errors import StartupError
from leadout.kernels.constants import SCALE_BLOCK

# FP8 with a scale for each block, output channel or tensor, or else experts in MXFP4.
QuantLayout = Literal["block", "channel", "tensor", "mxfp4"]

_FP8_LAYOUTS_FINEST_FIRST = ("block", "channel", "tensor")
_FP8_BLOCK_SHAPE = [SCALE_BLOCK, SCALE_BLOCK]


def read_quant_layout(model_name: str, quantization_config: Mapping[str, Any] | None) -> QuantLayout | None:
    """The finest layout that a `quantization_config` names, or None if the checkpoint is not quantized.

    It serves to size and shard a model before its weights are downloaded. When a weight is loaded, the
    shape of its own scales decides.
    """
    match quantization_config:
        case None | {} if not quantization_config:
            return None
        case {"quant_method": "fp8"}:
            block_shape = quantization_config.get("weight_block_size")
            if block_shape is None:
                return "tensor"
            if block_shape == _FP8_BLOCK_SHAPE:
                return "block"
            raise _unsupported(model_name, f"fp8 in blocks of {block_shape}")
        case {"quant_method": "mxfp4"}:
            return "mxfp4"
        case {"quant_method": "compressed-tensors", "config_groups": {**groups}} if groups:
            layouts = [_compressed_tensors_layout(model_name, group) for group in groups.values()]
            return min(layouts, key=_FP8_LAYOUTS_FINEST_FIRST.index)
        case {"quant_method": method}:
            raise _unsupported(model_name, method)
    raise _unsupported(model_name, "a method that its quantization_config does not name")


def _compressed_tensors_layout(model_name: str, group: Any) -> QuantLayout:
    """The layout of one of compressed-tensors' `config_groups`."""
    match group:
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "channel" | "tensor" as layout}}:
            return layout
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": shape}}:
            if shape == _FP8_BLOCK_SHAPE:
                return "block"
            raise _unsupported(model_name, f"compressed-tensors, float8 in blocks of {shape}")
        case {"weights": {"type": number_type, "num_bits": bits, "strategy": strategy}}:
            raise _unsupported(model_name, f"compressed-tensors, {number_type}{bits} by {strategy}")
    raise _unsupported(model_name, "compressed-tensors, in a scheme that does not describe its weights")


def _unsupported(model_name: str, method: str) -> StartupError:
    return StartupError(
        f"{model_name} is quantized with {method}. leadout reads bfloat16, float16 and float32 weights, FP8 "
        f"ones with a scale for each tensor, channel or block of {_FP8_BLOCK_SHAPE}, and gpt-oss's MXFP4: "
        "set model to such a checkpoint."
    )
