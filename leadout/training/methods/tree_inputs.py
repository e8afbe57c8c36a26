"""Builds a network's inputs for the forward passes of one training step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leadout.models.interface import Inputs, LayerCache
from leadout.training.feature_cache import Example
from leadout.training.kernels import TRUNK, TrainingKVCache, TreeBatch


class TreeInputs:
    """Lays out examples as the trees that `TreeBatch` describes, and holds their KV cache between passes.

    In both kinds of pass, a row's input is the true token `token_shift` positions after the row's own, and
    `hidden_states`, for a network that takes them, is [rows, hidden size].
    """

    def __init__(self, network: Any, examples: Sequence[Example], anchors: Sequence[Tensor]) -> None:
        self._device = network.kernels.device
        self._kv_caches = [TrainingKVCache(shape.heads) for shape in network.cache_shapes]
        self._examples = examples
        self._anchors = anchors

    def trunk(self, token_shift: int = 0, hidden_states: Tensor | None = None) -> Inputs:
        """The inputs of a pass over every position of each example but its last."""
        positions = [torch.arange(len(example.tokens) - 1) for example in self._examples]
        row_anchors = [torch.full_like(example_positions, TRUNK) for example_positions in positions]
        return self._build(positions, row_anchors, token_shift, hidden_states)

    def branches(self, offsets: Tensor, token_shift: int = 0, hidden_states: Tensor | None = None) -> Inputs:
        """The inputs of a pass with a row at each of the `offsets` from each anchor."""
        positions = [(anchors[:, None] + offsets).flatten() for anchors in self._anchors]
        row_anchors = [anchors.repeat_interleave(len(offsets)) for anchors in self._anchors]
        return self._build(positions, row_anchors, token_shift, hidden_states)

    def trunk_rows(self, offsets: Tensor) -> Tensor:
        """The trunk pass's row at each offset from each anchor, or its example's last: [anchors, offsets]."""
        rows = []
        first_row = 0
        for example, anchors in zip(self._examples, self._anchors, strict=True):
            num_rows = len(example.tokens) - 1
            rows.append(first_row + (anchors[:, None] + offsets).clamp(max=num_rows - 1))
            first_row += num_rows
        return torch.cat(rows).to(self._device)

    def _build(
        self,
        positions: list[Tensor],
        row_anchors: list[Tensor],
        token_shift: int,
        hidden_states: Tensor | None,
    ) -> Inputs:
        """Build a pass's inputs from each example's row positions, and the anchor of each of those rows.

        A row takes the token that is `token_shift` after its position.
        """
        token_ids = []
        for example, example_positions in zip(self._examples, positions, strict=True):
            # A block may run past the end of its reply. The loss leaves those rows out.
            token_positions = (example_positions + token_shift).clamp(max=len(example.tokens) - 1)
            token_ids.append(torch.tensor(example.tokens)[token_positions])
        batch: Any = TreeBatch(
            row_counts=[len(example_positions) for example_positions in positions],
            positions=torch.cat(positions).to(self._device),
            anchors=torch.cat(row_anchors).to(self._device),
        )
        layer_caches = [LayerCache(batch, kv_cache) for kv_cache in self._kv_caches]
        return Inputs(torch.cat(token_ids).to(self._device), batch.positions, layer_caches, hidden_states)
