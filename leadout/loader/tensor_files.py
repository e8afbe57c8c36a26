"""A checkpoint's weight files, seen as one set of tensors under the names that the model uses."""

import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from leadout.errors import StartupError
from leadout.kernels.constants import MXFP4_BLOCK
from leadout.loader.fused_experts import split_fused_experts
from leadout.loader.quantization import fp8
from leadout.loader.stored_tensor import (
    FLOAT_DTYPES,
    FP8,
    INTEGER_DTYPES,
    MXFP4,
    UINT8,
    Shape,
    StoredTensor,
)
from leadout.loader.weights_mapper import WeightsMapper

_SAFETENSORS_DTYPES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float8_e4m3fn": FP8,
    "int64": "I64",
    "int32": "I32",
    "bool": "BOOL",
}
# Some tools save these, although they follow from the config or from other tensors.
_DERIVED_SUFFIXES = ("rotary_emb.inv_freq", "lm_head.weight")
# Calibrated scales for activations and for the KV cache. The kernels need none of them.
_CALIBRATION_SUFFIXES = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")
_TIED_ROWS_COMPARED = 64


class TensorFiles:
    """The tensors in safetensors files or torch pickles. Creating one reads only the files' headers.

    Tensors are renamed by `mapper`, and fused experts appear as one tensor for each expert and projection.
    """

    def __init__(self, paths: list[Path], mapper: WeightsMapper = WeightsMapper()) -> None:  # noqa: B008
        self._mapper = mapper
        self._pickles = {path: _read_pickle(path) for path in paths if path.suffix != ".safetensors"}
        self._open_files: dict[Path, Any] = {}
        self._tensors = split_fused_experts(self._index(paths))
        self.shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        self.scale_names: dict[str, str] = {}  # by the name of a quantized weight. `check` fills it in.

    def check(
        self,
        needed: Mapping[str, Shape],
        integers: Collection[str] = (),
        ignored_prefixes: tuple[str, ...] = (),
    ) -> None:
        """Raise a StartupError unless the files hold exactly the `needed` tensors, in those shapes.

        The tensors named in `integers` must hold integers, and all others floats or quantized weights.
        """
        needed = {
            name: shape for name, shape in needed.items() if name.startswith(self._mapper.only_prefixes)
        }
        for name in self._tensors:
            if name in needed:
                self._check_tensor(name, needed[name], name in integers)

        unused = self._tensors.keys() - needed.keys() - set(self.scale_names.values())
        for name in sorted(unused):
            if not self._may_go_unused(name, ignored_prefixes):
                tensor = self._tensors[name]
                raise StartupError(
                    f"{tensor.path} holds {tensor.key}, for which its config.json has no place."
                )

        missing = sorted(needed.keys() - self._tensors.keys())
        if missing:
            raise StartupError(f"The checkpoint lacks {len(missing)} of its tensors, such as {missing[0]}.")

    def check_tied(self, copy: str, original: str) -> None:
        """Raise a StartupError if the files hold the tied weight `copy`, and it differs from `original`."""
        for name in (copy, original):
            if name not in self._tensors or self._tensors[name].dtype not in FLOAT_DTYPES:
                return
        same = _equal_on_sampled_rows(self.read(copy), self.read(original))
        self.release()
        if not same:
            stored = self._tensors[copy]
            raise StartupError(
                f"{stored.path}: {stored.key} differs from {self._tensors[original].key}, although its "
                "config.json ties them. Set tie_word_embeddings to false there."
            )

    def read(self, name: str) -> Tensor:
        """Memory-map a tensor, so that a slice of it costs only its own bytes. MXFP4 comes as uint8."""
        stored = self._tensors[name]
        if stored.path in self._pickles:
            tensor = self._pickles[stored.path][stored.key]
        else:
            if stored.path not in self._open_files:
                self._open_files[stored.path] = safe_open(stored.path, "pt")
            tensor = self._open_files[stored.path].get_tensor(stored.key)
        return stored.view(tensor) if stored.view else tensor

    def release(self) -> None:
        """Unmap the safetensors files, whose pages would otherwise count as a second copy of the weights."""
        self._open_files.clear()

    def _index(self, paths: list[Path]) -> dict[str, StoredTensor]:
        """The tensors that the mapper selects, by their new names."""
        tensors: dict[str, StoredTensor] = {}
        for path in paths:
            listed = _list_pickle(path, self._pickles[path]) if path in self._pickles else _list_file(path)
            for tensor in listed:
                if not self._mapper.selects(tensor.key):
                    continue
                first = tensors.setdefault(self._mapper.rename(tensor.key), tensor)
                if first.key != tensor.key:
                    raise StartupError(f"{tensor.path}: {first.key} and {tensor.key} are the same tensor.")
        for name in self._mapper.transposed & tensors.keys():
            tensors[name] = tensors[name]._replace(shape=tensors[name].shape[::-1], view=torch.t)
        return tensors

    def _check_tensor(self, name: str, shape: Shape, is_integer: bool) -> None:
        """Check one tensor's shape and dtype. For a quantized weight, find and check its scales too."""
        tensor = self._tensors[name]
        if tensor.shape != shape:
            is_whole = tensor.view in (None, torch.t)
            what = tensor.key if is_whole else f"an expert's part of {tensor.key}"
            raise StartupError(f"{tensor.path}: {what} is {tensor.shape}, but config.json implies {shape}.")
        if tensor.dtype in (FP8, MXFP4) and len(shape) == 2:
            self.scale_names[name] = self._find_scales(name)
        elif tensor.dtype not in (INTEGER_DTYPES if is_integer else FLOAT_DTYPES):
            raise StartupError(
                f"{tensor.path} stores {tensor.key} as {tensor.dtype}, which is not supported."
            )

    def _may_go_unused(self, name: str, ignored_prefixes: tuple[str, ...]) -> bool:
        return (
            name.endswith(_DERIVED_SUFFIXES + _CALIBRATION_SUFFIXES)
            or name.startswith(ignored_prefixes)
            or self._mapper.may_skip(name)
        )

    def _find_scales(self, weight_name: str) -> str:
        """The name of a quantized weight's scales, once their dtype and shape are checked."""
        weight = self._tensors[weight_name]
        outputs, inputs = weight.shape
        if weight.dtype == MXFP4:
            format_name = "MXFP4"
            dtypes = [UINT8]
            shapes: list[Shape] = [(outputs, inputs // MXFP4_BLOCK)]
            expected = "a byte for each block"
        else:
            format_name = "FP8"
            dtypes = list(FLOAT_DTYPES)
            shapes = fp8.scale_shapes(outputs, inputs)
            expected = "a float for each tensor, channel or block"

        for suffix in fp8.SCALE_SUFFIXES:
            scales = self._tensors.get(weight_name + suffix)
            if scales is None:
                continue
            if scales.dtype not in dtypes or scales.shape not in shapes:
                raise StartupError(
                    f"{scales.path}: {scales.key} is {scales.shape} of {scales.dtype}, which is not "
                    f"{expected} of a weight that is {weight.shape}."
                )
            return weight_name + suffix
        raise StartupError(f"{weight.path} stores {weight.key} as {format_name}, but it has no scales.")


def _equal_on_sampled_rows(first: Tensor, second: Tensor) -> bool:
    """Whether two matrices agree on evenly spaced rows, once one is cast to the other's dtype."""
    if first.shape != second.shape:
        return False
    rows = torch.linspace(0, len(second) - 1, _TIED_ROWS_COMPARED).long()
    first = first[rows]
    second = second[rows]
    return torch.equal(first.to(second.dtype), second) or torch.equal(second.to(first.dtype), first)


def _list_file(path: Path) -> list[StoredTensor]:
    """The tensors in a safetensors file, from its header."""
    tensors = []
    try:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                header = file.get_slice(key)
                tensors.append(StoredTensor(path, key, tuple(header.get_shape()), header.get_dtype()))
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is truncated or is not a safetensors file: {error}") from error
    return tensors


def _list_pickle(path: Path, state_dict: Mapping[str, Tensor]) -> list[StoredTensor]:
    """The tensors in a pickle that has been read, with their dtypes under safetensors' names."""
    tensors = []
    for key, tensor in state_dict.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        tensors.append(StoredTensor(path, key, tuple(tensor.shape), _SAFETENSORS_DTYPES.get(dtype, dtype)))
    return tensors


def _read_pickle(path: Path) -> dict[str, Tensor]:
    """Load a torch state dict, without running any code that the file may hold."""
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise StartupError(
                f"{path} holds more than tensors, and loading it could run its code."
            ) from None
        raise StartupError(f"{path} is truncated or is not a torch checkpoint.") from error
    if not isinstance(state_dict, dict) or not all(
        isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in state_dict.items()
    ):
        raise StartupError(f"{path} does not hold a dictionary of named tensors.")
    return {key: tensor.detach() for key, tensor in state_dict.items()}
