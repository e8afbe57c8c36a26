"""Picks the device, and the back end that runs on it."""

import os
import sys

import torch

from leadout.kernels.interface import Kernels
from leadout.machine import usable_cores


def default_device() -> torch.device:
    """Ray shows an actor only its own GPU, so the first is the right one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def kernels_for(device: torch.device, dtype: torch.dtype, batch_invariant: bool = True) -> Kernels:
    """Only a GPU has anything to gain from knowing the model's `dtype`, or giving up `batch_invariant`."""
    if device.type == "cpu":
        if "numba" not in sys.modules:  # it would start a thread for each core of the host, not the container
            os.environ.setdefault("NUMBA_NUM_THREADS", str(usable_cores()))
        from leadout.kernels.cpu import CpuKernels

        return CpuKernels()
    from leadout.kernels.gpu import GpuKernels
    from leadout.kernels.gpu.device import Gpu

    return GpuKernels(Gpu.of(device), dtype, batch_invariant)
