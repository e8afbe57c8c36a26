"""What the kernel checks run on. A real GPU gets real sizes, and the interpreter small ones."""

from dataclasses import replace

import torch

from leadout.kernels.gpu.device import Gpu

FLOAT8 = torch.float8_e4m3fn
# Every finite FP8 number, in order.
FLOAT8_VALUES = torch.arange(256).byte().view(FLOAT8).float().nan_to_num().unique()


def is_real(gpu: Gpu) -> bool:
    """Return whether this is a real GPU, rather than Triton's interpreter."""
    return gpu.device.type == "cuda"


def dtypes(gpu: Gpu) -> list[torch.dtype]:
    """Return the model dtypes to check. The interpreter gets bfloat16 matmuls wrong, so it has none."""
    if is_real(gpu):
        return [torch.float32, torch.float16, torch.bfloat16]
    return [torch.float32, torch.float16]


def narrow_dtype(gpu: Gpu) -> torch.dtype:
    """Return the 16-bit dtype for checks that try only one."""
    return torch.bfloat16 if is_real(gpu) else torch.float16


def weight_shapes(gpu: Gpu) -> list[tuple[int, int]]:
    """Return the [outputs, inputs] of the matmuls to check, with and without split-K."""
    if is_real(gpu):
        return [(4096, 12288), (1031, 2100), (24576, 1024)]
    return [(40, 1100), (70, 150)]


def matmul_tokens(gpu: Gpu) -> int:
    """Return a number of tokens that takes a matmul's largest tile."""
    return 700 if is_real(gpu) else 66


def with_and_without_fp8_cores(gpu: Gpu) -> list[Gpu]:
    """Return the GPU, and if it has FP8 tensor cores, the same GPU described as having none."""
    if gpu.has_float8:
        return [gpu, replace(gpu, architecture=80)]
    return [gpu]
