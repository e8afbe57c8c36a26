"""Cached folders of config and tokenizer files, for models that do not come as such a folder."""

import hashlib
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from leadout.errors import StartupError
from leadout.machine import cache_home


def derived_folder(key: str, write_files: Callable[[Path], None]) -> Path:
    """The folder for `key`, which must cover all that `write_files` depends on. It is written only once."""
    parent = cache_home() / "leadout" / "models"
    folder = parent / hashlib.sha256(key.encode()).hexdigest()[:24]
    if folder.is_dir():
        return folder
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            unfinished = Path(scratch, "model")
            unfinished.mkdir()
            write_files(unfinished)
            with suppress(OSError):  # another replica may have finished first
                unfinished.rename(folder)
        folder.stat()
    except OSError as error:
        raise StartupError(
            f"A model's config and tokenizer cannot be written to {parent}: {error.strerror}. Set "
            "XDG_CACHE_HOME to a writable folder."
        ) from error
    return folder
