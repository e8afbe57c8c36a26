"""A thread that hands a model to another leaves no OpenMP threads behind."""

from concurrent.futures import ThreadPoolExecutor

import numba
import psutil
import pytest
import torch

from leadout.kernels.cpu import CpuKernels
from leadout.machine import release_openmp_threads
from tests.serving import eventually


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_a_released_team_ends_and_kernels_still_run():
    kernels = CpuKernels()
    weight = kernels.pack(torch.eye(64))
    if numba.threading_layer() != "omp" or numba.config.NUMBA_NUM_THREADS == 1:
        pytest.skip("Numba starts no OpenMP team here")
    x = torch.arange(64.0)[None]

    with ThreadPoolExecutor(1) as loader:
        before = loader.submit(thread_ids).result()
        loader.submit(kernels.linear, x, weight).result()
        team = thread_ids() - before
        assert team

        loader.submit(release_openmp_threads).result()
        eventually(lambda: not team & thread_ids(), seconds=10)
        assert torch.equal(loader.submit(kernels.linear, x, weight).result(), x)
