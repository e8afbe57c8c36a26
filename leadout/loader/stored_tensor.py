"""Where a tensor lies in a checkpoint's files, and how it is stored."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.errors import StartupError

Shape = tuple[int, ...]
ALL_ROWS = slice(None)

# Stored dtypes, under safetensors' names. GGUF's quantized types go by their own.
TORCH_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
FLOAT_DTYPES = tuple(TORCH_DTYPES)
INTEGER_DTYPES = ("I64", "I32", "BOOL")
FP8 = "F8_E4M3"
UINT8 = "U8"
MXFP4 = "MXFP4"  # not one of safetensors' own: a U8 tensor with two values in each byte


class StoredTensor(NamedTuple):
    """One tensor as a model sees it. It may be only a part of the tensor in the file."""

    path: Path
    key: str  # the name in the file
    shape: Shape  # as the model sees it, and counting MXFP4's or GGUF's values and not their bytes
    dtype: str
    # These are applied in order, as it is read.
    load: Callable[[], Tensor] | None = None  # maps the file's tensor, if that is not in a safetensors file
    view: Callable[[Tensor], Tensor] | None = None  # transposes the file's tensor, or picks out the part
    row_order: Tensor | None = None  # the stored row for each of the model's
    update: Callable[[Tensor, slice], Tensor] | None = None  # merges an adapter into the given rows


def require_tensor(stored: Mapping[str, StoredTensor], name: str, shape: Shape, *dtypes: str) -> StoredTensor:
    """Return the tensor `name`, or raise a StartupError unless it has this shape and one of these dtypes."""
    tensor = stored.get(name)
    if tensor is None:
        raise StartupError(f"The checkpoint lacks the tensor {name}.")
    if tensor.shape != shape:
        what = f"an expert's part of {tensor.key}" if tensor.view and ".experts." in name else tensor.key
        raise StartupError(f"{tensor.path}: {what} is {tensor.shape}, but config.json implies {shape}.")
    if tensor.dtype not in dtypes:
        raise StartupError(f"{tensor.path} stores {tensor.key} as {tensor.dtype}, which is not supported.")
    return tensor
