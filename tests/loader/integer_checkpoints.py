"""Tiny AWQ, GPTQ and compressed-tensors checkpoints, whose weights those formats' own packages pack.

Each writer takes a weight, and returns its stored tensors and the values that the package reads back.
"""

import importlib
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams

from tests.families import edit_config, edit_tensors

QUANTIZERS = Path(sys.prefix, "quantizers")  # see tests/quantizers.txt


def _import_without_package(name):
    """Import a module without its parents' `__init__`, which need an older transformers."""
    parts = name.split(".")
    if not (QUANTIZERS / parts[0]).is_dir():
        pytest.skip(f"{parts[0]} has no wheel for this Python")
    for depth in range(1, len(parts)):
        package = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(QUANTIZERS.joinpath(*parts[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def _linear(weight):
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=torch.float16)
    linear.weight.data = weight.half()
    return linear


def _min_max(groups, bits):
    """Scales and zero points, [outputs, groups], with a margin so that no code or zero point is clipped."""
    low, high = groups.aminmax(dim=-1)
    scales = ((high - low) / (2**bits - 4)).half()
    return scales, (-low / scales).round() + 1


def awq(group_size):
    def write(weight):
        gemm = _import_without_package("awq.modules.linear.gemm")
        scales, zeros = _min_max(weight.unflatten(1, (-1, group_size)), 4)
        module = gemm.WQLinear_GEMM.from_linear(
            _linear(weight), 4, group_size, scales=scales.T, zeros=zeros.T
        )
        values = gemm.dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, group_size)
        return dict(module.state_dict()), values.T

    return write, {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "version": "GEMM",
        "zero_point": True,
    }


def gptq(bits, group_size, desc_act=False):
    def write(weight):
        qlinear = _import_without_package("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        outputs, inputs = weight.shape
        size = inputs if group_size == -1 else group_size
        order = torch.arange(inputs)
        if desc_act:
            order = weight.abs().sum(0).argsort()
        scales, zeros = _min_max(weight[:, order].unflatten(1, (-1, size)), bits)
        module = qlinear.QuantLinear(bits, group_size, inputs, outputs, bias=True)
        module.pack(_linear(weight), scales, zeros, (order.argsort() // size).int())
        tensors = dict(module.state_dict())
        return tensors, module.float()(torch.eye(inputs)).T

    return write, {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "desc_act": desc_act,
        "sym": False,
    }


def compressed(stored_format="pack-quantized", **weights):
    def write(weight):
        arguments = QuantizationArgs(type="int", **weights)
        scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
        groups = weight.unflatten(
            1, (-1, arguments.group_size if arguments.strategy == "group" else weight.shape[1])
        )
        low, high = groups.aminmax(dim=-1)
        if arguments.strategy == "tensor":
            low, high = low.min()[None], high.max()[None]
        scales, zero_points = calculate_qparams(low, high, arguments)
        compressor = BaseCompressor.get_value_from_registry(stored_format)
        state = {"weight": weight, "weight_scale": scales, "weight_zero_point": zero_points}
        tensors = compressor.compress(state, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    group = {"targets": ["Linear"], "weights": {"type": "int", "symmetric": True} | weights}
    config = {
        "quant_method": "compressed-tensors",
        "format": stored_format,
        "config_groups": {"group_0": group},
    }
    return write, config | {"ignore": ["lm_head", "re:.*mlp.gate$"]}


def quantize_checkpoint(folder, wide_folder, writer, spared=()):
    """Quantize the projections in `folder`, and give those in its copy `wide_folder` the same values."""
    write, quantization_config = writer
    widened = {}

    def quantize(tensors):
        for name in list(tensors):
            if name.endswith("_proj.weight") and not any(word in name for word in spared):
                stored, widened[name] = write(tensors.pop(name))
                module = name.removesuffix("weight")
                tensors = {module + key: tensor for key, tensor in stored.items()} | tensors
        return tensors

    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config=quantization_config)
    edit_tensors(wide_folder, lambda tensors: tensors | {name: x.float() for name, x in widened.items()})
