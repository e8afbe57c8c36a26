"""Compiles kernels with Numba, for the CPU at hand, and keeps the machine code on disk."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
from numba.core.cpu_options import ParallelOptions

from leadout.machine import cache_home


def _features() -> set[str]:
    """Those of the CPU that Numba compiles for: this one, unless NUMBA_CPU_NAME says otherwise."""
    listed = numba.config.CPU_FEATURES
    if listed is None:
        listed = llvmlite.binding.get_host_cpu_features().flatten()
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


def _cache_folder() -> Path:
    # Numba notices a change to a kernel's own file, but not to the files that it inlines.
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "constants.py"]
    version = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:16]
    return Path(os.environ.get("NUMBA_CACHE_DIR") or cache_home() / "leadout" / "kernels") / version


FEATURES = _features()
ARCHITECTURE = llvmlite.binding.get_process_triple().split("-")[0]
_CACHE_FOLDER = str(_cache_folder())


def helper(function: Callable[..., Any]) -> Any:
    """A function that only kernels call."""
    return numba.njit(error_model="numpy")(function)


def kernel(function: Callable[..., Any]) -> Any:
    """An entry point: it releases the GIL, and its `prange` loops, and nothing else, use threads.

    Allocate scratch space in a helper. Numba may hoist it out of a `prange`, for all threads to share.
    """
    only_prange = ParallelOptions(False)
    only_prange.enabled = only_prange.prange = True
    parallel = only_prange if "prange" in function.__code__.co_names else False
    jit = numba.njit(cache=True, nogil=True, error_model="numpy", parallel=parallel)
    # Numba reads this global as it decorates. Put it back, since the user's own code shares it.
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _CACHE_FOLDER
    try:
        return jit(function)
    finally:
        numba.config.CACHE_DIR = theirs
