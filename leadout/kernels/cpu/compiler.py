"""Compiles kernels with Numba for the CPU at hand, and caches the machine code on disk."""

import ast
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.caching import UserProvidedCacheLocator
from numba.core.cpu_options import ParallelOptions
from numba.types import CompileResultWAP

from leadout.kernels.compile_cache import cache_folder, compile_in_one_process

_PACKAGE = "leadout.kernels."
_PACKAGE_FOLDER = Path(__file__).parents[1]


def _cpu_features() -> set[str]:
    """Return the features of the CPU that Numba compiles for: this one, unless NUMBA_CPU_NAME is set."""
    listed = numba.config.CPU_FEATURES
    if listed is None:
        listed = llvmlite.binding.get_host_cpu_features().flatten()
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


CPU_FEATURES = _cpu_features()
IS_ARM64 = llvmlite.binding.get_process_triple().split("-")[0] in ("aarch64", "arm64")


@cache
def _imported_files(source_file: Path) -> list[Path]:
    """Return the modules of `leadout.kernels` that a file imports directly, leaving out `__init__` files."""
    names = []
    for node in ast.walk(ast.parse(source_file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    relative_names = [name.removeprefix(_PACKAGE) for name in names if name.startswith(_PACKAGE)]
    paths = [_PACKAGE_FOLDER / f"{name.replace('.', '/')}.py" for name in relative_names]
    return [path for path in paths if path.is_file()]


@cache
def source_hash(source_file: Path) -> str:
    """Hash a module's source, and that of every kernel module that it imports, directly or not."""
    files = [source_file]
    for file in files:  # the list grows as imports are found
        for imported in _imported_files(file):
            if imported not in files:
                files.append(imported)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


class SourceHashLocator(UserProvidedCacheLocator):
    """Tells Numba to cache a kernel in a folder named for the `source_hash` of its module.

    Numba by itself notices a change to a kernel's own file, but not to the helpers and constants that it
    inlines. It also keys by the file's path, so that each installation would compile afresh.
    """

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        source_file = Path(py_file)
        return f"{source_file.stem}-{source_hash(source_file)}"


def helper(function: Callable[..., Any]) -> Any:
    """Decorate a function that only kernels call. It is compiled, and cached, as part of them."""
    return numba.njit(error_model="numpy")(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Decorate an entry point. It releases the GIL, and only its `prange` loops use threads.

    Allocate scratch space in a helper. Numba may hoist it out of a `prange`, for all threads to share.
    """
    parallel: Any = False
    if "prange" in function.__code__.co_names:
        parallel = ParallelOptions(False)
        parallel.enabled = True
        parallel.prange = True
    jit = numba.njit(cache=True, nogil=True, error_model="numpy", parallel=parallel)

    # Numba reads these globals as it decorates. They are put back, since the user's own code shares them.
    config = numba.config
    previous_folder = config.CACHE_DIR
    previous_locators = config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR = str(cache_folder())
    # Numba's own locators are the fallback, should a module's own folder there not be writable.
    config.CACHE_LOCATOR_CLASSES = f"{__name__}.SourceHashLocator,InTreeCacheLocator,UserWideCacheLocator"
    try:
        dispatcher = jit(function)
    finally:
        config.CACHE_DIR = previous_folder
        config.CACHE_LOCATOR_CLASSES = previous_locators
    compile_in_one_process(dispatcher)
    return dispatcher


def address_of(dispatcher: Any, argument_types: tuple[Any, ...]) -> int:
    """Return the address at which a kernel can be called as a C function, while `dispatcher` lives."""
    return int(CompileResultWAP(dispatcher.get_compile_result(numba.void(*argument_types))).address)
