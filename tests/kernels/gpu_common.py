"""What the Triton kernels' tests share. They run on a GPU if there is one, and else in the interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from leadout.engine.selftest.interpreter import INTERPRETER
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu

GPU = Gpu.of(torch.device("cuda")) if torch.cuda.is_available() else INTERPRETER
FLOAT32_KERNELS = GpuKernels(GPU, torch.float32)
