"""Reads the metadata and the list of tensors at the start of a GGUF file, with the `gguf` package."""

import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType

from leadout.errors import StartupError

FLOAT_TYPES = ("F32", "F16", "BF16")
QUANTIZED_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K")

# Bounds on what a header may claim. The largest real ones, with 262,144 tokens, take 16 MB.
MAX_HEADER_BYTES = 32 << 20
_MAX_ARRAY_LENGTH = 1 << 21
_MAX_ENTRIES = 1 << 15  # of metadata, and of tensors
_MAX_DIMENSIONS = 4


class TensorInfo(NamedTuple):
    """Where a tensor lies in a GGUF model."""

    part: int  # the index of its file
    offset: int
    num_bytes: int
    shape: tuple[int, ...]  # in torch's order, the reverse of GGUF's
    type_name: str


class Header(NamedTuple):
    """What a GGUF model says of itself, over all the parts of a split file."""

    name: str  # for messages
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]


class HeaderFile(NamedTuple):
    """A GGUF file, or as much of its start as a header may take."""

    name: str
    path: Path
    full_size: int

    @classmethod
    def whole(cls, path: Path) -> "HeaderFile":
        try:
            return cls(str(path), path, path.stat().st_size)
        except OSError as error:
            raise StartupError(f"{path} cannot be read: {error.strerror}.") from error


def read_header(files: Sequence[HeaderFile]) -> Header:
    """Read the headers of a model's files, and refuse any that are damaged or hold a type that we lack."""
    parts = [_read_part(file, index) for index, file in enumerate(files)]
    first = parts[0]
    expected_parts = first.metadata.get("split.count") or 1
    if expected_parts != len(files):
        raise StartupError(
            f"{first.name} is one of {expected_parts} parts. Keep them together, under the names that "
            "llama-gguf-split gave them."
        )
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    unsupported = sorted({info.type_name for name, info in tensors.items() if not _is_supported(name, info)})
    if unsupported:
        raise StartupError(
            f"{first.name} has tensors of type {', '.join(unsupported)}. leadout reads "
            f"{', '.join(FLOAT_TYPES + QUANTIZED_TYPES)}: choose a file such as Q4_K_M, Q5_K_M, Q6_K or Q8_0."
        )
    return Header(first.name, first.metadata, tensors)


def _is_supported(name: str, tensor: TensorInfo) -> bool:
    if tensor.type_name == "MXFP4":
        return "_exps." in name  # only the experts' kernels take it
    return tensor.type_name in FLOAT_TYPES + QUANTIZED_TYPES


def _read_part(file: HeaderFile, index: int) -> Header:
    try:
        reader = _HeaderReader(file.path)
        if reader.byte_order != "I":
            raise ValueError("its byte order is not this machine's")
        metadata = {name: _contents(field) for name, field in reader.fields.items()}
        tensors = {field.name: _tensor_info(field, index, int(reader.data_offset)) for field in reader.listed}
    except OSError as error:
        raise StartupError(f"{file.name} cannot be read: {error.strerror}.") from error
    except (ValueError, LookupError) as error:
        raise StartupError(f"{file.name} is truncated, damaged or not a GGUF file: {error}.") from error
    needed_size = max((tensor.offset + tensor.num_bytes for tensor in tensors.values()), default=0)
    if needed_size > file.full_size:
        raise StartupError(
            f"{file.name} is truncated: it has {file.full_size:,} bytes, and its header claims "
            f"{needed_size:,}. Download it again."
        )
    return Header(file.name, metadata, tensors)


def _contents(field: Any) -> Any:
    """The value of a metadata field, in Python's own types."""
    if field.types == [GGUFValueType.ARRAY]:
        return field.parts[-1]
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 1e-05, as it was written, and not 9.999999747378752e-06
    return field.contents()


def _tensor_info(field: Any, part: int, data_offset: int) -> TensorInfo:
    _, _, _, dimensions, type_id, offset = field.parts
    if not 0 < len(dimensions) <= _MAX_DIMENSIONS:
        raise ValueError(f"{field.name} has {len(dimensions)} dimensions")
    shape = tuple(reversed(dimensions.tolist()))
    start = data_offset + int(offset[0])
    try:
        tensor_type = GGMLQuantizationType(int(type_id[0]))
    except ValueError:  # it is newer than the package
        return TensorInfo(part, start, 0, shape, f"number {type_id[0]}")
    block_size, block_bytes = GGML_QUANT_SIZES[tensor_type]
    if 0 in shape or shape[-1] % block_size:
        raise ValueError(f"{field.name} is {shape}, which is not whole blocks of {tensor_type.name}")
    return TensorInfo(part, start, math.prod(shape) // block_size * block_bytes, shape, tensor_type.name)


class _HeaderReader(GGUFReader):
    """The package's reader, kept to the header and to bounded memory.

    As it is, it believes any length, and makes two numpy arrays of every string: half a gigabyte for a large
    vocabulary. It also maps the tensors, which a file that has not been downloaded does not have.
    """

    listed: list[Any]  # a field for each tensor

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._require_bytes(int(offset) + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        _require_at_most(count, _MAX_ENTRIES, "metadata entries")
        return super()._build_fields(offs, count)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[Any]]:
        _require_at_most(count, _MAX_ENTRIES, "tensors")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[Any]) -> None:
        self.listed = fields

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        """Read one value. An array becomes a single part, which is a list."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        item_type = GGUFValueType(int(self._get(orig_offs, np.uint32)[0]))
        length = int(self._get(orig_offs + 4, np.uint64)[0])
        _require_at_most(length, _MAX_ARRAY_LENGTH, "items in an array")
        start = orig_offs + 12
        if item_type == GGUFValueType.STRING:
            values, end = self._read_strings(start, length)
        else:
            array = self._get(start, self.gguf_scalar_to_np[item_type], length)
            values = array.tolist()
            end = start + array.nbytes
        return end - orig_offs, [values], [0], [GGUFValueType.ARRAY]

    def _read_strings(self, offset: int, count: int) -> tuple[list[str], int]:
        """Read strings that each follow their length. Returns them, and the offset of what comes next."""
        data = self.data.data
        strings = []
        for _ in range(count):
            self._require_bytes(offset + 8)
            (length,) = struct.unpack_from("<Q", data, offset)
            end = offset + 8 + length
            self._require_bytes(end)
            strings.append(str(data[offset + 8 : end], "utf-8"))
            offset = end
        return strings, offset

    def _require_bytes(self, end: int) -> None:
        _require_at_most(end, MAX_HEADER_BYTES, "bytes")
        if end > len(self.data):
            raise ValueError("it ends within its header")


def _require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"its header claims {count:,} {what}")
