"""Runs a pass on the device: from flat lists to drawn tokens, with one wait for the device at the end."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.spec import LayerStorage, layer_kind
from leadout.engine.worker.input_batch import Feed
from leadout.engine.worker.sampler import score, steer
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import Batch, Kernels, SamplingMetadata
from leadout.models.interface import Inputs, LayerCache, Model

DRAW_DTYPES = torch.float32, torch.int64, torch.float32, torch.int64, torch.int64
_LOGITS_AT_ONCE = 1 << 24  # where there are rules, which may ask for those of a whole prompt


def draws_of(
    rows: Sequence[Sequence[float]], upload: Callable[[Any, torch.dtype], Tensor]
) -> SamplingMetadata:
    """From a row of fields for each draw."""
    return SamplingMetadata(*map(upload, zip(*rows, strict=True), DRAW_DTYPES))


class PassCapacity(NamedTuple):
    """The most that one engine's scheduler puts in a pass."""

    tokens: int
    sequences: int
    draws: int
    pages: int  # of one sequence

    @classmethod
    def of(cls, settings: EngineSettings, max_length: int, whole_blocks: bool) -> "PassCapacity":
        """`whole_blocks` is for a model that verifies or guesses a block in one pass."""
        sequences = min(settings.max_num_seqs, settings.token_budget)
        guesses = sequences * settings.largest_block if whole_blocks else 0
        # A drafter gives each sequence a token even when a prompt has spent the budget.
        tokens = min(settings.token_budget + (guesses if whole_blocks else sequences), sequences * max_length)
        return cls(tokens, sequences, min(sequences + guesses, tokens), math.ceil(max_length / PAGE_SIZE))


class Passes:
    """Launches each kernel from Python."""

    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        stores: Sequence[LayerStorage],
        vocabulary: int,
        aux_layers: Sequence[int] = (),
    ) -> None:
        self.model, self.kernels, self.stores = model, kernels, stores
        self._layer_kinds = [layer_kind(each.shape) for each in stores]
        self.kinds = sorted({*self._layer_kinds})
        self.vocabulary, self._aux_layers = vocabulary, aux_layers
        self.features = torch.empty(0)  # of the last pass's tokens if it was tapped, until the next pass
        self._on_gpu = kernels.device.type == "cuda"

    @torch.inference_mode()
    def draw(self, feed: Feed) -> list[list[Any]]:
        """A token and its confidence for each draw. Where there are rules, also the scores that they want."""
        results = self._launch(feed)
        if self._on_gpu:
            results = [each.to("cpu", non_blocking=True) for each in results]
            torch.cuda.current_stream().synchronize()
        return [each.tolist() for each in results]

    @torch.inference_mode()
    def logits(self, feed: Feed) -> Tensor:
        """A row for each draw."""
        hidden = self._forward(feed)
        return self._head(hidden) if feed.wanted else hidden.new_empty(0, self.vocabulary)

    def _forward(self, feed: Feed) -> Tensor:
        """The hidden states that the draws start from."""
        token_ids, positions, starts = map(self._tensor, (feed.token_ids, feed.positions, feed.starts))
        batches = {}
        for kind, tables in feed.page_tables.items():
            widest = max(map(len, tables))
            padded = self._tensor([table + [0] * (widest - len(table)) for table in tables])
            batches[kind] = Batch(token_ids, positions, self._tensor(feed.slots[kind]), starts, padded)
        given = None if feed.features is None else feed.features.to(self.kernels.device)
        inputs = Inputs(token_ids, positions, self._cache(batches), given)
        hidden, features = self.model.forward(inputs, self._aux_layers if feed.tapped else ())
        self.features = torch.cat(features, 1) if features else hidden.new_empty(len(hidden), 0)
        return hidden[self._tensor(feed.wanted)]

    def _cache(self, batches: Mapping[int, Batch]) -> list[LayerCache]:
        layers = zip(self._layer_kinds, self.stores, strict=True)
        return [LayerCache(batches[kind], store.tensors) for kind, store in layers]

    def _launch(self, feed: Feed) -> Sequence[Tensor]:
        hidden = self._forward(feed)
        if feed.rules:
            return self._draw_by_rules(hidden, feed)
        return self._sample(self._head(hidden), feed.draws) if feed.draws else [torch.empty(0)] * 2

    def _draw_by_rules(self, hidden: Tensor, feed: Feed) -> Sequence[Tensor]:
        results, most = [], max(_LOGITS_AT_ONCE // self.vocabulary, 1)
        for rows in (slice(start, start + most) for start in range(0, len(hidden), most)):
            raw, rules = self._head(hidden[rows]), feed.rules[rows]
            tokens, confidences = self._sample(steer(raw, rules, self._tensor), feed.draws[rows])
            results.append((tokens, confidences, score(raw, tokens, rules, self._tensor)))
        return [torch.cat(column) for column in zip(*results, strict=True)]

    def _sample(self, logits: Tensor, draws: Sequence[Sequence[float]]) -> tuple[Tensor, Tensor]:
        return self.kernels.sample(logits, draws_of(draws, self._tensor))

    def _head(self, hidden: Tensor) -> Tensor:
        return self.model.logits(hidden)[:, : self.vocabulary]

    def _tensor(self, values: object, dtype: torch.dtype = torch.int64) -> Tensor:
        tensor = torch.tensor(values, dtype=dtype)
        # A copy from memory that is not pinned would wait for the device.
        return tensor.pin_memory().to(self.kernels.device, non_blocking=True) if self._on_gpu else tensor
