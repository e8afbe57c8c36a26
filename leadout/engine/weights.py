"""Hands a model its tensors by name, packed for the back end that will use them."""

from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from leadout.errors import StartupError
from leadout.kernels.interface import Kernels, Matrix

Shape = tuple[int, ...]

_FLOAT_FORMATS = ("BF16", "F16", "F32")
_DERIVED_TENSORS = ("rotary_emb.inv_freq", "lm_head.weight")  # saved by some tools, although implied


class Weights:
    def __init__(self, read: Callable[[str, Shape], Tensor], dtype: torch.dtype, kernels: Kernels) -> None:
        self._read, self._dtype, self.kernels = read, dtype, kernels

    def matrix(self, outputs: Mapping[str, int], inputs: int) -> Matrix:
        """Several weights stacked into one, so that a single product serves them all."""
        parts = [self._read(name, (rows, inputs)).to(self._dtype) for name, rows in outputs.items()]
        return self.kernels.pack(torch.cat(parts) if len(parts) > 1 else parts[0])

    def vector(self, sizes: Mapping[str, int]) -> Tensor:
        parts = [self._read(name, (size,)).to(self._dtype) for name, size in sizes.items()]
        return torch.cat(parts).to(self.kernels.device, torch.float32)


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

    def read(self, name: str, _: Shape) -> Tensor:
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
