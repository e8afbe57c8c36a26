"""A checkpoint's weight files, seen as one set of tensors under the names that the model uses."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.fused_experts import split_fused_experts
from leadout.loader.lora.adapter import LoraAdapter
from leadout.loader.quantization.base import FloatFormat, StoredWeight, WeightFormat
from leadout.loader.quantization.config import QuantConfig
from leadout.loader.quantization.fp8 import Fp8Format
from leadout.loader.quantization.mxfp4 import Mxfp4Format
from leadout.loader.stored_tensor import (
    ALL_ROWS,
    FLOAT_DTYPES,
    INTEGER_DTYPES,
    Shape,
    StoredTensor,
    require_tensor,
)
from leadout.loader.weight_files import MappedFiles, list_tensors
from leadout.loader.weights_mapper import WeightsMapper

# Some tools save these, although they follow from the config or from other tensors.
_DERIVED_SUFFIXES = ("rotary_emb.inv_freq", "lm_head.weight")
# Calibrated scales for activations and for the KV cache. The kernels need none of them.
_CALIBRATION_SUFFIXES = (
    ".input_scale",
    ".input_zero_point",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
)
# A tensor's dtype gives these away, so they are read even if the config does not name them.
_SELF_EVIDENT_FORMATS = (Fp8Format(), Mxfp4Format())
_ROWS_PER_COMPARISON = 4096


class TensorFiles:
    """The tensors in safetensors files, torch pickles or GGUF files. Creating one reads only their headers.

    Tensors are renamed by `mapper`, and fused experts appear as one tensor for each expert and projection.
    An `adapter` is merged into them as they are read. `tied` has the original's name for each weight that
    the model ties to another, so that the adapter's change to the original reaches both.
    """

    def __init__(
        self,
        paths: list[Path],
        mapper: WeightsMapper = WeightsMapper(),  # noqa: B008
        adapter: LoraAdapter | None = None,
        tied: Mapping[str, str] | None = None,
    ) -> None:
        self._mapper = mapper
        self._files = MappedFiles()
        self._tensors = split_fused_experts(self._index(paths))
        if adapter:
            self._drop_equal_copies(tied or {})
            self._tensors = adapter.merged_into(self._tensors)
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        self.formats: dict[str, WeightFormat] = {}  # of the quantized weights. `check` fills it in
        self._comparisons: dict[tuple[str, str], bool] = {}

    def check(
        self,
        needed: Mapping[str, Shape],
        integers: Collection[str] = (),
        ignored_prefixes: tuple[str, ...] = (),
        quant_config: QuantConfig = QuantConfig(),  # noqa: B008
    ) -> None:
        """Raise a StartupError unless the files hold exactly the `needed` tensors, in those shapes.

        The tensors named in `integers` must hold integers, and all others floats or quantized weights.
        """
        used: set[str] = set()
        missing = []
        for name, shape in needed.items():
            if not name.startswith(self._mapper.only_prefixes):
                continue
            quantized = self._find_quantized(name, shape, quant_config)
            if quantized:
                self.formats[name] = quantized.format
                self.shapes[name] = shape  # its codes may be stored under another name
                used.update(quantized.tensor_names)
            elif name in self._tensors:
                require_tensor(
                    self._tensors, name, shape, *(INTEGER_DTYPES if name in integers else FLOAT_DTYPES)
                )
                used.add(name)
            else:
                missing.append(name)

        for name in sorted(self._tensors.keys() - used):
            if not self._may_go_unused(name, ignored_prefixes):
                tensor = self._tensors[name]
                raise StartupError(
                    f"{tensor.path} holds {tensor.key}, for which its config.json has no place."
                )
        if missing:
            raise StartupError(f"The checkpoint lacks {len(missing)} of its tensors, such as {min(missing)}.")

    def differ(self, first: str, second: str) -> bool:
        """Whether the files hold both of these weights as floats, and they are not equal in every row."""
        if (first, second) not in self._comparisons:
            self._comparisons[first, second] = self._compare(first, second)
        return self._comparisons[first, second]

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Map some rows of a tensor. MXFP4 and GGUF's quantized types come as uint8."""
        return self._files.read(self._tensors[name], rows)

    def release(self) -> None:
        """Unmap the files, whose pages would otherwise count as a second copy of the weights."""
        self._files.release()

    def _index(self, paths: list[Path]) -> dict[str, StoredTensor]:
        """The tensors that the mapper selects, by their new names."""
        tensors: dict[str, StoredTensor] = {}
        for name, tensor in _named_tensors(paths):
            if not self._mapper.selects(name):
                continue
            first = tensors.setdefault(self._mapper.rename(name), tensor)
            if first.key != tensor.key:
                raise StartupError(f"{tensor.path}: {first.key} and {tensor.key} are the same tensor.")
        for name in self._mapper.transposed & tensors.keys():
            tensors[name] = tensors[name]._replace(shape=tensors[name].shape[::-1], view=torch.t)
        return tensors

    def _drop_equal_copies(self, tied: Mapping[str, str]) -> None:
        """Forget the tied weights that are stored a second time, as the small Qwen3 models' heads are."""
        for copy, original in tied.items():
            if original in self._tensors and not self._compare(copy, original):
                self._tensors.pop(copy, None)

    def _compare(self, first: str, second: str) -> bool:
        for name in (first, second):
            if name not in self._tensors or self._tensors[name].dtype not in FLOAT_DTYPES:
                return False
        shape = self._tensors[first].shape
        if shape != self._tensors[second].shape:
            return True
        for start in range(0, shape[0], _ROWS_PER_COMPARISON):
            rows = slice(start, start + _ROWS_PER_COMPARISON)
            are_equal = _equal_in_either_dtype(self.read(first, rows), self.read(second, rows))
            self.release()
            if not are_equal:
                return True
        return False

    def _find_quantized(self, name: str, shape: Shape, quant_config: QuantConfig) -> StoredWeight | None:
        """Find and check the tensors of the weight `name`, if it is stored quantized."""
        if len(shape) != 2:
            return None
        named_format = quant_config.named_format(name)
        if named_format and not isinstance(named_format, FloatFormat):
            return named_format.find(name, shape, self._tensors)
        for weight_format in (*quant_config.formats, *_SELF_EVIDENT_FORMATS):
            found = weight_format.find(name, shape, self._tensors)
            if found:
                return found
        return None

    def _may_go_unused(self, name: str, ignored_prefixes: tuple[str, ...]) -> bool:
        if name.endswith(_DERIVED_SUFFIXES + _CALIBRATION_SUFFIXES):
            return True
        if name.startswith(ignored_prefixes) or self._mapper.may_skip(name):
            return True
        # AutoGPTQ gives every module that it quantizes a bias, of zeros if it had none.
        is_added_bias = name.endswith(".bias") and f"{name.removesuffix('.bias')}.qweight" in self._tensors
        return is_added_bias and not self.read(name).any()


def _named_tensors(paths: list[Path]) -> Iterator[tuple[str, StoredTensor]]:
    """The tensors in a checkpoint's files, under the names that transformers would save them by."""
    if paths and paths[0].suffix.lower() == ".gguf":
        from leadout.loader.gguf.tensors import list_gguf_tensors

        yield from list_gguf_tensors(paths).items()
        return
    for path in paths:
        for tensor in list_tensors(path):
            yield tensor.key, tensor


def _equal_in_either_dtype(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.to(second.dtype), second) or torch.equal(second.to(first.dtype), first)
