"""What the kernels need to know about a GPU, and the one place that launches them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import triton
from torch import Tensor

from leadout.errors import StartupError

_MAX_CAUSE_LENGTH = 400  # a compiler's message quotes the source first, and ends with the cause
_DRIVER_ERROR = "Triton Error [CUDA]"  # how Triton begins an error that the driver returned


@dataclass(frozen=True)
class Gpu:
    """One GPU's properties. Kernels allocate and launch only through it, so that it can be stood in for."""

    device: torch.device
    architecture: int  # the compute capability: 90 for sm_90
    shared_bytes: int  # the most shared memory that one program may have
    multiprocessors: int

    # Left free to fuse a multiply with an add, the compiler might round two tile shapes differently.
    OPTIONS: ClassVar = {"enable_fp_fusion": False}

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        """Read a CUDA device's properties, and refuse one that is older than Ampere."""
        properties = torch.cuda.get_device_properties(device)
        architecture = 10 * properties.major + properties.minor
        if architecture < 80:
            raise StartupError(
                f"The {properties.name} is sm_{architecture}, and leadout needs sm_80 (Ampere) or later. "
                "To use the CPU instead, set device: cpu."
            )
        shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]  # no stub
        return cls(device, architecture, shared_bytes, properties.multi_processor_count)

    @property
    def has_float8(self) -> bool:
        """Whether it has FP8 tensor cores."""
        return self.architecture >= 89

    def storage_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype that holds `dtype` here: uint8 for FP8 where Triton refuses FP8 pointers."""
        if dtype == torch.float8_e4m3fn and not self.has_float8:
            return torch.uint8
        return dtype

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocate an uninitialized tensor on this GPU."""
        return torch.empty(shape, dtype=self.storage_dtype(dtype), device=self.device)

    def launch(self, kernel: Any, *grid: int) -> Callable[..., Any]:
        """Return a function that launches a Triton kernel on `grid` with the arguments that it is given."""
        return partial(self._run, kernel, grid)

    def _run(self, kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> Any:
        """Launch a kernel. Its first launch, which is at start-up, compiles it."""
        try:
            return kernel[grid](*arguments, **(self.OPTIONS | options))
        except (triton.TritonError, RuntimeError) as error:
            # Triton's compiler passes raise RuntimeError, as does its search for a C compiler.
            cause = " ".join(str(error).split())[-_MAX_CAUSE_LENGTH:]
            if str(error).startswith(_DRIVER_ERROR):
                raise StartupError(
                    f"The driver refused to load or launch the kernel {kernel.fn.__name__}. {cause}. If "
                    "memory ran out, lower gpu_memory_utilization, and if the kernel's image is invalid, "
                    "update the driver. Any other fault may be an earlier kernel's: run `leadout selftest` "
                    "with CUDA_LAUNCH_BLOCKING=1 to find which."
                ) from error
            raise StartupError(
                f"The kernel {kernel.fn.__name__} failed to compile or launch for sm_{self.architecture}, "
                f"with {self.shared_bytes >> 10} KiB of shared memory and Triton {triton.__version__}: "
                f"{cause} Install a C compiler and the Triton that this torch requires, and run "
                "`leadout selftest`."
            ) from error
