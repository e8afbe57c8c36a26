"""Where a tensor lies in a checkpoint's files, and how it is stored."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]

# Stored dtypes, under safetensors' names.
FLOAT_DTYPES = ("BF16", "F16", "F32")
INTEGER_DTYPES = ("I64", "I32", "BOOL")
FP8 = "F8_E4M3"
UINT8 = "U8"
MXFP4 = "MXFP4"  # not one of safetensors' own: a U8 tensor with two values in each byte


class StoredTensor(NamedTuple):
    """One tensor as a model sees it. It may be only a part of the tensor in the file."""

    path: Path
    key: str  # the name in the file
    shape: Shape  # once `view` is applied, and counting MXFP4's values and not its bytes
    dtype: str
    view: Callable[[Tensor], Tensor] | None = None  # transposes the file's tensor, or picks out the part
