"""The memory that a model takes: its weights, and what each kind of layer keeps."""

from typing import NamedTuple

import torch

from leadout.engine.models.interface import CacheShape, KVShape
from leadout.kernels.constants import PAGE_SIZE


class Footprint(NamedTuple):
    weight_bytes: int
    shapes: tuple[CacheShape, ...]
    cache_dtype: torch.dtype

    @property
    def page_bytes(self) -> int:
        per_token = sum(2 * each.heads * each.head_size for each in self.shapes if isinstance(each, KVShape))
        return PAGE_SIZE * per_token * self.cache_dtype.itemsize
