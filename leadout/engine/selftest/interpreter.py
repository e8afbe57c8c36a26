"""Makes Triton's interpreter enough like a GPU to run the kernels, and to compare their bits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from triton.runtime import interpreter

from leadout.engine.selftest.compiling import SHARED_BYTES
from leadout.kernels.gpu.device import Gpu

INTERPRETER = Gpu(torch.device("cpu"), 90, SHARED_BYTES[90], multiprocessors=2)


@contextmanager
def interpreting() -> Iterator[None]:
    """Patch the interpreter while kernels run in it. TRITON_INTERPRET must be set before Triton's import."""
    patch_tensor_class = interpreter._patch_lang_tensor

    def patch_tensor_class_and_index(tensor_class: type, scope: Any) -> None:
        patch_tensor_class(tensor_class, scope)
        # Triton 3.6 reads a loop's bounds in a way that numpy 2.4 refuses.
        scope.set_attr(tensor_class, "__index__", lambda self: int(self.handle.data.item()))

    with (
        patch.object(interpreter, "_patch_lang_tensor", patch_tensor_class_and_index),
        patch("numpy.matmul", _matmul_in_float64),
        np.errstate(all="ignore"),  # elements that are masked off may hold anything
        _without_wasted_work(),
    ):
        yield


@contextmanager
def _without_wasted_work() -> Iterator[None]:
    """Make the interpreter faster, by skipping two things that cannot affect a result.

    It redoes all integer arithmetic in 64 bits for an overflow check that only its debug mode reads. And it
    patches `triton.language` on each call of a jitted function, although once in a launch is enough.
    """
    builder = interpreter.interpreter_builder
    options = replace(builder.options, sanitize_overflow=builder.options.debug)
    run_grid = interpreter.GridExecutor.__call__
    patch_language = interpreter._patch_lang
    patched_modules: set[str] = set()

    def run_grid_afresh(*args: Any, **kwargs: Any) -> Any:
        patched_modules.clear()  # each launch undoes its patches as it ends
        return run_grid(*args, **kwargs)

    def patch_language_once(function: Any) -> Any:
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    with (
        patch.object(builder, "options", options),
        patch.object(interpreter.GridExecutor, "__call__", run_grid_afresh),
        patch.object(interpreter, "_patch_lang", patch_language_once),
    ):
        yield


def _matmul_in_float64(left: np.ndarray, right: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Multiply in float64 and round once. numpy's own rounding depends on a row's place in the tile."""
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(dtype)
