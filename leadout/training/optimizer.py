"""Muon for the matrices and Adam for the vectors. Muon gets far more from few examples and few steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

TUNED_NUM_STEPS = 1400  # the length of run that the learning rates suit

# A tensor's learning rate is one of these, times the magnitude that the tensor starts with.
_MUON_LR = 0.018
_ADAM_LR = 0.01
_MIN_VECTOR_MAGNITUDE = 0.1  # or a vector of zeros would never move

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.05
_FINE_TUNING_LR_SCALE = 0.1
_WARMUP_STEPS = 10
_DECAY_FRACTION = 0.7  # the learning rate falls to 0 over this last part of the run

_BAND_ROWS = 128
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


class Optimizer:
    """Updates matrices with Muon and vectors with Adam, at rates relative to their initial magnitudes."""

    def __init__(self, parameters: Sequence[Tensor], fine_tuning: bool, is_continual: bool) -> None:
        self.num_steps = 0
        self._is_continual = is_continual
        self._parameters = parameters
        self._lr_scale = _FINE_TUNING_LR_SCALE if fine_tuning else 1.0

        self._matrices = [parameter for parameter in parameters if parameter.ndim == 2]
        self._momenta = [torch.zeros_like(matrix) for matrix in self._matrices]
        self._row_norms = [matrix.detach().norm(dim=1).mean().item() for matrix in self._matrices]

        vectors = [parameter for parameter in parameters if parameter.ndim < 2]
        self._adam = torch.optim.Adam([{"params": [vector]} for vector in vectors], betas=(0.9, 0.99))
        self._vector_magnitudes = [
            max(vector.detach().abs().mean().item(), _MIN_VECTOR_MAGNITUDE) for vector in vectors
        ]

    @torch.no_grad()
    def step(self, progress: float) -> None:
        """Apply the gradients and clear them. `progress` is the fraction of the run that has passed."""
        self.num_steps += 1
        lr_factor = self._lr_factor(progress)

        for group, magnitude in zip(self._adam.param_groups, self._vector_magnitudes, strict=True):
            group["lr"] = lr_factor * _ADAM_LR * magnitude
        self._adam.step()

        for matrix, momentum, row_norm in zip(self._matrices, self._momenta, self._row_norms, strict=True):
            if matrix.grad is None:
                continue
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            nesterov_update = matrix.grad.lerp_(momentum, _MOMENTUM)
            matrix.mul_(1 - lr_factor * _MUON_LR * _WEIGHT_DECAY)
            matrix.sub_(orthogonalize(nesterov_update), alpha=lr_factor * _MUON_LR * row_norm)

        for parameter in self._parameters:
            parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """The state to resume from, which includes the parameters themselves."""
        tensors = [tensor.detach() for tensor in (*self._parameters, *self._momenta)]
        return {"tensors": tensors, "adam": self._adam.state_dict(), "steps": self.num_steps}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for tensor, saved in zip((*self._parameters, *self._momenta), state["tensors"], strict=True):
            tensor.copy_(saved)
        self._adam.load_state_dict(state["adam"])
        self.num_steps = state["steps"]

    def _lr_factor(self, progress: float) -> float:
        """The schedule: a linear warm-up, a plateau and a linear decay, higher in a run of fewer steps."""
        warmup = self.num_steps / _WARMUP_STEPS
        decay = (1 - progress) / _DECAY_FRACTION
        tuned_over_actual_steps = 1.0 if self._is_continual else TUNED_NUM_STEPS * progress / self.num_steps
        run_length_scale = min(max(tuned_over_actual_steps**0.25, 0.5), 3)
        return self._lr_scale * min(warmup, 1, decay) * run_length_scale


def orthogonalize(matrix: Tensor) -> Tensor:
    """Bring the singular values of each band of rows near 1, by Newton-Schulz iteration.

    On a CPU, torch.optim.Muon's iteration over a whole matrix costs several times the step's own arithmetic.
    This one runs on each band's small Gram matrix, and touches the band only twice.
    """
    num_rows = len(matrix)
    if num_rows % _BAND_ROWS:
        matrix = pad(matrix, (0, 0, 0, -num_rows % _BAND_ROWS))
    bands = matrix.unflatten(0, (-1, _BAND_ROWS))  # [bands, band rows, columns]
    identity = torch.eye(_BAND_ROWS, device=matrix.device)

    # The iterate is `transform @ bands`, and `gram` is its Gram matrix. It starts at a Frobenius norm of 1.
    gram = bands @ bands.mT
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-30
    gram = gram / squared_norm
    transform = identity * squared_norm.rsqrt()
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for step in range(_NEWTON_SCHULZ_STEPS):
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        transform = polynomial @ transform
        if step < _NEWTON_SCHULZ_STEPS - 1:
            gram = polynomial @ gram @ polynomial
    return (transform @ bands).flatten(0, 1)[:num_rows]
