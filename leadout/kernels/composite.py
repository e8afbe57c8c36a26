"""Weights that take more than one kernel call: stacks of several formats, and those with reordered inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.kernels.interface import Matrix, Routes


class MatrixPart(NamedTuple):
    """Consecutive outputs of a `CompositeMatrix`."""

    matrix: Matrix
    # [experts, inputs]: for each of the matrix's columns, the input that it multiplies. Weights that were
    # quantized in activation order have their columns sorted, so that each group's are neighbours.
    input_order: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class CompositeMatrix(Matrix):
    """A weight whose outputs are those of its parts, side by side."""

    parts: tuple[MatrixPart, ...]

    def linear(self, x: Tensor, linear: Callable[[Tensor, Matrix], Tensor]) -> Tensor:
        """Compute `Kernels.linear`, by calling a back end's own for each part."""
        outputs = []
        for matrix, input_order in self.parts:
            reordered = x if input_order is None else x[:, input_order[0]]
            outputs.append(linear(reordered, matrix))
        return _side_by_side(outputs)

    def linear_experts(
        self, x: Tensor, routes: Routes, linear_experts: Callable[[Tensor, Matrix, Routes], Tensor]
    ) -> Tensor:
        """Compute `Kernels.linear_experts`, by calling a back end's own for each part."""
        outputs = []
        for matrix, input_order in self.parts:
            reordered = x
            if input_order is not None:
                experts = routes.experts.flatten()
                row_for_each_route = x.repeat_interleave(len(experts) // len(x), dim=0)
                reordered = row_for_each_route.gather(1, input_order[experts])
            outputs.append(linear_experts(reordered, matrix, routes))
        return _side_by_side(outputs)


def stack_parts(parts: Sequence[MatrixPart]) -> Matrix:
    """Join parts into one weight. A single part with its inputs in order is a plain matrix."""
    if len(parts) == 1 and parts[0].input_order is None:
        return parts[0].matrix
    outputs = sum(part.matrix.outputs for part in parts)
    return CompositeMatrix(torch.empty(0), outputs, parts=tuple(parts))


def _side_by_side(outputs: list[Tensor]) -> Tensor:
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]
