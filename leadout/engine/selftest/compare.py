"""Compares a kernel's results with the reference back end, and with its own results in other batches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from leadout.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"))
# For a result in each dtype, as a fraction of its largest value.
TOLERANCE = {torch.float32: 3e-5, torch.float16: 3e-3, torch.bfloat16: 1e-2}
_BATCH_SIZES = (1, 16, 17, 40, 100)  # which take every tile size of a matmul


def checked_error(result: Tensor, expected: Tensor, tolerance: float) -> float:
    """Return the largest error as a fraction of the largest value, or raise if it is over `tolerance`."""
    error = float((result.cpu().float() - expected).abs().max() / expected.abs().max())
    within_tolerance = error <= tolerance  # which is False for NaN
    if result.shape != expected.shape or not within_tolerance:
        raise AssertionError(
            f"{list(result.shape)} {result.dtype} is {error:.1e} from the reference, over {tolerance}"
        )
    return error


def assert_same_bits(result: Tensor, expected: Tensor, message: str = "a row depends on its batch") -> None:
    if not torch.equal(result.cpu(), expected.cpu()):
        raise AssertionError(f"{message}, in {list(result.shape)} {result.dtype}")


def run_batch_invariant(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return function(x), after checking that its last rows have the same bits in smaller batches."""
    result = function(x)
    for batch_size in _BATCH_SIZES:
        if batch_size < len(x):
            assert_same_bits(function(x[-batch_size:].clone()), result[-batch_size:])
    return result


def report_agreement(errors: Sequence[float]) -> str:
    """Return the finding of a check whose results were close to the reference and batch-invariant."""
    return f"within {max(errors):.0e} of the reference, and batch-invariant"
