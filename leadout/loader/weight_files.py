"""Lists the tensors in safetensors files and torch pickles, and maps them."""

import pickle
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.stored_tensor import ALL_ROWS, FP8, StoredTensor

_SAFETENSORS_DTYPES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float8_e4m3fn": FP8,
    "int64": "I64",
    "int32": "I32",
    "int8": "I8",
    "bool": "BOOL",
}


class MappedFiles:
    """Reads stored tensors by mapping their files, so that a slice of a tensor costs only its own bytes."""

    def __init__(self) -> None:
        self._open_files: dict[Path, Any] = {}

    def read(self, stored: StoredTensor, rows: slice = ALL_ROWS) -> Tensor:
        """Some rows of a tensor, as the model sees them. MXFP4 and GGUF's quantized types come as uint8."""
        tensor = stored.load() if stored.load else self._open(stored.path).get_tensor(stored.key)
        if stored.view:
            tensor = stored.view(tensor)
        if stored.row_order is not None:
            tensor = tensor[stored.row_order[rows]]
        elif rows != ALL_ROWS:
            tensor = tensor[rows]
        if stored.update:
            tensor = stored.update(tensor, rows)
        return tensor

    def release(self) -> None:
        """Unmap the safetensors files, whose pages would otherwise count as a second copy of the weights."""
        self._open_files.clear()

    def _open(self, path: Path) -> Any:
        if path not in self._open_files:
            self._open_files[path] = safe_open(path, "pt")
        return self._open_files[path]


def list_tensors(path: Path) -> list[StoredTensor]:
    """The tensors in a safetensors file, from its header, or those in a pickle."""
    return _list_safetensors(path) if path.suffix == ".safetensors" else _list_pickle(path)


def _list_safetensors(path: Path) -> list[StoredTensor]:
    tensors = []
    try:
        with safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                header = file.get_slice(key)
                tensors.append(StoredTensor(path, key, tuple(header.get_shape()), header.get_dtype()))
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is truncated or is not a safetensors file: {error}") from error
    return tensors


def _list_pickle(path: Path) -> list[StoredTensor]:
    state_dict = _read_pickle(path)
    tensors = []
    for key, tensor in state_dict.items():
        torch_dtype = str(tensor.dtype).removeprefix("torch.")
        dtype = _SAFETENSORS_DTYPES.get(torch_dtype, torch_dtype)
        load = partial(state_dict.__getitem__, key)
        tensors.append(StoredTensor(path, key, tuple(tensor.shape), dtype, load))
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
