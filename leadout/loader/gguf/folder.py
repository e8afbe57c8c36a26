"""Writes a GGUF model's config and tokenizer as the files that the rest of leadout reads."""

import json
import struct
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path

from leadout.errors import StartupError
from leadout.loader import download
from leadout.loader.derived_folder import derived_folder
from leadout.loader.gguf import tokenizer
from leadout.loader.gguf.config import generation_config, model_config
from leadout.loader.gguf.header import MAX_HEADER_BYTES, Header, HeaderFile, read_header

_VERSION = 2  # of what is written for a given header. Raising it makes every cached folder stale
_LATER_PART_HEADER_BYTES = 1 << 20  # only a split file's first part has the tokenizer
_MAX_CONFIG_TENSOR_BYTES = 1 << 16

_ReadBytes = Callable[[int, int, int], bytes]  # given a part's index, an offset and a length


def local_metadata_folder(paths: Sequence[Path]) -> Path:
    """The folder for GGUF files on this machine."""
    files = tuple(HeaderFile.whole(path) for path in paths)
    return _local_metadata_folder(files, tuple(path.stat().st_ctime_ns for path in paths))


@cache
def hub_metadata_folder(repository: str, commit: str, file_names: tuple[str, ...]) -> Path:
    """The folder for GGUF files on the hub. If they are not cached, only their headers are downloaded."""
    cached = [download.cached_file(repository, commit, name) for name in file_names]
    if all(cached):
        return local_metadata_folder([path for path in cached if path])

    def read_bytes(part: int, offset: int, length: int) -> bytes:
        return download.read_range(repository, commit, file_names[part], offset, length).data

    with tempfile.TemporaryDirectory() as scratch:
        files = []
        for index, name in enumerate(file_names):
            length = _LATER_PART_HEADER_BYTES if index else MAX_HEADER_BYTES
            start = download.read_range(repository, commit, name, 0, length)
            path = Path(scratch, str(index))
            path.write_bytes(start.data)
            files.append(HeaderFile(f"{repository}/{name}", path, start.file_size))
        header = read_header(files)
    return _metadata_folder(header, read_bytes)


@lru_cache(maxsize=8)
def _local_metadata_folder(files: tuple[HeaderFile, ...], change_times: tuple[int, ...]) -> Path:
    """`change_times` only keys the cache, so that a file which was replaced is read again."""

    def read_bytes(part: int, offset: int, length: int) -> bytes:
        with files[part].path.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    return _metadata_folder(read_header(files), read_bytes)


def _metadata_folder(header: Header, read_bytes: _ReadBytes) -> Path:
    def read_floats(name: str) -> list[float]:
        tensor = header.tensors[name]
        if tensor.type_name != "F32" or tensor.num_bytes > _MAX_CONFIG_TENSOR_BYTES:
            raise ValueError(f"{name} is {tensor.shape} of {tensor.type_name}")
        data = read_bytes(tensor.part, tensor.offset, tensor.num_bytes)
        return [value for (value,) in struct.iter_unpack("<f", data)]

    try:
        config = model_config(header, read_floats)
        key = json.dumps([_VERSION, config, header.metadata])
        return derived_folder(key, partial(_write_files, header, config))
    except StartupError:
        raise
    except Exception as error:  # any key may hold any type, and the Rust parser raises the base class
        raise StartupError(f"The metadata of {header.name} is invalid: {error!r}") from error


def _write_files(header: Header, config: dict[str, object], folder: Path) -> None:
    tokenizer.build_tokenizer(header).save(str(folder / "tokenizer.json"), pretty=False)
    contents = {
        "config.json": config,
        "tokenizer_config.json": tokenizer.tokenizer_config(header),
        "generation_config.json": generation_config(header) | {"eos_token_id": tokenizer.end_tokens(header)},
    }
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content))
