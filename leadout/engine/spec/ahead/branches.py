"""The rows on which a drafter continues a sequence in several ways at once."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from leadout.engine.kv_cache.pages import UNBOUNDED, StateRun
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT
from leadout.engine.spec.ahead.trunks import Trunk
from leadout.engine.worker.executor import CacheCopies
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.input_builder import PreparedPass
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.pass_buffers import PassShape
from leadout.kernels import step
from leadout.kernels.constants import PAGE_SIZE


class Branches(NamedTuple):
    """Branches that were forked together. Each field is [branches]."""

    ids: np.ndarray  # in their `BranchPool`
    positions: np.ndarray  # of the token that each starts with
    num_stored: np.ndarray  # tokens in the recurrent state that each has copied


class BranchPool:
    """A fixed set of branches, each with a row of the input batch, a few pages and a state slot of its own.

    A branch reads the full pages of the trunk that it was forked from, and writes only to
    its own. It takes no reference to the trunk's pages, so its cost on the host does not grow with the
    context. If the trunk moves on or is freed, the branch drafts badly, and nothing else is affected.

    All of its work is on arrays, since a pass may have hundreds of branches.
    """

    def __init__(self, runner: ModelRunner, batch: InputBatch, rows: range) -> None:
        """Set up a branch on each of `rows`, or on as many as fit in half of the runner's cache."""
        self._runner = runner
        self._batch = batch
        self._first_row = rows.start
        # A block may start at the last position of a page.
        self._pages_each = math.ceil((PAGE_SIZE - 1 + batch.largest_block) / PAGE_SIZE)
        caches = self._reserve_caches(len(rows))
        self.size = len(caches)
        self._own_pages = {  # [branches, pages] for each kind of attention layer
            kind: np.array([_pages(cache, kind) for cache in caches], np.int64)
            for kind in runner.page_tables.by_kind
        }
        self._own_slots = np.array([cache.recurrent.slot for cache in caches], np.int64)
        self._is_recurrent = RECURRENT in runner.executor.kinds
        self._free = list(range(self.size))

    @property
    def num_free(self) -> int:
        return len(self._free)

    def rows(self, branches: Branches) -> np.ndarray:
        """Their rows of the input batch."""
        return self._first_row + branches.ids

    def fork(self, trunks: list[Trunk], positions: np.ndarray) -> Branches:
        """Start branches, each of which leaves its trunk at a position. `write_first_tokens` must follow.

        The arguments have an entry for each branch: at least one, and no more than are free. A trunk's cache
        must have been launched on everything before the position.
        """
        ids = np.array(self._free[-len(positions) :], np.int64)
        del self._free[-len(positions) :]
        num_stored = np.array([len(trunk.tokens) for trunk in trunks])
        branches = Branches(ids, positions, num_stored)

        trunk_rows = np.array([trunk.row for trunk in trunks])
        starts = np.stack([self.rows(branches), trunk_rows, positions])
        # Only penalties and bad words read a sequence's earlier tokens.
        reads_history = any(trunk.request.logits_options for trunk in trunks)
        history_length = int(positions.max()) if reads_history else 0
        stream = self._batch.stream
        stream.submit(partial(self._write_rows, starts, history_length))

        caches = [_cache_of(trunk) for trunk in trunks]
        copies = {kind: self._fork_pages(kind, branches, trunk_rows, caches) for kind in self._own_pages}
        if self._is_recurrent:
            trunk_slots = np.array([cache.recurrent.slot for cache in caches])
            copies[RECURRENT] = np.column_stack([trunk_slots, self._own_slots[ids]])
        stream.submit(partial(self._runner.executor.copy_cache, CacheCopies(copies)))
        return branches

    def write_first_tokens(self, rows: Tensor, tokens: Tensor) -> None:
        """Give new branches the tokens by which they leave their trunks. It runs as work on the stream."""
        state = self._batch.state
        state.token_ids[rows, state.num_tokens[rows] - 1] = tokens.int()

    def prepare(self, branches: Branches, depth: int) -> PreparedPass:
        """Describe the pass that drafts one more token on each branch, which has `depth` of them so far."""
        count = len(branches.ids)
        limit = self._runner.max_model_len
        runs = np.zeros((count, step.NUM_RUN_COLUMNS), np.int64)
        runs[:, step.ROW] = self.rows(branches)
        runs[:, step.MAX_START] = limit
        runs[:, step.START_OFFSET] = depth - 1
        runs[:, step.MAX_END] = limit
        runs[:, step.END_OFFSET] = depth
        runs[:, step.NUM_SAMPLES] = 1

        state_runs = np.zeros((0, step.NUM_STATE_COLUMNS), np.int64)
        if self._is_recurrent:
            state_runs = np.tile(StateRun(0, 0, UNBOUNDED), (count, 1))
            state_runs[:, step.SOURCE] = self._own_slots[branches.ids]
            state_runs[:, step.SLOT] = self._own_slots[branches.ids]
            if depth == 0:  # the first pass replays the trunk's log, as far as the branch agrees with it
                state_runs[:, step.MAX_STORED] = branches.num_stored

        longest = min(int(branches.positions.max()) + 1 + depth, limit)
        shape = PassShape(count, count, count, math.ceil(longest / PAGE_SIZE))
        num_kv_tokens = int(branches.positions.sum()) + count * (1 + depth)
        return PreparedPass(shape, runs, state_runs, num_kv_tokens, num_kv_tokens)

    def free(self, branches: Branches) -> None:
        """Give branches back. Passes that are launched on them still run first."""
        self._free += branches.ids.tolist()

    def _reserve_caches(self, max_count: int) -> list[SequenceCache]:
        """Take each branch's pages and state slot from the pool, for good."""
        pool = self._runner.pool
        length = self._pages_each * PAGE_SIZE
        caches: list[SequenceCache] = []
        while len(caches) < max_count:
            cache = SequenceCache([])
            if not pool.reserve(cache, length) or pool.used > pool.size // 2:
                pool.free(cache)
                break
            pool.prepare_pass(cache, length, 0)  # sliding windows allocate only now
            caches.append(cache)
        return caches

    def _fork_pages(
        self, kind: int, branches: Branches, trunk_rows: np.ndarray, trunk_caches: list[SequenceCache]
    ) -> np.ndarray:
        """Write the branches' page tables for one kind of layer, and return the partial pages to copy.

        `trunk_rows` and `trunk_caches` have an entry for each branch. The result is as in `CacheCopies`.
        """
        first_pages, offsets = np.divmod(branches.positions, PAGE_SIZE)
        own_pages = self._own_pages[kind][branches.ids]
        # At the end of the context, the table's last entry is written more than once, with the same page.
        last_page = self._runner.capacity.pages - 1
        columns = np.minimum(first_pages[:, None] + np.arange(self._pages_each), last_page)
        pages = np.take_along_axis(own_pages, columns - first_pages[:, None], axis=1)
        entries = np.column_stack([self.rows(branches), trunk_rows, columns, pages])
        self._batch.stream.submit(partial(self._write_page_tables, kind, entries, int(first_pages.max())))

        (partial_branches,) = offsets.nonzero()
        sources = [
            _pages(trunk_caches[branch], kind)[page]
            for branch, page in zip(
                partial_branches.tolist(), first_pages[partial_branches].tolist(), strict=True
            )
        ]
        return np.column_stack([np.array(sources, np.int64), own_pages[partial_branches, 0]])

    def _write_page_tables(self, kind: int, entry_array: np.ndarray, num_shared: int) -> None:
        """Copy the first `num_shared` entries of each trunk's page table, and add the branch's own pages."""
        entries = self._batch.stream.upload(entry_array)
        rows, trunk_rows, columns, pages = entries.split([1, 1, self._pages_each, self._pages_each], dim=1)
        table = self._runner.page_tables.by_kind[kind]
        table[rows[:, 0], :num_shared] = table[trunk_rows[:, 0], :num_shared]
        table[rows, columns] = pages.int()

    def _write_rows(self, start_array: np.ndarray, history_length: int) -> None:
        """Give each branch its trunk's sampling settings and first `history_length` tokens."""
        rows, trunk_rows, positions = self._batch.stream.upload(start_array)
        state = self._batch.state
        for setting in (state.temperatures, state.top_ks, state.top_ps, state.seeds):
            setting[rows] = setting[trunk_rows]
        if history_length:
            state.token_ids[rows, :history_length] = state.token_ids[trunk_rows, :history_length]
            for options in self._batch.penalties:
                options[rows] = options[trunk_rows]
        state.num_tokens[rows] = positions + 1
        state.num_draft_tokens.index_fill_(0, rows, 0)


def _cache_of(trunk: Trunk) -> SequenceCache:
    assert trunk.draft.cache is not None
    return trunk.draft.cache


def _pages(cache: SequenceCache, kind: int) -> list[int]:
    return cache.full.pages if kind == FULL_ATTENTION else cache.windows[kind].pages
