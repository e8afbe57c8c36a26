"""`load_format: dummy`: seeded random tensors in place of a checkpoint's files."""

import math
import zlib
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from leadout.kernels.constants import FLOAT8_MAX, MXFP4_BLOCK, SCALE_BLOCK
from leadout.loader.quantization import fp8, mxfp4
from leadout.loader.quantization.config import QuantLayout
from leadout.loader.stored_tensor import Shape

_SCALE_SUFFIX = "_scale"
_MXFP4_RMS = 2.93  # of its 16 values
_MXFP4_EXPONENT_BIAS = 127
_VECTOR_SPREAD = 0.2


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
        quant_layout: QuantLayout | None,
        device: torch.device,
    ) -> None:
        self.shapes = shapes
        self._integer_names = integer_names
        self._dtype = dtype
        self._quant_layout = quant_layout
        self._device = device
        self.scale_names = {name: name + _SCALE_SUFFIX for name in shapes if self._is_quantized(name)}

    def read(self, name: str) -> Tensor:
        """Generate a whole tensor, or the scales of a quantized one. MXFP4 comes as uint8."""
        if name not in self.shapes:
            return self._scales(name, *self.shapes[name.removesuffix(_SCALE_SUFFIX)])
        shape = self.shapes[name]
        if name in self._integer_names:
            return self._integers(name, shape)
        if name in self.scale_names:
            return self._quantized_weight(name, *shape)
        if len(shape) < 2:
            mean = _vector_mean(name)
            return self._uniform(name, shape, mean - _VECTOR_SPREAD, mean + _VECTOR_SPREAD, torch.float32)
        bound = _weight_bound(shape[-1])
        return self._uniform(name, shape, -bound, bound, self._dtype)

    def release(self) -> None:
        """Do nothing, since no file is mapped."""

    def _is_quantized(self, name: str) -> bool:
        if self._quant_layout is None or len(self.shapes[name]) != 2:
            return False
        if self._quant_layout == "mxfp4":
            return mxfp4.is_usually_quantized(name)
        return fp8.is_usually_quantized(name)

    def _quantized_weight(self, name: str, outputs: int, inputs: int) -> Tensor:
        """Values that cover the format's whole range. The scales bring them down to size."""
        if self._quant_layout == "mxfp4":
            packed = torch.empty(outputs, inputs // 2, dtype=torch.uint8, device=self._device)
            return packed.random_(generator=self._generator(name))
        values = self._uniform(name, (outputs, inputs), -FLOAT8_MAX, FLOAT8_MAX, torch.float16)
        return values.to(torch.float8_e4m3fn)

    def _scales(self, name: str, outputs: int, inputs: int) -> Tensor:
        """The scales of a weight of [outputs, inputs]. They vary, so that using a neighbour's would show."""
        if self._quant_layout == "mxfp4":
            exponent = _MXFP4_EXPONENT_BIAS - round(math.log2(_MXFP4_RMS * math.sqrt(inputs)))
            exponents = torch.empty(outputs, inputs // MXFP4_BLOCK, dtype=torch.uint8, device=self._device)
            return exponents.random_(exponent - 1, exponent + 1, generator=self._generator(name))
        if self._quant_layout == "block":
            shape = (math.ceil(outputs / SCALE_BLOCK), math.ceil(inputs / SCALE_BLOCK))
        elif self._quant_layout == "channel":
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
