"""One model's page tables on the device, which the host updates by differences."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT
from leadout.engine.worker.buckets import ListWork
from leadout.engine.worker.stream import Stream

_UPDATE_BUCKETS = (64, 1024)  # entries. Only a long cached prefix brings more at once.


class DevicePageTables:
    """A table of [rows, pages] for each kind of attention layer. The rows are those of the input batch."""

    def __init__(self, stream: Stream, kinds: Iterable[int], num_rows: int, max_pages: int) -> None:
        self._max_pages = max_pages
        self.by_kind = {
            kind: stream.zeros(num_rows, max_pages, dtype=torch.int32) for kind in kinds if kind != RECURRENT
        }
        self._writers = {
            kind: ListWork(stream, partial(_write, table)) for kind, table in self.by_kind.items()
        }

    def capture(self) -> None:
        """Capture the updates as graphs. Call it before any sequence has pages."""
        for writer in self._writers.values():
            writer.capture(_UPDATE_BUCKETS, entry_shape=[2])

    def update(self, caches: Mapping[int, SequenceCache]) -> None:
        """Upload the page table entries that are new since the last update. `caches` is keyed by row."""
        for kind, writer in self._writers.items():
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
                writer.submit(np.column_stack([places, pages]))


def _write(device_table: Tensor, updates: Tensor) -> None:
    """Write page ids to a table. `updates` is [entries, 2]: an index in the flattened table, and a page."""
    places, pages = updates.T
    device_table.view(-1).index_copy_(0, places, pages.int())
