"""A checkpoint's files, seen as tensors with uniform names and one tensor for each expert's projection."""

import pickle
import re
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from leadout.errors import StartupError
from leadout.kernels.constants import MXFP4_BLOCK, SCALE_BLOCK
from leadout.loader.quantization import fp8

Shape = tuple[int, ...]

_FLOATS, _INTEGERS, _FP8, _MXFP4 = ("BF16", "F16", "F32"), ("I64", "I32", "BOOL"), "F8_E4M3", "MXFP4"
_FORMATS = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float8_e4m3fn": _FP8,
    "int64": "I64",
    "int32": "I32",
    "bool": "BOOL",
}
_PREFIXES = {"model.language_model.": "model.", "language_model.": ""}
_NOT_TEXT = ("visual.", "vision_", "audio_", "embed_vision.", "embed_audio.", "multi_modal_projector.")
_FOREIGN = ("mtp.", *_NOT_TEXT, *(f"model.{part}" for part in _NOT_TEXT))
_DERIVED_TENSORS = ("rotary_emb.inv_freq", "lm_head.weight")  # saved by some tools, although implied
# The kernels need none of these.
_CALIBRATION_TENSORS = (".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")
_COMPARED_ROWS = 64
# For each ending of a tensor that holds all of a layer's experts: that of one expert's, and its dimensions.
_FUSED_ENDINGS = {
    "": ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("weight", 4),
    "_scales": ("weight_scale", 3),
    **{suffix: (f"weight{suffix}", 3) for suffix in fp8.SCALE_SUFFIXES},
}
_FUSED_EXPERTS = re.compile(rf"(.*\bexperts)\.(gate_up|down)_proj({'|'.join(_FUSED_ENDINGS)})")


class Naming(NamedTuple):
    """How to read the names in a checkpoint."""

    prefixes: Mapping[str, str] = {}  # as stored: as the model has it
    # The starts of names, once changed, that are somebody else's unless the model asks for them.
    foreign: tuple[str, ...] = _FOREIGN
    patterns: Mapping[str, str] = {}  # regular expressions and their replacements, applied first
    transposed: frozenset[str] = frozenset()  # weights stored as [inputs, outputs], by their changed names
    spare: tuple[str, ...] = ()  # regular expressions that find more names that are somebody else's
    only: tuple[str, ...] = ("",)  # the starts of the changed names that are looked at

    def reads(self, stored: str) -> bool:
        return self.rename(stored).startswith(self.only)

    def is_foreign(self, name: str) -> bool:
        return name.startswith(self.foreign) or any(re.search(pattern, name) for pattern in self.spare)

    def rename(self, name: str) -> str:
        for pattern, replacement in self.patterns.items():
            name = re.sub(pattern, replacement, name)
        for stored, ours in (*self.prefixes.items(), *_PREFIXES.items()):
            if name.startswith(stored):
                return ours + name.removeprefix(stored)
        return name


class _Entry(NamedTuple):
    path: Path
    key: str  # its name in the file
    shape: Shape
    format: str
    view: Callable[[Tensor], Tensor] | None = None  # where it is only a part of what is stored, or transposed


class TensorFiles:
    """Safetensors files or torch pickles. Making one reads their headers only."""

    def __init__(self, paths: list[Path], naming: Naming = Naming()) -> None:  # noqa: B008
        self._naming = naming
        self._pickles = {path: _read_pickle(path) for path in paths if path.suffix != ".safetensors"}
        self._open: dict[Path, Any] = {}
        stored: dict[str, _Entry] = {}
        for entry in (entry for path in paths for entry in self._list(path) if naming.reads(entry.key)):
            if (first := stored.setdefault(naming.rename(entry.key), entry)).key != entry.key:
                raise StartupError(f"{entry.path}: {first.key} and {entry.key} are the same tensor.")
        for name in naming.transposed & stored.keys():
            stored[name] = stored[name]._replace(shape=stored[name].shape[::-1], view=torch.t)
        self._entries = {new: part for name in stored for new, part in _split_experts(name, stored)}
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.scales: dict[str, str] = {}  # for each quantised weight that was checked, the name of its scales

    def check(
        self, needed: Mapping[str, Shape], integers: Collection[str] = (), ignored: tuple[str, ...] = ()
    ) -> None:
        """That these are exactly the tensors that a model needs."""
        needed = {name: shape for name, shape in needed.items() if name.startswith(self._naming.only)}
        for name, (path, key, shape, stored_as, view) in self._entries.items():
            if name not in needed:
                continue
            if shape != needed[name]:
                what = f"an expert's part of {key}" if view not in (None, torch.t) else key
                raise StartupError(f"{path}: {what} is {shape}, but config.json implies {needed[name]}.")
            if stored_as in (_FP8, _MXFP4) and len(shape) == 2:
                self.scales[name] = self._find_scales(name)
            elif stored_as not in (_INTEGERS if name in integers else _FLOATS):
                raise StartupError(f"{path} stores {key} as {stored_as}, which is not supported.")
        for name in sorted(self._entries.keys() - needed.keys() - {*self.scales.values()}):
            spare = name.endswith(_DERIVED_TENSORS + _CALIBRATION_TENSORS) or name.startswith(ignored)
            if not (spare or self._naming.is_foreign(name)):
                path, key, *_ = self._entries[name]
                raise StartupError(f"{path} holds {key}, for which its config.json has no place.")
        if missing := sorted(needed.keys() - self._entries.keys()):
            raise StartupError(f"The checkpoint lacks {len(missing)} of its tensors, such as {missing[0]}.")

    def check_tied(self, copy: str, original: str) -> None:
        """That `copy`, which will not be loaded, is absent or the same, though perhaps rounded."""
        if not all(entry and entry.format in _FLOATS for entry in map(self._entries.get, (copy, original))):
            return
        first, second = self.read(copy), self.read(original)
        rows = torch.linspace(0, len(second) - 1, _COMPARED_ROWS).long()
        same = first.shape == second.shape and any(
            torch.equal(a[rows].to(b.dtype), b[rows]) for a, b in ((first, second), (second, first))
        )
        self.release()
        if not same:
            path, key, *_ = self._entries[copy]
            raise StartupError(
                f"{path}: {key} differs from {self._entries[original].key}, although its config.json ties "
                "them. Set tie_word_embeddings to false there."
            )

    def read(self, name: str) -> Tensor:
        """It is mapped from its file, so a slice of it costs only its own bytes. MXFP4 comes as uint8."""
        path, key, _, _, view = self._entries[name]
        if path not in self._pickles and path not in self._open:
            self._open[path] = safe_open(path, "pt")
        tensor = self._pickles[path][key] if path in self._pickles else self._open[path].get_tensor(key)
        return view(tensor) if view else tensor

    def release(self) -> None:
        """Pages of a file that stays mapped would count as a second copy."""
        self._open.clear()

    def _list(self, path: Path) -> list[_Entry]:
        if path in self._pickles:
            dtypes = {
                key: str(each.dtype).removeprefix("torch.") for key, each in self._pickles[path].items()
            }
            return [
                _Entry(path, key, tuple(self._pickles[path][key].shape), _FORMATS.get(dtype, dtype))
                for key, dtype in dtypes.items()
            ]
        try:
            with safe_open(path, "pt") as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
                return [_Entry(path, key, tuple(s.get_shape()), s.get_dtype()) for key, s in slices.items()]
        except (SafetensorError, OSError) as error:
            raise StartupError(f"{path} is truncated or is not a safetensors file: {error}") from error

    def _find_scales(self, weight: str) -> str:
        path, key, (outputs, inputs), stored_as, _ = self._entries[weight]
        kind, formats, shapes = "FP8", [*_FLOATS], fp8.scale_shapes(outputs, inputs)
        wanted = "a float for each tensor, channel or block"
        if stored_as == _MXFP4:
            kind, formats, shapes = _MXFP4, ["U8"], [(outputs, inputs // MXFP4_BLOCK)]
            wanted = "a byte for each block"
        for name in (weight + suffix for suffix in fp8.SCALE_SUFFIXES):
            if scales := self._entries.get(name):
                if scales.format in formats and scales.shape in shapes:
                    return name
                raise StartupError(
                    f"{scales.path}: {scales.key} is {scales.shape} of {scales.format}, which is not "
                    f"{wanted} of a weight that is {outputs, inputs}."
                )
        raise StartupError(f"{path} stores {key} as {kind}, but it has no scales.")


def _split_experts(name: str, stored: Mapping[str, _Entry]) -> Iterator[tuple[str, _Entry]]:
    """Some checkpoints hold all of a layer's experts in one tensor, with their gate and up halves fused."""
    entry, fused = stored[name], _FUSED_EXPERTS.fullmatch(name)
    if not fused or len(entry.shape) != _FUSED_ENDINGS[fused[3]][1]:
        yield name, entry
        return
    stem, projection, suffix = fused.groups()
    # gpt-oss, which alone has biases, interleaves the halves and stores plain weights transposed.
    interleaved, parts = f"{stem}.{projection}_proj_bias" in stored, projection.split("_")
    if suffix in fp8.SCALE_SUFFIXES and (weight := stored.get(name.removesuffix(suffix))):
        outputs, rows = weight.shape[-2], entry.shape[1]
        if interleaved or (len(parts) > 1 and outputs not in (rows, rows * SCALE_BLOCK)):
            raise StartupError(f"{entry.path}: the scales in {entry.key} do not divide between gate and up.")

    def view(expert: int, half: int, whole: Tensor) -> Tensor:
        part = whole[expert].flatten(1) if suffix == "_blocks" else whole[expert]
        part = part.T if interleaved and not suffix else part
        return part[half :: len(parts)] if interleaved else part.tensor_split(len(parts))[half]

    for half, part in enumerate(parts if entry.shape[0] else []):
        shape, stored_as = tuple(view(0, half, torch.empty(entry.shape, device="meta")).shape), entry.format
        if suffix == "_blocks" and stored_as == "U8":
            shape, stored_as = (shape[0], 2 * shape[1]), _MXFP4
        for expert in range(entry.shape[0]):
            one = entry._replace(shape=shape, format=stored_as, view=partial(view, expert, half))
            yield f"{stem}.{expert}.{part}_proj.{_FUSED_ENDINGS[suffix][0]}", one


def _read_pickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            raise StartupError(
                f"{path} holds more than tensors, and loading it could run its code."
            ) from None
        raise StartupError(f"{path} is truncated or is not a torch checkpoint.") from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(each, Tensor) for key, each in tensors.items()
    ):
        raise StartupError(f"{path} does not hold a dictionary of named tensors.")
    return {key: each.detach() for key, each in tensors.items()}
