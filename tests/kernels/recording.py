"""An H100 that runs nothing, and records what it is asked to launch.

Its tensors are on the meta device. They have shapes but no values, so reading one on the host raises.
"""

from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from leadout.kernels.gpu.device import Gpu

aten = torch.ops.aten
# These launch nothing, although they are not views.
_ONLY_ALLOCATING = {
    aten.empty,
    aten.empty_like,
    aten.empty_strided,
    aten.new_empty,
    aten.new_empty_strided,
    aten._unsafe_view,
}
_TRANSFERS = {aten.copy_, aten._to_copy}
# CUDA lets the indices of these be on the host, and copies them over.
_INDEXING = {aten.index, aten.index_put, aten.index_put_}


class Launch(NamedTuple):
    """One launch: of a Triton kernel, or of one of torch's operations, which has only a name."""

    name: str  # "_matmul_kernel", "aten.add", or "upload" for a copy from the host
    grid: tuple[int, ...] = ()
    kernel: Any = None
    args: tuple = ()
    kwargs: dict | None = None


class WrongDeviceError(AssertionError):
    """A launch was given a tensor that is not on its GPU."""


@dataclass(frozen=True)
class RecordingGpu(Gpu):
    """Appends each Triton launch to `launches`, and torch's operations too inside `recording()`."""

    device: torch.device = field(default=torch.device("meta"))
    architecture: int = 90
    shared_bytes: int = 227 << 10
    multiprocessors: int = 132
    launches: list[Launch] = field(default_factory=list, compare=False, repr=False)

    def launch(self, kernel, *grid):
        def record(*args, **kwargs):
            name = kernel.fn.__name__
            _refuse_other_devices(name, self.device, _tensors_in(args, kwargs))
            self.launches.append(Launch(name, grid, kernel, args, self.OPTIONS | kwargs))

        return record

    @contextmanager
    def recording(self):
        """Record this thread's torch operations on the GPU too. Yields a list that is filled on leaving."""
        first = len(self.launches)
        recorded = []
        with _TorchLaunches(self):
            yield recorded
        recorded.extend(self.launches[first:])


class _TorchLaunches(TorchDispatchMode):
    """Records each of torch's operations that would be a launch on a real GPU."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        device = self._gpu.device
        kind = operation.overloadpacket
        # CUDA takes a tensor of no dimensions from the host as a number.
        inputs = [tensor for tensor in _tensors_in(args, kwargs) if tensor.dim() or tensor.device == device]
        reads_gpu = any(tensor.device == device for tensor in inputs)
        if reads_gpu and kind in _INDEXING:
            _refuse_other_devices(str(kind), device, [args[0]])
        elif reads_gpu and kind not in _TRANSFERS:
            _refuse_other_devices(str(kind), device, inputs)

        result = operation(*args, **kwargs)
        writes_gpu = any(tensor.device == device and tensor.numel() for tensor in _tensors_in(result))
        if writes_gpu and not operation.is_view and kind not in _ONLY_ALLOCATING:
            reads_host = any(tensor.device != device for tensor in inputs)
            if reads_host:
                self._gpu.launches.append(Launch("upload"))
            if not (reads_host and kind in _TRANSFERS):
                self._gpu.launches.append(Launch(str(kind)))
        return result


def _tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _refuse_other_devices(name, device, tensors):
    for tensor in tensors:
        if tensor.device != device:
            raise WrongDeviceError(f"{name} runs on {device}, and was given a tensor on {tensor.device}")
