"""Identifies what a run or a feature cache was made from, so that a later run can tell if it may reuse it."""

import hashlib
from pathlib import Path
from typing import Any

from leadout.engine.checkpoint import Checkpoint
from leadout.errors import LeadoutError

_CHUNK_BYTES = 1 << 20


def file_fingerprint(path: Path, length: int | None = None) -> dict[str, Any]:
    """The path, length and SHA-256 of a file's first `length` bytes, by default of all that it has now."""
    digest = hashlib.sha256()
    try:
        if length is None:
            length = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, length, _CHUNK_BYTES):
                digest.update(file.read(min(length - start, _CHUNK_BYTES)))
    except OSError as error:
        raise LeadoutError(f"cannot read {path}: {error.strerror}") from error
    return {"path": str(path), "bytes": length, "sha256": digest.hexdigest()}


def checkpoint_fingerprint(checkpoint: Checkpoint) -> list[Any]:
    """A checkpoint's name, version and precision. A folder's version is when its weights were written."""
    source = checkpoint.source
    version = source.commit or [file.stat().st_mtime_ns for file in source.weight_files()]
    return [source.name, version, *checkpoint.precision]


def first_difference(stored: dict[str, Any], current: dict[str, Any]) -> str | None:
    """The first key of `current` that has another value in `stored`, or None if they agree.

    The prompt file may have grown at its end, since a Router appends to its recording.
    """
    for key, value in current.items():
        stored_value = stored.get(key, {})
        if stored_value == value:
            continue
        if key == "prompts" and _starts_with(Path(value["path"]), stored_value):
            continue
        return key
    return None


def _starts_with(path: Path, fingerprint: dict[str, Any]) -> bool:
    """Whether a file begins with the bytes that `fingerprint` was taken of."""
    return file_fingerprint(path, fingerprint["bytes"])["sha256"] == fingerprint["sha256"]
