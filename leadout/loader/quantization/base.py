"""The interface of a weight format, and the plainest one: unquantized floats."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.kernels.integer import IntegerWeight
from leadout.loader.stored_tensor import ALL_ROWS, Shape, StoredTensor

_HUGE_PAGES_FROM_BYTES = 4 << 20
_LARGE_PROJECTION = re.compile(r"_proj(_qkv|_z)?\.weight$")


class TensorReader(Protocol):
    """Reads a checkpoint's tensors by the names that the model uses."""

    def read(self, name: str, rows: slice = ALL_ROWS) -> Tensor:
        """Some rows of a tensor, as they are stored."""


class Stack(NamedTuple):
    """Shards of stored weights whose rows are stacked into one matrix, or into one for each expert."""

    shards_by_expert: Sequence[Sequence[tuple[str, Shard]]]  # each a weight's name, and its outputs
    inputs: Shard
    has_experts: bool

    @property
    def shards(self) -> Iterator[tuple[str, Shard]]:
        """All the shards, one expert's after another's."""
        return chain.from_iterable(self.shards_by_expert)

    @property
    def shape(self) -> Shape:
        """[outputs, inputs], or [experts, outputs, inputs]."""
        outputs = sum(shard.size for _, shard in self.shards_by_expert[0])
        if self.has_experts:
            return len(self.shards_by_expert), outputs, self.inputs.size
        return outputs, self.inputs.size


class ScaledWeight(NamedTuple):
    """A weight of floats, as `Kernels.pack` and `pack_experts` take it."""

    values: Tensor
    scales: Tensor | None = None

    @classmethod
    def concatenate(cls, stack: Stack, values: list[Tensor], scales: list[Tensor]) -> "ScaledWeight":
        """Join the rows of a stack's shards. `scales` is empty for a format that has none."""
        joined = concatenate_rows(values).unflatten(0, stack.shape[:-1])
        if not scales:
            return cls(joined)
        return cls(joined, concatenate_rows(scales).unflatten(0, stack.shape[:-1]))


class StoredWeight(NamedTuple):
    """A weight that was found in a checkpoint's files."""

    format: "WeightFormat"
    tensor_names: list[str]  # of all the tensors that hold it, such as its scales


class WeightFormat(ABC):
    """One way of storing a matrix. Each is a frozen dataclass, and weights in equal ones can be stacked."""

    def is_usual_for(self, name: str) -> bool:
        """Whether a checkpoint in this format usually stores the weight `name` in it.

        Only the files can say for certain, and a model is sized before they are downloaded.
        """
        return bool(_LARGE_PROJECTION.search(name))

    def find(self, name: str, shape: Shape, stored: Mapping[str, StoredTensor]) -> StoredWeight | None:
        """Check the tensors of the weight `name`, and return None if it is not stored in this kind of format.

        The files decide the details, so the result's format may differ from this one.
        """
        return None

    def input_order(self, tensors: TensorReader, name: str) -> Tensor | None:
        """The input that each column of what `read` returns multiplies, or None if they are in order."""
        return None

    @abstractmethod
    def size_bytes(self, outputs: Shard, inputs: Shard) -> int:
        """The memory that a shard takes once it is loaded. One that the format cannot cut is refused."""

    @abstractmethod
    def read(self, tensors: TensorReader, stack: Stack) -> ScaledWeight | IntegerWeight:
        """Read a stack of weights, with the checkpoint's own values."""


@dataclass(frozen=True)
class FloatFormat(WeightFormat):
    """Unquantized weights, which are held in `dtype`."""

    dtype: torch.dtype

    def size_bytes(self, outputs: Shard, inputs: Shard) -> int:
        return outputs.size * inputs.size * self.dtype.itemsize

    def read(self, tensors: TensorReader, stack: Stack) -> ScaledWeight:
        values = [
            tensors.read(name, outputs.indices)[:, stack.inputs.indices].to(self.dtype)
            for name, outputs in stack.shards
        ]
        return ScaledWeight.concatenate(stack, values, [])


def concatenate_rows(parts: list[Tensor]) -> Tensor:
    """Concatenate tensors by rows. A single contiguous one is returned without a copy."""
    first = parts[0]
    if len(parts) == 1:
        return first.contiguous()
    num_bytes = sum(part.nbytes for part in parts)
    if num_bytes < _HUGE_PAGES_FROM_BYTES or not first.is_cpu or len({part.dtype for part in parts}) > 1:
        return torch.cat(parts)
    # Numpy asks for huge pages and torch does not. Faulting in small ones takes longer than the copy.
    memory = torch.from_numpy(np.empty(num_bytes, np.uint8))
    return torch.cat(parts, out=memory.view(first.dtype).view(-1, *first.shape[1:]))
