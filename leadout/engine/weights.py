"""Hands a model its tensors by name, packed for the back end that will use them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from leadout.errors import StartupError
from leadout.kernels.interface import Kernels, Matrix
from leadout.kernels.reference import ReferenceKernels

Shape = tuple[int, ...]

_FLOAT_FORMATS = ("BF16", "F16", "F32")
_DERIVED_TENSORS = ("rotary_emb.inv_freq", "lm_head.weight")  # saved by some tools, although implied


class Weights(Protocol):
    """Several tensors, given as {name: rows}, come stacked into one, so that one product serves them all."""

    kernels: Kernels

    def matrix(self, rows: Mapping[str, int], inputs: int) -> Matrix: ...

    def vector(self, rows: Mapping[str, int]) -> Tensor: ...


class Inventory:
    """Weights that hold nothing. Building a model on them lists the tensors that it needs."""

    def __init__(self) -> None:
        self.kernels: Kernels = ReferenceKernels(torch.device("cpu"))
        self.shapes: dict[str, Shape] = {}

    def matrix(self, rows: Mapping[str, int], inputs: int) -> Matrix:
        self.shapes.update((name, (count, inputs)) for name, count in rows.items())
        return Matrix(torch.empty(0), 0)

    def vector(self, rows: Mapping[str, int]) -> Tensor:
        self.shapes.update((name, (count,)) for name, count in rows.items())
        return torch.empty(0)


class Loader:
    def __init__(self, files: "TensorFiles", dtype: torch.dtype, kernels: Kernels) -> None:
        self._files, self._dtype, self.kernels = files, dtype, kernels

    def matrix(self, rows: Mapping[str, int], inputs: int) -> Matrix:
        return self.kernels.pack(self._stack(rows))

    def vector(self, rows: Mapping[str, int]) -> Tensor:
        return self._stack(rows).to(self.kernels.device, torch.float32, copy=True)

    def _stack(self, names: Iterable[str]) -> Tensor:
        parts = [self._files.read(name).to(self._dtype) for name in names]
        return torch.cat(parts) if len(parts) > 1 else parts[0]


class TensorFiles:
    """Safetensors files that are known to hold exactly the tensors that a model needs."""

    def __init__(self, paths: list[Path], needed: Mapping[str, Shape]) -> None:
        self._homes: dict[str, Path] = {}
        for path in paths:
            for name, (shape, stored_as) in _read_header(path).items():
                if name not in needed:
                    if not name.endswith(_DERIVED_TENSORS):
                        raise StartupError(f"{path} holds {name}, for which its config.json has no place.")
                elif stored_as not in _FLOAT_FORMATS:
                    raise StartupError(f"{path} stores {name} as {stored_as}, which is not supported.")
                elif shape != needed[name]:
                    raise StartupError(f"{path}: {name} is {shape}, but config.json implies {needed[name]}.")
                self._homes[name] = path
        if missing := sorted(needed.keys() - self._homes.keys()):
            raise StartupError(f"The checkpoint lacks {len(missing)} of its tensors, such as {missing[0]}.")

    def read(self, name: str) -> Tensor:
        # Opened anew each time: pages of a file that stays mapped would count as a second copy.
        with safe_open(self._homes[name], "pt") as file:
            return file.get_tensor(name)


def _read_header(path: Path) -> dict[str, tuple[Shape, str]]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is truncated or is not a safetensors file: {error}") from error
