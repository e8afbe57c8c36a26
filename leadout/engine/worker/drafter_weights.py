"""Quantizes a drafter's weights to FP8 as they load onto a GPU, which halves what a draft pass reads.

It is safe as a default, because no drafter can change a reply.
"""

from dataclasses import replace
from typing import Any, cast

from leadout.distributed.group import TensorParallelGroup
from leadout.distributed.shard import Shard
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings
from leadout.kernels.composite import CompositeMatrix
from leadout.kernels.interface import Float8Kernels, Kernels, Matrix, QuantizedMatrix
from leadout.loader.quantization.on_load import is_quantizable
from leadout.loader.weights import Rows, Weights
from leadout.models.interface import Model


class _Float8Weights:
    """`Weights` that quantize the dense float matrices of other `Weights`, and pass on all else."""

    def __init__(self, weights: Weights, kernels: Float8Kernels) -> None:
        self._weights = weights
        self._float8_kernels = kernels

    def __getattr__(self, name: str) -> Any:
        return getattr(self._weights, name)

    def matrix(self, rows: Rows, inputs: Shard) -> Matrix:
        matrix = self._weights.matrix(rows, inputs)
        return _in_float8(self._float8_kernels, matrix) if may_quantize(rows) else matrix


def drafts_in_float8(settings: EngineSettings, has_float8: bool) -> bool:
    """Whether the drafter is quantized to FP8, on a device that has FP8 tensor cores or lacks them."""
    speculative = settings.speculative_config
    return has_float8 and speculative is not None and speculative.quantization == "auto"


def drafter_weights(checkpoint: Checkpoint, kernels: Kernels, group: TensorParallelGroup) -> Weights:
    """Return the weights of `checkpoint` for a drafter's use: in FP8, where that is on."""
    return _quantizing(checkpoint.settings, checkpoint.weights(kernels, group))


def load_drafter(checkpoint: Checkpoint, kernels: Kernels, group: TensorParallelGroup) -> Model:
    """Build this rank of a drafter, with its weights on the kernels' device."""

    def build(config: Any, weights: Weights, max_model_len: int) -> Model:
        return checkpoint.build(config, _quantizing(checkpoint.settings, weights), max_model_len)

    # An empty build, which only lists the tensors, has the reference's kernels and so quantizes nothing.
    return replace(checkpoint, build=build).load(kernels, group)


def head_for_drafter(settings: EngineSettings, kernels: Kernels, head: Matrix) -> Matrix:
    """Return an FP8 copy of the target's LM head where that is on, and otherwise the head itself."""
    float8_kernels = _float8_kernels(settings, kernels)
    return _in_float8(float8_kernels, head) if float8_kernels else head


def may_quantize(rows: Rows) -> bool:
    """Whether a weight is one that quantization takes. Small and sensitive ones, such as routers, are not."""
    return is_quantizable(next(iter(rows)))


def _quantizing(settings: EngineSettings, weights: Weights) -> Weights:
    kernels = _float8_kernels(settings, weights.kernels)
    return cast(Weights, _Float8Weights(weights, kernels)) if kernels else weights


def _float8_kernels(settings: EngineSettings, kernels: Kernels) -> Float8Kernels | None:
    if isinstance(kernels, Float8Kernels) and drafts_in_float8(settings, kernels.has_float8):
        return kernels
    return None


def _in_float8(kernels: Float8Kernels, matrix: Matrix) -> Matrix:
    """Quantize a matrix, unless it is stored quantized."""
    if matrix.scales is not None or isinstance(matrix, QuantizedMatrix | CompositeMatrix):
        return matrix
    return kernels.quantize_float8(matrix)
