"""Trainable parameters behind the loader's `Weights` interface, so that a network can be built on them."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.kernels.composite import CompositeMatrix
from leadout.kernels.interface import Kernels, Matrix
from leadout.loader.quantization.config import QuantConfig
from leadout.loader.weights import Rows, Weights, row_shards
from leadout.training.kernels import TrainingKernels

Initializer = Callable[[str, tuple[int, ...]], Tensor]  # makes a new tensor, given its name and shape


class TrainableWeights:
    """Creates each parameter when a network first asks for it, and returns the same one from then on.

    That makes a network cheap to build, and one is built for every step. Tensors that the network fuses, such
    as the query, key and value projections, are one parameter. A second fusion of tensors that exist
    already is computed from their parameters, so that it trains them too.
    """

    def __init__(
        self,
        kernels: TrainingKernels,
        frozen: Mapping[str, Tensor],
        initial: Weights | None,
        initializer: Initializer,
    ) -> None:
        """Start with no parameters.

        The `frozen` tensors are not trained. The rest come from `initial`, or else from `initializer`.
        """
        self.kernels = cast(Kernels, kernels)
        self.group = TensorParallelGroup()
        self.dtype = torch.float32
        self.quant_config = QuantConfig()
        self._frozen = dict(frozen)
        self._initial = initial
        self._initializer = initializer
        # Each is keyed by the names and rows of the checkpoint tensors that it fuses.
        self._parameters: dict[tuple[tuple[str, Shard], ...], Tensor] = {}

    def parameters(self) -> list[Tensor]:
        """The trainable tensors, in the order of their creation, which is their order in a checkpoint too."""
        return list(self._parameters.values())

    def state_dict(self) -> dict[str, Tensor]:
        """Every tensor under its published name: the parameters unfused, and then the frozen ones."""
        return {name: tensor.detach() for name, tensor in self.unfused().items()} | self._frozen

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        parameter = self._get_or_create(rows, inputs)
        return Matrix(parameter, len(parameter))

    def vector(self, rows: Rows) -> Tensor:
        return self._get_or_create(rows, None)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
        return self._frozen[name]

    def experts(self, *_: Any) -> Matrix:
        raise NotImplementedError("MoE drafters cannot be trained")

    def ignore(self, *_: Any) -> None:
        """Do nothing: there are no files whose unused tensors would be reported."""

    def tie(self, copy: str, original: str) -> None:
        """Do nothing: there are no files in which the two could differ."""

    def _get_or_create(self, rows: Rows, inputs: Shard | None) -> Tensor:
        """The parameter that fuses `rows`. It is a matrix with `inputs` as its columns, or else a vector."""
        first_name = next(iter(rows))
        if first_name in self._frozen:
            return self._frozen[first_name]
        key = tuple(row_shards(rows))
        if key in self._parameters:
            return self._parameters[key]
        if any(name == first_name for parts in self._parameters for name, _ in parts):
            tensors = self.unfused()
            return torch.cat([tensors[name] for name in rows])
        value = self._initial_value(rows, inputs)
        self._parameters[key] = value.to(self.kernels.device, torch.float32).requires_grad_()
        return self._parameters[key]

    def unfused(self) -> dict[str, Tensor]:
        """Views of the parameters, by the names of the checkpoint tensors that they fuse."""
        tensors = {}
        for parts, parameter in self._parameters.items():
            views = parameter.split([shard.size for _, shard in parts])
            for (name, _), view in zip(parts, views, strict=True):
                tensors[name] = view
        return tensors

    def _initial_value(self, rows: Rows, inputs: Shard | None) -> Tensor:
        if self._initial is None:
            columns = () if inputs is None else (inputs.size,)
            return torch.cat(
                [self._initializer(name, (shard.size, *columns)) for name, shard in row_shards(rows)]
            )
        if inputs is None:
            return self._initial.vector(rows)
        return dense_values(self._initial.matrix(rows, inputs))


def dense_values(matrix: Matrix) -> Tensor:
    """The values of a matrix that `TrainingKernels` has packed, [outputs, inputs in their own order]."""
    if not isinstance(matrix, CompositeMatrix):
        return matrix.data
    parts = []
    for part, input_order in matrix.parts:
        values = part.data.float()
        if input_order is not None:
            values = values[:, input_order[0].argsort()]
        parts.append(values)
    return torch.cat(parts)
