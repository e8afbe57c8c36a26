"""Files that hold users' text, or what was learnt from it: only their owner may read them."""

import os
from collections.abc import Callable
from pathlib import Path

from leadout.errors import LeadoutError

PARTIAL_SUFFIX = ".partial"  # of whatever is still being written


def make_private_folder(path: Path) -> None:
    """Create a folder that only this user can enter, or make an existing one of theirs so."""
    path.mkdir(0o700, parents=True, exist_ok=True)
    if path.is_symlink() or path.stat().st_uid != os.getuid():
        raise LeadoutError(f"{path} is not a folder of this user's.")
    path.chmod(0o700)


def write_private_file(path: Path, save: Callable[[Path], object]) -> None:
    """Have `save` write a temporary file in a private folder, and rename it to `path` once it is on disk."""
    temporary = path.with_name(path.name + PARTIAL_SUFFIX)
    try:
        save(temporary)
        temporary.chmod(0o600)
        flush_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    """Wait until a file, or a folder's list of files, would survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
