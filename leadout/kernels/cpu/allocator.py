"""Allocates the memory of weights, KV caches and recurrent states, on huge pages where Linux has them."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from leadout.kernels.cpu.tile import CACHE_LINE

# Numba has no narrow floats, so a tensor is handed to it as the integer type that `formats.py` expects.
STORAGE_DTYPES = {
    torch.int8: torch.int8,  # MXFP4
    torch.uint8: torch.uint8,  # MXFP4's scales, and integer weights
    torch.float8_e4m3fn: torch.uint8,
    torch.bfloat16: torch.uint16,
    torch.uint32: torch.uint32,  # pairs of bfloat16
    torch.float16: torch.int16,
    torch.float32: torch.float32,
}
_SLAB_BYTES = 256 << 20


class SlabAllocator:
    """Cuts tensors from large anonymous mappings, so that even small weights lie on huge pages."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)  # what is left of the current slab

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return zeros in the storage type for `dtype`. They take no RAM until they are touched."""
        num_bytes = math.prod(shape) * dtype.itemsize
        if num_bytes > len(self._free):
            self._free = _map_slab(max(num_bytes, _SLAB_BYTES))
        memory = self._free[:num_bytes]
        aligned_bytes = math.ceil(num_bytes / CACHE_LINE) * CACHE_LINE
        self._free = self._free[aligned_bytes:]
        return memory.view(STORAGE_DTYPES[dtype]).view(shape)


def _map_slab(num_bytes: int) -> Tensor:
    slab = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not in every build
        slab.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(slab, dtype=torch.uint8)
