"""Writes another version of a drafter's weights over the tensors of the one that is loaded.

Every tensor keeps its address, so the graphs that were captured stay valid. The matrices are read one at a
time, so a GPU never holds a second drafter.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.worker.drafter_weights import drafter_weights
from leadout.engine.worker.stream import Stream
from leadout.errors import StartupError
from leadout.kernels.backends import kernels_for
from leadout.kernels.interface import Kernels, Matrix
from leadout.kernels.reference import ReferenceKernels
from leadout.loader.weights import Rows, Weights
from leadout.models.drafters.network import HiddenStateProjection
from leadout.models.interface import Model


@dataclass(frozen=True, kw_only=True)
class _UnreadMatrix(Matrix):
    """Stands where a matrix belongs in a model, and says how to read it."""

    read: Callable[[], Matrix]


class _DeferringWeights:
    """`Weights` that read vectors at once, and leave each matrix for later."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.kernels = ReferenceKernels(torch.device("cpu"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._weights, name)

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        return _UnreadMatrix(torch.empty(0), 0, read=partial(self._weights.matrix, rows, inputs))

    def experts(self, rows_by_expert: Sequence[Rows], inputs: Shard) -> Matrix:
        return _UnreadMatrix(torch.empty(0), 0, read=partial(self._weights.experts, rows_by_expert, inputs))


class WeightUpdate:
    """A checkpoint that differs from the loaded drafter's only in the values of its tensors.

    Its methods build the model once more, without reading any matrix, and walk the two models side by side.
    So whatever a layer derives from its weights is updated too. They yield after each matrix, for the caller
    to run steps in between. The drafter is of no use until they have ended.
    """

    def __init__(
        self, checkpoint: Checkpoint, kernels: Kernels, stream: Stream, rounds_activations: bool
    ) -> None:
        """Open and check the files. This leaves the device alone, so any thread may call it."""
        if kernels.device.type == "cpu":
            # What a CPU back end has packed shares its memory with whatever it packed before.
            kernels = kernels_for(kernels.device, checkpoint.dtype, rounds_activations=rounds_activations)
        if checkpoint.has_untied_head():
            raise StartupError(
                f"{checkpoint.source.name} has a head of its own. Set tie_word_embeddings to false in its "
                "config.json."
            )
        self._checkpoint = checkpoint
        self._stream = stream
        weights = drafter_weights(checkpoint, kernels, TensorParallelGroup())
        self._weights = cast(Weights, _DeferringWeights(weights))

    def overwrite_model(self, model: Model) -> Iterator[None]:
        """Update the drafter's model or network."""
        yield from self._overwrite(model, self._checkpoint.build(self._checkpoint.config, self._weights, 1))

    def overwrite_projection(self, projection: HiddenStateProjection) -> Iterator[None]:
        """Update the projection of the target's hidden states."""
        yield from self._overwrite(projection, type(projection)(self._checkpoint.config, self._weights))

    def _overwrite(self, old: object, new: object) -> Iterator[None]:
        for old_part, new_part in _paired_parts(old, new, set()):
            if isinstance(new_part, _UnreadMatrix):
                self._overwrite_matrix(old_part, new_part.read())
                yield
            elif old_part.shape == new_part.shape:  # RoPE's table differs, since it was built for one token
                self._stream.submit(partial(old_part.copy_, new_part))

    def _overwrite_matrix(self, old: Matrix, new: Matrix) -> None:
        pairs = list(_paired_parts(old, new, set()))
        if not pairs or any(_layout(first) != _layout(second) for first, second in pairs):
            raise StartupError(f"{self._checkpoint.source.name} stores a weight in another format.")
        for old_tensor, new_tensor in pairs:
            self._stream.submit(partial(old_tensor.copy_, new_tensor))


def _paired_parts(old: Any, new: Any, visited: set[tuple[int, int]]) -> Iterator[tuple[Any, Any]]:
    """Yield each tensor and unread matrix within `new`, after what stands in the same place within `old`."""
    if old is None or old is new or (id(old), id(new)) in visited:
        return
    visited.add((id(old), id(new)))
    if isinstance(new, Tensor | _UnreadMatrix):
        yield old, new
    elif type(old) is not type(new):
        return
    elif isinstance(new, list | tuple):
        for old_item, new_item in zip(old, new, strict=True):
            yield from _paired_parts(old_item, new_item, visited)
    elif isinstance(new, dict):
        for key, new_item in new.items():
            yield from _paired_parts(old.get(key), new_item, visited)
    elif hasattr(new, "__dict__"):
        yield from _paired_parts(vars(old), vars(new), visited)


def _layout(tensor: Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype
