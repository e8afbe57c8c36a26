"""Dequantizes an FP8 checkpoint with its format's own library."""

from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from safetensors.torch import load_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from tests.tiny import FP8_LAYOUTS


def dequantized_weights(folder, layout):
    """The FP8 weights of a checkpoint that `tests.tiny.quantize` wrote, as floats, by name."""
    tensors = load_file(Path(folder, "model.safetensors"))
    quantization_config, scale_suffix, _ = FP8_LAYOUTS[layout]
    weights = {}
    for name, weight in tensors.items():
        if weight.dtype != torch.float8_e4m3fn:
            continue
        scales = tensors[name + scale_suffix]
        if quantization_config["quant_method"] == "fp8":
            stored = {"weight": weight, "weight_scale_inv": scales}
            weights[name] = Fp8Dequantize(None).convert(stored)["weight"]
        else:
            scheme = QuantizationArgs(**quantization_config["config_groups"]["group_0"]["weights"])
            weights[name] = dequantize(weight, scales, args=scheme, dtype=torch.float32)
    return weights
