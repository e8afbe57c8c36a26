"""The list of the self-test's checks, by stage and by name."""

from collections.abc import Callable
from functools import partial

import torch
import triton

from leadout.engine.selftest import compiling, generation, kernels, stateful_kernels, timing
from leadout.engine.selftest.interpreter import INTERPRETER, interpreting
from leadout.kernels.gpu.device import Gpu

_GpuCheck = Callable[[Gpu], str]

# These run both in Triton's interpreter and on a real GPU.
_COMMON_CHECKS: dict[str, _GpuCheck] = {
    "product": kernels.check_matmul,
    "fp8": kernels.check_fp8_matmul,
    "norm": kernels.check_norms,
    "activation": kernels.check_activations,
    "rope and cache": stateful_kernels.check_rope_and_cache,
    "attention": stateful_kernels.check_attention,
    "windows": stateful_kernels.check_sliding_windows,
    "experts": kernels.check_moe,
    "delta": stateful_kernels.check_gated_delta,
    "sampling": kernels.check_sampling,
    "generation": generation.against_the_reference,
}
_REAL_GPU_CHECKS: dict[str, _GpuCheck] = {
    "cublas": kernels.check_cublas,
    "graphs": generation.graphs_against_eager,
    "speculation": generation.speculation_against_plain,
    **{f"speed of {name}": partial(timing.race, shape) for name, shape in timing.SHAPES.items()},
}
_COMPILED_ARCHITECTURES = (80, 90, 100)


def describe_machine() -> str:
    """Return the report's first line: the versions of torch and Triton, and the GPU's name."""
    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU found"
    return f"torch {torch.__version__}, triton {triton.__version__}, {gpu_name}"


def interpreter_checks() -> dict[str, Callable[[], str]]:
    """Return the checks that run kernels in Triton's interpreter."""
    return {f"interpreter {name}": partial(_run_interpreted, check) for name, check in _COMMON_CHECKS.items()}


def compile_checks() -> dict[str, Callable[[], str]]:
    """Return the checks that only compile kernels, and need no GPU."""
    return {
        f"compile sm_{architecture} {name}": partial(compiling.compile_launches, architecture, launches)
        for architecture in _COMPILED_ARCHITECTURES
        for name, launches in compiling.LAUNCHES.items()
    }


def gpu_checks() -> dict[str, Callable[[], str]]:
    """Return the checks that run on the first visible GPU."""
    checks = _COMMON_CHECKS | _REAL_GPU_CHECKS
    return {f"gpu {name}": partial(_run_on_gpu, check) for name, check in checks.items()}


def _run_interpreted(check: _GpuCheck) -> str:
    torch.manual_seed(0)
    with interpreting():
        return check(INTERPRETER)


def _run_on_gpu(check: _GpuCheck) -> str:
    torch.manual_seed(0)
    return check(Gpu.of(torch.device("cuda")))
