"""Makes Triton's interpreter enough like a card to run the kernels, and to compare their bits."""

from collections.abc import Iterator
from contextlib import contextmanager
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
    teach_tensors = interpreter._patch_lang_tensor

    def and_loop_bounds(tensor: type, scope: Any) -> None:
        """Triton 3.6 reads them in a way that numpy 2.4 refuses."""
        teach_tensors(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with (
        patch.object(interpreter, "_patch_lang_tensor", and_loop_bounds),
        patch("numpy.matmul", _rounded_once),
        np.errstate(all="ignore"),  # lanes that are masked off may hold anything
    ):
        yield


def _rounded_once(left: np.ndarray, right: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """numpy's own products round a row according to its place in the tile."""
    return (left.astype(np.float64) @ right.astype(np.float64)).astype(dtype)
