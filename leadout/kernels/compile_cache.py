"""The folder of compiled CPU kernels, which all processes of one user on a machine share."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from leadout.errors import StartupError
from leadout.machine import cache_home, is_writable_folder


def cache_folder() -> Path:
    """Return a writable folder for the kernels' machine code: the usual one, or else one under TMPDIR."""
    usual_folder = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_home() / "leadout" / "kernels")
    if is_writable_folder(usual_folder):
        return usual_folder
    temporary_folder = _private_temporary_folder()
    if temporary_folder is None:
        raise StartupError(
            f"Compiled kernels cannot be written to {usual_folder}. Set NUMBA_CACHE_DIR to a writable folder."
        )
    return temporary_folder


def count_compiled_kernels() -> int:
    """Count the kernels in the cache, one for each set of argument types."""
    return len(list(cache_folder().glob("*/*.nbc")))


def compile_in_one_process(dispatcher: Any) -> None:
    """Make processes take turns to compile a cached Numba function, so that the later ones only load it.

    Replicas start together, and would otherwise all miss the cache and compete for the same cores.
    """
    from numba.core.compiler_lock import global_compiler_lock

    compile_or_load = dispatcher.compile
    lock_path = Path(dispatcher.stats.cache_path, f"{dispatcher.__module__}.{dispatcher.__name__}.lock")

    def compile_under_lock(signature: Any) -> Any:
        # Numba's lock comes first, as a thread that holds it may go on to compile the kernels that it calls.
        with global_compiler_lock, _file_lock(lock_path):
            return compile_or_load(signature)

    dispatcher.compile = compile_under_lock


def _private_temporary_folder() -> Path | None:
    """Create this user's folder under TMPDIR. Code is loaded from it, so nobody else may write to it."""
    try:
        folder = Path(tempfile.gettempdir(), f"leadout-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        return None
    return folder


@contextmanager
def _file_lock(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on a file. It only saves work, so a file system without locks is no error."""
    with ExitStack() as stack:
        with suppress(OSError):
            file = stack.enter_context(path.open("a"))
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
