"""The `quantization` setting: float weights that are quantized to int8 or int4 as they load."""

import re
from dataclasses import dataclass

import torch

from leadout.distributed.shard import Shard
from leadout.kernels.constants import QUANT_GROUP_SIZE
from leadout.kernels.integer import IntegerLayout, IntegerRows
from leadout.loader.quantization.base import FloatFormat, TensorReader, WeightFormat
from leadout.loader.quantization.integer import IntegerFormat

_LAYOUTS = {
    8: IntegerLayout(8, QUANT_GROUP_SIZE, torch.bfloat16, "midpoint"),
    5: IntegerLayout(5, QUANT_GROUP_SIZE, torch.bfloat16, "value"),
    4: IntegerLayout(4, QUANT_GROUP_SIZE, torch.bfloat16, "value"),
}
# The weights that choose experts or set a recurrent layer's rates are small, and are kept exact.
_NEVER_QUANTIZED = re.compile(
    r"(\.gate|\.gate\.wg|_gate|router|router\.proj|in_proj_[ab]|centroids)\.weight$"
)
_EMBEDDING_OR_HEAD = re.compile(r"(embed_\w+|lm_head|wte|wpe)\.weight$")
_MOST_SENSITIVE = re.compile(r"\b(v_proj|down_proj)\.weight$")


@dataclass(frozen=True)
class QuantizedOnLoad(IntegerFormat):
    """Weights that are stored as floats, cast to `dtype`, and then quantized on the host."""

    dtype: torch.dtype

    def shard_layout(self, inputs: Shard) -> IntegerLayout:
        return self.layout  # a shard is quantized by itself, so it may begin anywhere

    def read_rows(self, tensors: TensorReader, name: str, rows: slice, inputs: Shard) -> IntegerRows:
        # Numba takes a second to import, which a GPU replica need not otherwise spend.
        from leadout.kernels.cpu.quantization import quantize_weight

        values = tensors.read(name, rows)[:, inputs.indices].to(self.dtype)
        values = values.to("cpu", torch.float32).contiguous()
        codes, scales, zero_points = map(torch.from_numpy, quantize_weight(values.numpy(), self.layout.bits))
        quantized = IntegerRows(self.layout, codes, scales.view(torch.bfloat16))
        if self.layout.zero_point == "midpoint":
            return quantized
        return quantized._replace(zero_points=zero_points.view(torch.bfloat16))


def is_quantizable(name: str) -> bool:
    """Whether a weight may be quantized as it loads. Small and sensitive ones, such as routers, may not."""
    return not _NEVER_QUANTIZED.search(name)


def format_once_loaded(name: str, stored_format: WeightFormat, model_bits: int) -> WeightFormat:
    """The format of one weight in a model that is quantized to `model_bits`, or not at all if that is 0."""
    if not model_bits or not isinstance(stored_format, FloatFormat) or not is_quantizable(name):
        return stored_format
    if _EMBEDDING_OR_HEAD.search(name):
        return QuantizedOnLoad(_LAYOUTS[8], stored_format.dtype)  # an error here reaches the logits directly
    if model_bits == 4 and _MOST_SENSITIVE.search(name):
        return QuantizedOnLoad(_LAYOUTS[5], stored_format.dtype)
    return QuantizedOnLoad(_LAYOUTS[model_bits], stored_format.dtype)
