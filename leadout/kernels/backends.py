"""Picks the device, and the kernel back end that runs on it."""

import os
import sys

import torch

from leadout.kernels.cuda_start import start_cuda, was_given_real_gpu
from leadout.kernels.interface import Kernels
from leadout.kernels.tile_config import TileConfig
from leadout.machine import usable_cores


def default_device() -> torch.device:
    """Return the first visible GPU, or the CPU if there is none. Ray shows an actor only its own GPU.

    A process that was given a real GPU never falls back to the CPU. It gets a StartupError with the cause.
    """
    if torch.cuda.is_available() or was_given_real_gpu():
        start_cuda()
        return torch.device("cuda")
    return torch.device("cpu")


def kernels_for(
    device: torch.device,
    dtype: torch.dtype,
    batch_invariant: bool = True,
    tile_config: TileConfig | None = None,
    rounds_activations: bool = False,
) -> Kernels:
    """Return the back end for `device`, importing Numba or Triton only when it is needed.

    The CPU back end takes only `rounds_activations`, since batch invariance costs it nothing. The GPU's
    always rounds them, to `dtype`.
    """
    if device.type == "cpu":
        if "numba" not in sys.modules:
            # Numba would otherwise start a thread for each core of the host, not of the container.
            os.environ.setdefault("NUMBA_NUM_THREADS", str(usable_cores()))
        from leadout.kernels.cpu import CpuKernels

        return CpuKernels(rounds_activations)
    from leadout.kernels.gpu import GpuKernels
    from leadout.kernels.gpu.device import Gpu
    from leadout.kernels.gpu.measured_tiles import tile_table

    gpu = Gpu.of(device)
    tiles = tile_table(tile_config, gpu, torch.cuda.get_device_name(device)) if tile_config else None
    return GpuKernels(gpu, dtype, batch_invariant, tiles)
