"""One model's page tables on the device, which the host updates by differences."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT
from leadout.engine.worker.stream import Stream


class DevicePageTables:
    """A table of [rows, pages] for each kind of attention layer. The rows are those of the input batch."""

    def __init__(self, stream: Stream, kinds: Iterable[int], num_rows: int, max_pages: int) -> None:
        self._stream = stream
        self._max_pages = max_pages
        self.by_kind = {
            kind: stream.zeros(num_rows, max_pages, dtype=torch.int32) for kind in kinds if kind != RECURRENT
        }

    def update(self, caches: Mapping[int, SequenceCache]) -> None:
        """Upload the page table entries that are new since the last update. `caches` is keyed by row."""
        for kind, device_table in self.by_kind.items():
            places: list[int] = []
            pages: list[int] = []
            for row, cache in caches.items():
                table = cache.full if kind == FULL_ATTENTION else cache.windows[kind]
                if table.num_uploaded < len(table.pages):
                    first = row * self._max_pages
                    places += range(first + table.num_uploaded, first + len(table.pages))
                    pages += table.pages[table.num_uploaded :]
                    table.num_uploaded = len(table.pages)
            if places:
                self._stream.submit(partial(self._write, device_table, np.array([places, pages], np.int64)))

    def _write(self, device_table: Tensor, updates: np.ndarray) -> None:
        places, pages = self._stream.upload(updates)
        device_table.view(-1).index_copy_(0, places, pages.int())
