"""Runs a pass on the device: from flat lists to drawn tokens, with one wait for the device at the end."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.engine.models import Model
from leadout.engine.settings import EngineSettings
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import Batch, Draws, Kernels, KVPages

DRAW_DTYPES = torch.float32, torch.int64, torch.float32, torch.int64, torch.int64


class Feed(NamedTuple):
    """A `Batch` and its `Draws` as plain lists, which is also how they reach the other ranks."""

    token_ids: list[int]
    positions: list[int]
    slots: list[int]
    starts: list[int]
    page_tables: list[list[int]]
    wanted: list[int]  # the tokens after which one is drawn
    draws: list[tuple[float, int, float, int, int]]  # for each of those, the fields of `Draws`


class Capacity(NamedTuple):
    """The most that one engine's scheduler puts in a pass."""

    tokens: int
    sequences: int
    draws: int
    pages: int  # of one sequence

    @classmethod
    def of(cls, settings: EngineSettings, context: int, verifies: bool) -> "Capacity":
        sequences = min(settings.max_num_seqs, settings.token_budget)
        guesses = sequences * settings.largest_block if verifies else 0
        # A drafter gives each sequence a token even when a prompt has spent the budget.
        tokens = min(settings.token_budget + (guesses if verifies else sequences), sequences * context)
        return cls(tokens, sequences, min(sequences + guesses, tokens), math.ceil(context / PAGE_SIZE))


class Passes:
    """Launches each kernel from Python."""

    def __init__(self, model: Model, kernels: Kernels, cache: Sequence[KVPages], vocabulary: int) -> None:
        self._model, self._kernels, self._cache, self._vocabulary = model, kernels, cache, vocabulary
        self._on_gpu = kernels.device.type == "cuda"

    @torch.inference_mode()
    def draw(self, feed: Feed) -> tuple[list[int], list[float]]:
        """A token and its confidence for each draw."""
        results = self._launch(feed)
        if self._on_gpu:
            results = [each.to("cpu", non_blocking=True) for each in results]
            torch.cuda.current_stream().synchronize()
        tokens, confidences = results
        return tokens.tolist(), confidences.tolist()

    @torch.inference_mode()
    def logits(self, feed: Feed) -> Tensor:
        """A row for each draw."""
        widest = max(map(len, feed.page_tables))
        tables = [table + [0] * (widest - len(table)) for table in feed.page_tables]
        batch = Batch(*map(self._tensor, (feed.token_ids, feed.positions, feed.slots, feed.starts, tables)))
        hidden = self._model.forward(batch, self._cache)
        if not feed.wanted:
            return hidden.new_empty(0, self._vocabulary)
        return self._head(hidden[self._tensor(feed.wanted)])

    def _launch(self, feed: Feed) -> Sequence[Tensor]:
        logits = self.logits(feed)
        if not feed.draws:
            return torch.empty(0), torch.empty(0)
        draws = Draws(*map(self._tensor, zip(*feed.draws, strict=True), DRAW_DTYPES))
        return self._kernels.sample(logits, draws)

    def _head(self, hidden: Tensor) -> Tensor:
        return self._model.logits(hidden)[:, : self._vocabulary]

    def _tensor(self, values: object, dtype: torch.dtype = torch.int64) -> Tensor:
        tensor = torch.tensor(values, dtype=dtype)
        # A copy from memory that is not pinned would wait for the device.
        return tensor.pin_memory().to(self._kernels.device, non_blocking=True) if self._on_gpu else tensor
