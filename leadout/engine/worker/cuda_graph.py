"""Replays passes as CUDA graphs, because launching a model's kernels takes longer than running them.

A pass is two graphs: the layers, padded to a bucket of tokens, and the head with the sampler, padded to a
bucket of draws. How the tokens divide among sequences is only data, so one graph serves decoding,
verification at any block size, drafting and prefill.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from leadout.engine.kv_cache.spec import RECURRENT, LayerStorage
from leadout.engine.request import GREEDY
from leadout.engine.worker.input_batch import Feed
from leadout.engine.worker.passes import DRAW_DTYPES, PassCapacity, Passes
from leadout.kernels.interface import Batch, Kernels, SamplingMetadata, StateSlot
from leadout.models.interface import Inputs, Model

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # given work on fixed buffers, returns a way to do it again

# Beyond the last, the device is busy for longer than Python takes to launch its work.
_BUCKETS = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 256, 32), *range(256, 1025, 64))
_ALIGNMENT = 16  # words. Triton compiles another kernel for a pointer that is less aligned than usual.
_IDLE_DRAW = *GREEDY, 0  # the cheapest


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

    def __init__(self, words: Callable[[int], Tensor], most: PassCapacity, widths: Mapping[int, int]) -> None:
        """`widths` are those of each kind's page table."""
        sizes = [
            *[most.tokens] * (2 + len(widths)),
            most.sequences + 1,
            *[most.draws] * (1 + len(DRAW_DTYPES)),
        ]
        tables = [most.sequences * width for width in widths.values()]
        offsets = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes + tables)]
        self._words, self._tables_offset = words(offsets[-1]), offsets[len(sizes)]
        fields = (
            self._words[start : start + size] for start, size in zip(offsets, sizes + tables, strict=False)
        )
        self.token_ids, self.positions = next(fields), next(fields)
        self.slots = {kind: next(fields) for kind in widths}
        self.starts, self.wanted = next(fields), next(fields)
        self.draws = SamplingMetadata(*(next(fields).view(dtype) for dtype in DRAW_DTYPES))
        self.page_tables = {kind: next(fields).view(most.sequences, -1) for kind in widths}

    def parts(self, sequences: int) -> list[Tensor]:
        """All that a pass of so many sequences reads, in few pieces."""
        tables = [table[:sequences] for table in self.page_tables.values()]
        return [self._words[: self._tables_offset + sum(map(Tensor.numel, tables[:1]))], *tables[1:]]


class GraphedPasses(Passes):
    """A pass that no graph has room for is launched from Python."""

    @torch.inference_mode()
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        stores: Sequence[LayerStorage],
        vocabulary: int,
        capacity: PassCapacity,
        capture: Capture,
        aux_layers: Sequence[int] = (),
    ) -> None:
        super().__init__(model, kernels, stores, vocabulary, aux_layers)
        self._token_buckets, self._draw_buckets = _buckets(capacity.tokens), _buckets(capacity.draws)
        self._most = most = capacity._replace(tokens=self._token_buckets[-1], draws=self._draw_buckets[-1])
        widths = {kind: len(StateSlot._fields) if kind == RECURRENT else most.pages for kind in self.kinds}
        self._staged = _Inputs(partial(torch.zeros, dtype=torch.int64, pin_memory=self._on_gpu), most, widths)
        self._inputs = _Inputs(partial(torch.zeros, dtype=torch.int64, device=kernels.device), most, widths)
        self._rows_in_use, self._columns_in_use = 0, dict.fromkeys(widths, 0)  # of the page tables
        self._hidden = torch.zeros(most.tokens, model.hidden_size, device=kernels.device)
        width = model.input_hidden_size
        self._given = torch.zeros(most.tokens, width, device=kernels.device) if width else None
        self._tapped: Tensor | None = None  # as wide as the first pass shows that it must be
        self._tokens = torch.zeros(most.draws, dtype=torch.int64, device=kernels.device)
        self._confidences = torch.zeros(most.draws, device=kernels.device)
        # Captured on nothing but padding, which leaves the cache alone. The largest go first, so that
        # the rest fit in the memory that they took.
        self._stage(Feed.empty(self.kinds))
        self._layers = {size: capture(partial(self._run_layers, size)) for size in self._token_buckets[::-1]}
        self._heads = {size: capture(partial(self._run_head, size)) for size in self._draw_buckets[::-1]}

    def _launch(self, feed: Feed) -> Sequence[Tensor]:
        tokens, draws = len(feed.token_ids), len(feed.draws)
        widest = (max(map(len, tables)) for kind, tables in feed.page_tables.items() if kind != RECURRENT)
        needed = tokens, len(feed.starts) - 1, draws, max(widest, default=0)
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
        staged, sequences = self._staged, len(feed.starts) - 1
        columns = [*zip(*feed.draws, strict=True)] or [()] * len(_IDLE_DRAW)
        for field, values, padding in (
            (staged.token_ids, feed.token_ids, 0),
            (staged.positions, feed.positions, 0),
            *((field, feed.slots[kind], -1) for kind, field in staged.slots.items()),
            (staged.starts, feed.starts, feed.starts[-1]),
            (staged.wanted, feed.wanted, 0),
            *zip(staged.draws, columns, _IDLE_DRAW, strict=True),
        ):
            array = field.numpy()
            array[: len(values)], array[len(values) :] = values, padding
        for kind, tables in feed.page_tables.items():
            array = staged.page_tables[kind].numpy()
            array[: self._rows_in_use, : self._columns_in_use[kind]] = 0
            for row, table in zip(array, tables, strict=False):
                row[: len(table)] = table
            self._columns_in_use[kind] = max(map(len, tables), default=0)
        changed, self._rows_in_use = max(self._rows_in_use, sequences), sequences
        for part, source in zip(self._inputs.parts(changed), staged.parts(changed), strict=True):
            part.copy_(source, non_blocking=True)

    def _run_layers(self, tokens: int) -> None:
        fixed, sequences = self._inputs, min(tokens, self._most.sequences)
        token_ids = fixed.token_ids[:tokens]
        positions = fixed.positions[:tokens]
        starts = fixed.starts[: sequences + 1]
        batches = {
            kind: Batch(token_ids, positions, fixed.slots[kind][:tokens], starts, tables[:sequences])
            for kind, tables in fixed.page_tables.items()
        }
        given = None if self._given is None else self._given[:tokens]
        inputs = Inputs(token_ids, positions, self._cache(batches), given)
        self._hidden[:tokens], features = self.model.forward(inputs, self._aux_layers)
        if features:
            if self._tapped is None:
                self._tapped = self._hidden.new_zeros(
                    self._most.tokens, sum(each.shape[1] for each in features)
                )
            torch.cat(features, 1, out=self._tapped[:tokens])

    def _run_head(self, rows: int) -> None:
        logits = self._head(self._hidden[self._inputs.wanted[:rows]])
        draws = SamplingMetadata(*(field[:rows] for field in self._inputs.draws))
        self._tokens[:rows], self._confidences[:rows] = self.kernels.sample(logits, draws)


def _buckets(most: int) -> list[int]:
    return [*(size for size in _BUCKETS[:-1] if size < most), min(most, _BUCKETS[-1])]
