"""Hands a model its tensors by name: one rank's share of each, packed for the back end that will use it."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from leadout.engine import fp8
from leadout.engine.parallel import Group, Share
from leadout.errors import StartupError
from leadout.kernels.interface import Kernels, Matrix
from leadout.kernels.reference import ReferenceKernels

Shape = tuple[int, ...]

_FLOAT_FORMATS, _FP8_FORMAT = ("BF16", "F16", "F32"), "F8_E4M3"
_DERIVED_TENSORS = ("rotary_emb.inv_freq", "lm_head.weight")  # saved by some tools, although implied
_CALIBRATION_TENSORS = (".input_scale", ".k_scale", ".v_scale", ".kv_scale")  # the kernels need none


class Weights(Protocol):
    """Several tensors, given as {name: rows}, come stacked into one, so that one product serves them all."""

    kernels: Kernels
    group: Group

    def matrix(self, rows: Mapping[str, Share], inputs: Share) -> Matrix: ...

    def vector(self, rows: Mapping[str, Share]) -> Tensor: ...


class Inventory:
    """Weights that hold nothing. Building a model on them lists the tensors that it needs, and their size."""

    def __init__(self, dtype: torch.dtype, layout: fp8.Layout | None, group: Group) -> None:
        self.kernels: Kernels = ReferenceKernels(torch.device("cpu"))
        self._dtype, self._layout, self.group = dtype, layout, group
        self.shapes: dict[str, Shape] = {}
        self.bytes = 0

    def matrix(self, rows: Mapping[str, Share], inputs: Share) -> Matrix:
        for name, share in rows.items():
            self.shapes[name] = share.total, inputs.total
            self.bytes += share.size * self._row_bytes(name, inputs)
        return Matrix(torch.empty(0), 0)

    def vector(self, rows: Mapping[str, Share]) -> Tensor:
        for name, share in rows.items():
            self.shapes[name] = (share.total,)
            self.bytes += share.size * torch.float32.itemsize
        return torch.empty(0)

    def _row_bytes(self, name: str, inputs: Share) -> int:
        """Only the files know which weights are FP8, but by custom those of the layers' projections are."""
        if self._layout is None or "_proj." not in name:
            return inputs.size * self._dtype.itemsize
        scales = fp8.block_columns(inputs).size if self._layout == "block" else 1
        return inputs.size + scales * torch.float32.itemsize


class Loader:
    """Reads one matrix at a time, so that a model goes from the disk to a card through little RAM."""

    def __init__(self, files: "TensorFiles", dtype: torch.dtype, kernels: Kernels, group: Group) -> None:
        self._files, self._dtype, self.kernels, self.group = files, dtype, kernels, group

    def matrix(self, rows: Mapping[str, Share], inputs: Share) -> Matrix:
        parts = {name: self._files.read(name, share, inputs) for name, share in rows.items()}
        scales = {
            name: fp8.scales_by_row(self._files.read(self._files.scales[name]), share, inputs)
            for name, share in rows.items()
            if name in self._files.scales
        }
        if len(scales) == len(parts):
            columns = max(each.shape[1] for each in scales.values())
            stacked = torch.cat([each.expand(-1, columns) for each in scales.values()])
            return self.kernels.pack(_stack([*parts.values()]), stacked)
        # A stack has one dtype, so FP8 parts beside wider ones are widened.
        parts |= {name: fp8.widen(parts[name], each) for name, each in scales.items()}
        return self.kernels.pack(_stack([part.to(self._dtype) for part in parts.values()]))

    def vector(self, rows: Mapping[str, Share]) -> Tensor:
        parts = [self._files.read(name, share).to(self._dtype) for name, share in rows.items()]
        return _stack(parts).to(self.kernels.device, torch.float32, copy=True)


def _stack(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0].contiguous()


class _Entry(NamedTuple):
    path: Path
    shape: Shape
    format: str


class TensorFiles:
    """Safetensors files that are known to hold exactly the tensors that a model needs."""

    def __init__(self, paths: list[Path], needed: Mapping[str, Shape]) -> None:
        self._entries = {name: entry for path in paths for name, entry in _read_header(path).items()}
        self.scales: dict[str, str] = {}  # for each FP8 weight, the name of its scales
        for name, (path, shape, stored_as) in self._entries.items():
            if name not in needed:
                continue
            if shape != needed[name]:
                raise StartupError(f"{path}: {name} is {shape}, but config.json implies {needed[name]}.")
            if stored_as == _FP8_FORMAT and len(shape) == 2:
                self.scales[name] = self._find_scales(name)
            elif stored_as not in _FLOAT_FORMATS:
                raise StartupError(f"{path} stores {name} as {stored_as}, which is not supported.")
        for name in sorted(self._entries.keys() - needed.keys() - {*self.scales.values()}):
            if not name.endswith(_DERIVED_TENSORS + _CALIBRATION_TENSORS):
                path = self._entries[name].path
                raise StartupError(f"{path} holds {name}, for which its config.json has no place.")
        if missing := sorted(needed.keys() - self._entries.keys()):
            raise StartupError(f"The checkpoint lacks {len(missing)} of its tensors, such as {missing[0]}.")

    def read(self, name: str, *shares: Share) -> Tensor:
        """With a share for each dimension, only that part."""
        # Opened anew each time: pages of a file that stays mapped would count as a second copy.
        with safe_open(self._entries[name].path, "pt") as file:
            return (
                file.get_slice(name)[tuple(each.cut for each in shares)] if shares else file.get_tensor(name)
            )

    def _find_scales(self, weight: str) -> str:
        for name in (weight + suffix for suffix in fp8.SCALE_SUFFIXES):
            if name in self._entries:
                path, shape, stored_as = self._entries[name]
                if stored_as in _FLOAT_FORMATS and shape in fp8.scale_shapes(*self._entries[weight].shape):
                    return name
                raise StartupError(
                    f"{path}: {name} is {shape} of {stored_as}, which is not a float for each tensor, "
                    f"channel or block of a weight that is {self._entries[weight].shape}."
                )
        raise StartupError(f"{self._entries[weight].path} stores {weight} as FP8, but it has no scales.")


def _read_header(path: Path) -> dict[str, _Entry]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: _Entry(path, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()
            }
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is truncated or is not a safetensors file: {error}") from error
