"""`load_format: dummy`: seeded random tensors in place of a checkpoint's files."""

import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.kernels.constants import FLOAT8_MAX, MXFP4_BLOCK, SCALE_BLOCK
from leadout.kernels.integer import IntegerRows
from leadout.loader.quantization.base import FloatFormat, TensorReader, WeightFormat
from leadout.loader.quantization.config import QuantConfig
from leadout.loader.quantization.fp8 import Fp8Format
from leadout.loader.quantization.integer import IntegerFormat
from leadout.loader.quantization.mxfp4 import Mxfp4Format
from leadout.loader.stored_tensor import ALL_ROWS, Shape

_SCALE_SUFFIX = "_scale"
_MXFP4_RMS = 2.93  # of its 16 values
_MXFP4_EXPONENT_BIAS = 127
_VECTOR_SPREAD = 0.2


@dataclass(frozen=True)
class _DummyIntegerFormat(IntegerFormat):
    """Any integer layout, with random codes that `DummyTensors` gives a byte each, and one scale for all."""

    def read_rows(self, tensors: TensorReader, name: str, rows: slice, inputs: Shard) -> IntegerRows:
        codes = tensors.read(name, rows)
        middle_code = 2 ** (self.layout.bits - 1)
        scale = _weight_bound(inputs.total) / middle_code
        zero_point = middle_code if self.layout.zero_point == "code" else -scale * middle_code
        values = {"scales": scale, "zero_points": zero_point, "subscales": 1, "sub_zero_points": 1}
        parameters = {
            field: torch.full((len(codes), length), values[field], dtype=dtype, device=codes.device)
            for field, (length, dtype) in self.layout.fields(inputs.total).items()
            if field in values
        }
        return self.cut_inputs(IntegerRows(self.layout, codes, **parameters), inputs)


class DummyTensors:
    """Makes up the tensors of a checkpoint on `device`, in the formats that its files would hold.

    A tensor depends only on its name, its shape and the kind of device, so all ranks and replicas agree.
    Each matrix keeps the variance of its input, so activations stay finite at any depth.
    """

    def __init__(
        self,
        shapes: Mapping[str, Shape],
        integer_names: Collection[str],
        dtype: torch.dtype,
        quant_config: QuantConfig,
        device: torch.device,
    ) -> None:
        self.shapes = shapes
        self._integer_names = integer_names
        self._dtype = dtype
        self._device = device
        self._generated: dict[str, Tensor] = {}  # since the last `release`
        self.formats: dict[str, WeightFormat] = {}  # of the quantized weights
        for name, shape in shapes.items():
            weight_format = quant_config.expected_format(name, dtype)
            if isinstance(weight_format, IntegerFormat):
                weight_format = _DummyIntegerFormat(weight_format.layout)
            if len(shape) == 2 and not isinstance(weight_format, FloatFormat):
                self.formats[name] = weight_format

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Some rows of a tensor, or of the scales of a quantized one. MXFP4 comes as uint8."""
        if name not in self._generated:
            self._generated[name] = self._generate(name)
        return self._generated[name] if rows == ALL_ROWS else self._generated[name][rows]

    def release(self) -> None:
        """Drop the tensors that have been generated."""
        self._generated.clear()

    def _generate(self, name: str) -> Tensor:
        if name not in self.shapes:
            return self._scales(name, *self.shapes[name.removesuffix(_SCALE_SUFFIX)])
        shape = self.shapes[name]
        if name in self._integer_names:
            return self._integers(name, shape)
        if name in self.formats:
            return self._quantized_weight(name, *shape)
        if len(shape) < 2:
            mean = _vector_mean(name)
            return self._uniform(name, shape, mean - _VECTOR_SPREAD, mean + _VECTOR_SPREAD, torch.float32)
        bound = _weight_bound(shape[-1])
        return self._uniform(name, shape, -bound, bound, self._dtype)

    def _quantized_weight(self, name: str, outputs: int, inputs: int) -> Tensor:
        """Values that cover the format's whole range. The scales bring them down to size."""
        weight_format = self.formats[name]
        if isinstance(weight_format, IntegerFormat):
            codes = torch.empty(outputs, inputs, dtype=torch.uint8, device=self._device)
            return codes.random_(2**weight_format.layout.bits, generator=self._generator(name))
        if isinstance(weight_format, Mxfp4Format):
            packed = torch.empty(outputs, inputs // 2, dtype=torch.uint8, device=self._device)
            return packed.random_(generator=self._generator(name))
        values = self._uniform(name, (outputs, inputs), -FLOAT8_MAX, FLOAT8_MAX, torch.float16)
        return values.to(torch.float8_e4m3fn)

    def _scales(self, name: str, outputs: int, inputs: int) -> Tensor:
        """The scales of a weight of [outputs, inputs]. They vary, so that using a neighbour's would show."""
        weight_format = self.formats[name.removesuffix(_SCALE_SUFFIX)]
        if not isinstance(weight_format, Fp8Format):
            exponent = _MXFP4_EXPONENT_BIAS - round(math.log2(_MXFP4_RMS * math.sqrt(inputs)))
            exponents = torch.empty(outputs, inputs // MXFP4_BLOCK, dtype=torch.uint8, device=self._device)
            return exponents.random_(exponent - 1, exponent + 1, generator=self._generator(name))
        if weight_format.scale_layout == "block":
            shape = (math.ceil(outputs / SCALE_BLOCK), math.ceil(inputs / SCALE_BLOCK))
        elif weight_format.scale_layout == "channel":
            shape = (outputs, 1)
        else:
            shape = (1, 1)
        scale = _weight_bound(inputs) / FLOAT8_MAX
        return self._uniform(name, shape, 0.5 * scale, 1.5 * scale, torch.float32)

    def _integers(self, name: str, shape: Shape) -> Tensor:
        """A map between token ids that leaves each in its place: a permutation, or else offsets."""
        if name.endswith("ordering"):
            return torch.arange(math.prod(shape), device=self._device).view(shape)
        return torch.zeros(shape, dtype=torch.int64, device=self._device)

    def _uniform(self, name: str, shape: Shape, low: float, high: float, dtype: torch.dtype) -> Tensor:
        values = torch.empty(shape, dtype=dtype, device=self._device)
        return values.uniform_(low, high, generator=self._generator(name))

    def _generator(self, name: str) -> torch.Generator | None:
        if self._device.type == "meta":  # it holds no values, and has no generator
            return None
        return torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))


def _weight_bound(inputs: int) -> float:
    """The bound of uniform weights whose product with `inputs` values has the variance of those values."""
    return math.sqrt(3 / inputs)


def _vector_mean(name: str) -> float:
    """What the values of a vector lie around: 0 if it is added, and 1 if it multiplies, as a norm's does."""
    if name.endswith("A_log"):
        return -3.0  # a slow decay, so that a recurrent state remembers some tens of tokens
    return 0.0 if name.endswith(("bias", "sinks")) else 1.0
