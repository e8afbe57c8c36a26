"""Muon for the matrices and Adam for the rest. Muon gets far more from few examples and few steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_MATRIX_RATE, _VECTOR_RATE, _MOMENTUM, _DECAY = 0.018, 0.01, 0.9, 0.05
_SMALL = 0.1  # the size that a vector of zeros is taken to have
_GENTLY = 0.1  # for weights that have been trained before
_WARM_UP_STEPS, _COOL_DOWN = 10, 0.7  # the rate falls to nothing over this share of the time
USUAL_STEPS = 1400  # that the rates suit
_BAND = 128  # rows
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315


class Optimiser:
    def __init__(self, parameters: Sequence[Tensor], trained: bool) -> None:
        self._matrices = [each for each in parameters if each.ndim == 2]
        self._momenta = [torch.zeros_like(each) for each in self._matrices]
        # Each weight moves in proportion to the size that it starts with.
        self._lengths = [each.detach().norm(dim=1).mean().item() for each in self._matrices]
        vectors = [each.detach() for each in parameters if each.ndim < 2]
        sizes = [max(each.abs().mean().item(), _SMALL) for each in vectors]
        groups = [{"params": [each]} for each in parameters if each.ndim < 2]
        self._adam, self._sizes = torch.optim.Adam(groups, betas=(0.9, 0.99)), sizes
        self._parameters, self._gain, self.steps = parameters, _GENTLY if trained else 1.0, 0

    @torch.no_grad()
    def step(self, progress: float) -> None:
        self.steps += 1
        rate = self._gain * min(self.steps / _WARM_UP_STEPS, 1, (1 - progress) / _COOL_DOWN)
        rate *= min(max((USUAL_STEPS * progress / self.steps) ** 0.25, 0.5), 3)  # few steps must be long
        for group, size in zip(self._adam.param_groups, self._sizes, strict=True):
            group["lr"] = rate * _VECTOR_RATE * size
        self._adam.step()
        for matrix, momentum, length in zip(self._matrices, self._momenta, self._lengths, strict=True):
            if (gradient := matrix.grad) is not None:
                ahead = gradient.lerp_(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
                matrix.mul_(1 - rate * _MATRIX_RATE * _DECAY)
                matrix.sub_(orthogonalise(ahead), alpha=rate * _MATRIX_RATE * length)
        for each in self._parameters:
            each.grad = None

    def state(self) -> dict[str, Any]:
        tensors = [each.detach() for each in (*self._parameters, *self._momenta)]
        return {"tensors": tensors, "adam": self._adam.state_dict(), "steps": self.steps}

    @torch.no_grad()
    def restore(self, state: dict[str, Any]) -> None:
        for tensor, saved in zip((*self._parameters, *self._momenta), state["tensors"], strict=True):
            tensor.copy_(saved)
        self._adam.load_state_dict(state["adam"])
        self.steps = state["steps"]


def orthogonalise(matrix: Tensor) -> Tensor:
    """Brings the singular values of each band of rows near 1.

    On a CPU, torch.optim.Muon's iteration over a whole matrix costs several times the step's own arithmetic.
    This one runs on each band's small Gram matrix, and touches the band only twice.
    """
    rows, (a, b, c) = len(matrix), _NEWTON_SCHULZ
    bands = (pad(matrix, (0, 0, 0, -rows % _BAND)) if rows % _BAND else matrix).unflatten(0, (-1, _BAND))
    gram, identity = bands @ bands.mT, torch.eye(_BAND, device=matrix.device)
    size = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30
    gram, factor = gram / size, identity * size.rsqrt()
    for left in reversed(range(5)):
        change = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        factor, gram = change @ factor, change @ gram @ change if left else gram
    return (factor @ bands).flatten(0, 1)[:rows]
