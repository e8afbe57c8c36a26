"""What the kernels' tests share."""

import pytest
import torch
from hypothesis import strategies as st

from leadout.kernels.cpu import CpuKernels
from leadout.kernels.interface import SamplingMetadata
from leadout.kernels.reference import ReferenceKernels

CPU_KERNELS = CpuKernels()
REFERENCE = ReferenceKernels(torch.device("cpu"))
FLOAT8 = torch.float8_e4m3fn
# The value of each FP8 bit pattern, with 0 in place of NaN.
FLOAT8_VALUES = torch.arange(256).byte().view(FLOAT8).float().nan_to_num()

on_cpu_and_reference = pytest.mark.parametrize("kernels", [CPU_KERNELS, REFERENCE], ids=["cpu", "reference"])
seeds = st.integers(0, 2**31)


def assert_batch_invariant(function, *inputs):
    """Assert that the first row, the last row and the second half each have the same bits when run alone."""
    batched = function(*(x.clone() for x in inputs))
    for rows in slice(0, 1), slice(-1, None), slice(len(batched) // 2, None):
        alone = function(*(x[rows].clone() for x in inputs))
        assert torch.equal(alone, batched[rows])


def sampling_metadata(num_rows, temperature=1.0, top_k=0, top_p=1.0, seed=0):
    """Return the same settings for every row, at consecutive positions."""
    return SamplingMetadata(
        temperatures=torch.full([num_rows], float(temperature)),
        top_ks=torch.full([num_rows], top_k),
        top_ps=torch.full([num_rows], float(top_p)),
        seeds=torch.full([num_rows], seed),
        positions=torch.arange(num_rows),
    )
