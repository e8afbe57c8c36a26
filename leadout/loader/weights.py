"""The interface through which a model asks for its weights as it is built."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.kernels.interface import Kernels, Matrix
from leadout.loader.quantization.config import QuantConfig
from leadout.loader.stored_tensor import Shape

# Rows to stack into one tensor: by each stored tensor's name, the shard or shards of its rows to take.
Rows = Mapping[str, Shard | list[Shard]]


def row_shards(rows: Rows) -> list[tuple[str, Shard]]:
    """Flatten `rows` into pairs of a tensor's name and one shard, in the order in which they are stacked."""
    pairs: list[tuple[str, Shard]] = []
    for name, shards in rows.items():
        if isinstance(shards, list):
            pairs.extend((name, shard) for shard in shards)
        else:
            pairs.append((name, shards))
    return pairs


class Weights(Protocol):
    """A source of one rank's weights, by their names in the checkpoint.

    `WeightLoader` reads them from the files, and `WeightInventory` only records what is asked for.
    """

    kernels: Kernels
    group: TensorParallelGroup
    dtype: torch.dtype  # of the weights that are not quantized
    quant_config: QuantConfig

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        """A weight, [stacked rows, inputs.size], packed for the kernels.

        Stacking lets one matmul serve several projections, such as q, k and v.
        """

    def experts(self, rows_by_expert: Sequence[Rows], inputs: Shard) -> Matrix:
        """A weight for each expert, [experts, stacked rows, inputs.size], packed for the kernels."""

    def vector(self, rows: Rows) -> Tensor:
        """A bias or a norm's weight, [stacked rows]. It is cast to `dtype`, and then held in float32."""

    def tensor(self, name: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        """All of a small tensor, cast straight to the given `dtype`, which may be an integer type."""

    def ignore(self, prefix: str) -> None:
        """Allow the files to hold tensors under this prefix, although the model does not ask for them."""

    def tie(self, copy: str, original: str) -> None:
        """Declare that `original` serves as `copy` too. If the files hold both, they must be equal."""
