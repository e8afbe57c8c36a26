"""The matmuls that `batch_invariant: false` hands to cuBLAS, which picks its algorithms by the batch."""

import torch
from torch import Tensor

from leadout.kernels.constants import SCALE_BLOCK
from leadout.kernels.gpu.device import Gpu
from leadout.kernels.interface import Matrix, QuantizedMatrix

# Up to here, reading an FP8 weight takes an H100 longer than multiplying by it, so cuBLAS cannot gain.
_MAX_MEMORY_BOUND_TOKENS = 128
_MIN_CUDA_FOR_BLOCK_SCALES = (12, 9)
_SCALE_ALIGNMENT = 4  # cuBLAS reads scales 16 bytes at a time


def is_preferred(gpu: Gpu, weight: Matrix, num_tokens: int) -> bool:
    """Return whether cuBLAS can do this matmul, and should be faster at it than the Triton kernel."""
    if weight.scales is None:
        return not isinstance(weight, QuantizedMatrix)
    # torch has block scales only for Hopper.
    if gpu.architecture != 90 or _cuda_version() < _MIN_CUDA_FOR_BLOCK_SCALES:
        return False
    num_rows, num_blocks = weight.scales.shape
    has_whole_blocks = weight.data.shape == (num_rows * SCALE_BLOCK, num_blocks * SCALE_BLOCK)
    is_aligned = num_tokens % _SCALE_ALIGNMENT == 0 and num_blocks % _SCALE_ALIGNMENT == 0
    return has_whole_blocks and is_aligned and num_tokens > _MAX_MEMORY_BOUND_TOKENS


def multiply(x: Tensor, x_scales: Tensor | None, weight: Matrix) -> Tensor:
    """Compute x @ weight.T in float32. `x_scales` is [blocks of inputs, tokens] if `x` is FP8."""
    if x_scales is None or weight.scales is None:
        return torch.mm(x, weight.data.T, out_dtype=torch.float32)
    return torch._scaled_mm(x, weight.data.T, x_scales.T, weight.scales.T, out_dtype=torch.float32)


def _cuda_version() -> tuple[int, ...]:
    """Return the version of CUDA that torch was built with, or (0,) for a build without it."""
    return tuple(int(part) for part in (torch.version.cuda or "0").split("."))
