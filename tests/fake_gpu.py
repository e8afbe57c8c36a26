"""A GPU's memory that is only numbers."""

from dataclasses import dataclass

import torch

GB = 10**9


@dataclass
class FakeGpuMemory:
    """Stands in for `GpuMemory`. A test adds to `tensors` for whatever it pretends to allocate."""

    total: int = 80 * GB
    others: int = 0  # the bytes that other processes hold
    tensors: int = 0  # the bytes that this process holds
    has_float8: bool = True
    device: torch.device = torch.device("cuda")  # noqa: RUF009

    def held(self):
        return self.tensors

    def free(self):
        return self.total - self.others - self.tensors

    def peak(self, work):
        """The test's `work` returns the peak that it is to have had."""
        return work()
