"""Replays passes as CUDA graphs, because launching a model's kernels takes longer than running them.

A pass is two graphs: the layers, padded to a bucket of tokens, and the head with the sampler, padded to a
bucket of draws. How the tokens divide among sequences is only data, so one graph serves decoding,
verification at any block size, drafting and prefill.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from leadout.engine.models.interface import Inputs, LayerCache, Model
from leadout.engine.passes import DRAW_DTYPES, Capacity, Feed, Passes, Store
from leadout.kernels.interface import Batch, Draws, Kernels

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # given work on fixed buffers, returns a way to do it again

# Beyond the last, the device is busy for longer than Python takes to launch its work.
_BUCKETS = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 1025, 64))
_ALIGNMENT = 16  # words. Triton compiles another kernel for a pointer that is less aligned than usual.
_IDLE_DRAW = 0.0, 0, 1.0, 0, 0  # greedy, which is the cheapest


class CudaCapture:
    """Its graphs share their working memory, so none may leave a result there."""

    def __init__(self) -> None:
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __call__(self, work: Work) -> Work:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()  # compiles kernels and connects ranks, which cannot be done during a capture
        graph = torch.cuda.CUDAGraph()
        # thread_local, or NCCL's watchdog thread would break the capture by querying its events.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


class _Inputs:
    """Every input of a pass, as views of one run of words. The page tables come last, being mostly unused."""

    def __init__(self, words: Callable[[int], Tensor], most: Capacity) -> None:
        sizes = [*[most.tokens] * 3, most.sequences + 1, *[most.draws] * (1 + len(DRAW_DTYPES))]
        offsets = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
        self._tables_offset, self._table_size = offsets[-1], most.pages
        self._words = words(self._tables_offset + most.sequences * most.pages)
        token_ids, positions, slots, starts, self.wanted, *draws = (
            self._words[start:end] for start, end in pairwise(offsets)
        )
        tables = self._words[self._tables_offset :].view(most.sequences, most.pages)
        self.batch = Batch(token_ids, positions, slots, starts, tables)
        self.draws = Draws(*(field.view(dtype) for field, dtype in zip(draws, DRAW_DTYPES, strict=True)))

    def up_to_table(self, sequence: int) -> Tensor:
        return self._words[: self._tables_offset + sequence * self._table_size]


class GraphedPasses(Passes):
    """A pass that no graph has room for is launched from Python."""

    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        stores: Sequence[Store],
        vocabulary: int,
        capacity: Capacity,
        capture: Capture,
        taps: Sequence[int] = (),
    ) -> None:
        super().__init__(model, kernels, stores, vocabulary, taps)
        self._token_buckets, self._draw_buckets = _buckets(capacity.tokens), _buckets(capacity.draws)
        self._most = most = capacity._replace(tokens=self._token_buckets[-1], draws=self._draw_buckets[-1])
        self._staged = _Inputs(partial(torch.zeros, dtype=torch.int64, pin_memory=self._on_gpu), most)
        self._inputs = _Inputs(partial(torch.zeros, dtype=torch.int64, device=kernels.device), most)
        self._tables_in_use = 0, 0  # rows and columns
        self._hidden = torch.zeros(most.tokens, model.hidden_size, device=kernels.device)
        width = getattr(model, "feature_size", 0)
        self._given = torch.zeros(most.tokens, width, device=kernels.device) if width else None
        self._tapped: Tensor | None = None  # as wide as the first pass shows that it must be
        self._tokens = torch.zeros(most.draws, dtype=torch.int64, device=kernels.device)
        self._confidences = torch.zeros(most.draws, device=kernels.device)
        # Captured on nothing but padding, which leaves the cache alone. The largest go first, so that
        # the rest fit in the memory that they took.
        self._stage(Feed([], [], [], [0], [], [], []))
        self._layers = {size: capture(partial(self._run_layers, size)) for size in self._token_buckets[::-1]}
        self._heads = {size: capture(partial(self._run_head, size)) for size in self._draw_buckets[::-1]}

    def _launch(self, feed: Feed) -> Sequence[Tensor]:
        tokens, draws = len(feed.token_ids), len(feed.draws)
        needed = tokens, len(feed.page_tables), draws, max(map(len, feed.page_tables))
        if any(need > room for need, room in zip(needed, self._most, strict=True)):
            return super()._launch(feed)
        self._stage(feed)
        if self._given is not None and feed.features is not None:
            self._given[:tokens] = feed.features
        self._layers[self._token_buckets[bisect_left(self._token_buckets, tokens)]]()
        self.features = self._hidden[:, :0] if self._tapped is None else self._tapped
        if feed.rules:  # their shapes vary, so only the layers are replayed
            return self._draw_by_rules(self._hidden[self._inputs.wanted[:draws]], feed)
        if draws:
            self._heads[self._draw_buckets[bisect_left(self._draw_buckets, draws)]]()
        return self._tokens[:draws], self._confidences[:draws]

    def _stage(self, feed: Feed) -> None:
        """The last pass ended by waiting for the device, so its copy is no longer reading these."""
        staged, batch = self._staged, self._staged.batch
        columns = [*zip(*feed.draws, strict=True)] or [()] * len(_IDLE_DRAW)
        for field, values, padding in (
            (batch.token_ids, feed.token_ids, 0),
            (batch.positions, feed.positions, 0),
            (batch.slots, feed.slots, -1),
            (batch.starts, feed.starts, feed.starts[-1]),
            (staged.wanted, feed.wanted, 0),
            *zip(staged.draws, columns, _IDLE_DRAW, strict=True),
        ):
            array = field.numpy()
            array[: len(values)], array[len(values) :] = values, padding
        tables, (stale_rows, stale_columns) = batch.page_tables.numpy(), self._tables_in_use
        tables[:stale_rows, :stale_columns] = 0
        for row, table in zip(tables, feed.page_tables, strict=False):
            row[: len(table)] = table
        self._tables_in_use = len(feed.page_tables), max(map(len, feed.page_tables), default=0)
        changed = max(stale_rows, len(feed.page_tables))
        self._inputs.up_to_table(changed).copy_(staged.up_to_table(changed), non_blocking=True)

    def _run_layers(self, tokens: int) -> None:
        token_ids, positions, slots, starts, tables = self._inputs.batch
        sequences = min(tokens, self._most.sequences)
        batch = Batch(
            token_ids[:tokens],
            positions[:tokens],
            slots[:tokens],
            starts[: sequences + 1],
            tables[:sequences],
        )
        cache = [LayerCache(batch, each.tensors) for each in self.stores]
        given = None if self._given is None else self._given[:tokens]
        inputs = Inputs(batch.token_ids, batch.positions, cache, given)
        self._hidden[:tokens], features = self.model.forward(inputs, self._taps)
        if features:
            if self._tapped is None:
                self._tapped = self._hidden.new_zeros(
                    self._most.tokens, sum(each.shape[1] for each in features)
                )
            torch.cat(features, 1, out=self._tapped[:tokens])

    def _run_head(self, rows: int) -> None:
        logits = self._head(self._hidden[self._inputs.wanted[:rows]])
        draws = Draws(*(field[:rows] for field in self._inputs.draws))
        self._tokens[:rows], self._confidences[:rows] = self.kernels.sample(logits, draws)


def _buckets(most: int) -> list[int]:
    return [*(size for size in _BUCKETS[:-1] if size < most), min(most, _BUCKETS[-1])]
