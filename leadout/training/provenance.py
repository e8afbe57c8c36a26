"""What a run or a cache was made from, and whether a later run may go on with it."""

import hashlib
from pathlib import Path
from typing import Any

from leadout.errors import LeadoutError


def fingerprint(path: Path, length: int | None = None) -> dict[str, Any]:
    """Of the file's first `length` bytes, or of all that it has now."""
    try:
        left = length = path.stat().st_size if length is None else length
        digest = hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(min(left, 1 << 20)):
                digest.update(chunk)
                left -= len(chunk)
    except OSError as error:
        raise LeadoutError(f"cannot read {path}: {error.strerror}") from error
    return {"path": str(path), "bytes": length, "sha256": digest.hexdigest()}


def difference(earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    """The first fact that differs. The prompts may have grown, since a Router appends to its recording."""
    for name, value in now.items():
        if (was := earlier.get(name, {})) != value and not (
            name == "prompts" and fingerprint(Path(value["path"]), was["bytes"])["sha256"] == was["sha256"]
        ):
            return name
    return None
