"""The machine that the self-test runs on."""

import os
import platform
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton

from leadout.errors import StartupError
from leadout.kernels.backends import default_device


class Machine(NamedTuple):
    """What results must have in common to be shown together."""

    gpu: str | None
    torch: str
    triton: str
    python: str

    @classmethod
    def current(cls) -> "Machine":
        gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
        return cls(gpu, str(torch.__version__), triton.__version__, platform.python_version())

    def __str__(self) -> str:
        return f"torch {self.torch}, triton {self.triton}, {self.gpu or 'no GPU found'}"


def why_cuda_fails() -> str | None:
    """If this machine has a GPU that is not hidden and that torch cannot use, return the cause."""
    visible = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
    try:
        with patch.dict(os.environ, visible):
            default_device()
    except StartupError as error:
        return str(error)
    return None
