"""The sizes that CUDA graphs are captured for, and graphs of small work that takes a list from the host."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from leadout.engine.worker.stream import Stream, Work

Key = TypeVar("Key")

_SMALL_BUCKETS = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 1024, 64), 1024)
_MATMUL_TILE = 128  # tokens. A large pass costs as much as the next multiple of this, padded or not.
_BUCKETS_PER_DOUBLING = 16


def buckets_up_to(largest: int) -> list[int]:
    """Return the sizes to capture graphs for, in rising order and ending with `largest`."""
    buckets = list(_SMALL_BUCKETS)
    while buckets[-1] < largest:
        power_of_two = 1 << (buckets[-1].bit_length() - 1)
        buckets.append(buckets[-1] + max(power_of_two // _BUCKETS_PER_DOUBLING, _MATMUL_TILE))
    return [*(size for size in buckets if size < largest), largest]


def bucket_for(size: int, buckets: Sequence[int]) -> int:
    """Return the smallest of `buckets` that holds `size`."""
    return buckets[bisect_left(buckets, size)]


def capture_each(stream: Stream, work: Callable[[Key], object], keys: Iterable[Key]) -> dict[Key, Work]:
    """Capture `work` for each key. The keys rise in size, and capturing runs the work once.

    The largest goes first, so that the rest fit in the memory that it took.
    """
    with torch.inference_mode():
        return {key: stream.capture(partial(work, key)) for key in reversed(list(keys))}


class ListWork:
    """Work on the device that takes a list of integer entries from the host, such as rows of the input batch.

    Once captured, it is one upload and one replay. The list is then padded by repeating its last entry, so
    the work must give the same result for a repeated entry.
    """

    def __init__(self, stream: Stream, work: Callable[[Tensor], object]) -> None:
        self._stream = stream
        self._work = work
        self._buckets: Sequence[int] = ()

    def capture(self, buckets: Sequence[int], entry_shape: Sequence[int] = ()) -> None:
        """Capture graphs for lists of these lengths. That runs the work on entries of zeros."""
        self._entries = self._stream.zeros(buckets[-1], *entry_shape)
        self._graphs = capture_each(self._stream, lambda size: self._work(self._entries[:size]), buckets)
        self._buckets = buckets

    def submit(self, entries: np.ndarray) -> None:
        """Queue the work for int64 `entries`, which the host must not change afterwards."""
        self._stream.submit(partial(self.run, entries))

    def run(self, entries: np.ndarray) -> None:
        """Do as `submit` does, from within work on the stream. A list that no graph holds runs eagerly."""
        if not self._buckets or len(entries) > self._buckets[-1]:
            self._work(self._stream.upload(entries))
            return
        size = bucket_for(len(entries), self._buckets)
        padded = entries.take(np.arange(size), axis=0, mode="clip")
        self._stream.upload_to(self._entries[:size], padded)
        self._graphs[size]()
