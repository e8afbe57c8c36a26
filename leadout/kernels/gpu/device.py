"""What the kernels need to know of a card, and the one place that launches them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from leadout.errors import StartupError


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    architecture: int  # 90 for sm_90
    shared_bytes: int  # the most shared memory that one program may have
    multiprocessors: int

    # Left free to fuse a multiply with an add, the compiler might round two tile shapes differently.
    OPTIONS: ClassVar = {"enable_fp_fusion": False}

    @classmethod
    def of(cls, device: torch.device) -> "Gpu":
        card = torch.cuda.get_device_properties(device)
        if (architecture := 10 * card.major + card.minor) < 80:
            raise StartupError(
                f"The {card.name} is sm_{architecture}, and leadout needs sm_80 (Ampere) or later. "
                "To use the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
            )
        shared = card.shared_memory_per_block_optin  # type: ignore[attr-defined]  # torch's stubs lack it
        return cls(device, architecture, shared, card.multi_processor_count)

    @property
    def has_float8(self) -> bool:
        return self.architecture >= 89

    def stored_as(self, dtype: torch.dtype) -> torch.dtype:
        """Triton refuses a float8 pointer on an older card, so there the kernels get the bits."""
        return torch.uint8 if dtype == torch.float8_e4m3fn and not self.has_float8 else dtype

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=self.stored_as(dtype), device=self.device)

    def launch(self, kernel: Any, *grid: int) -> Callable[..., Any]:
        return partial(kernel[grid], **self.OPTIONS)
