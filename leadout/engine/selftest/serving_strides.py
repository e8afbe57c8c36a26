"""Checks each kernel on the very tensors that serving gives it, since Triton compiles for their strides."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from leadout.engine.selftest.compare import REFERENCE, TOLERANCE, assert_same_bits, checked_error
from leadout.engine.selftest.device import Device
from leadout.engine.selftest.generation import mixed_requests
from leadout.engine.selftest.item import Finding
from leadout.engine.selftest.models import load_engine
from leadout.engine.selftest.traffic import Traffic
from leadout.kernels.fused_ops import FusedOps, UnfusedOps
from leadout.kernels.gpu import GpuKernels, quantization
from leadout.kernels.interface import Kernels, KVPages, MatmulInput, Matrix, QuantizedActivations

# These take a packed weight or make one, so the reference cannot be given the same arguments.
_NOT_MIRRORED = ("pack", "allocate", "embed", "linear")
_FLOAT8_TOLERANCE = 0.07  # it has three bits of mantissa
_OUTPUTS_CHECKED = 200  # of a matmul
_REPLY_LENGTH = 3


class _ZeroingKernels(GpuKernels):
    """Clears its KV caches, so that a whole one can be compared."""

    def allocate_pages(self, num_pages: int, kv_heads: int, head_size: int, dtype: torch.dtype) -> KVPages:
        pages = super().allocate_pages(num_pages, kv_heads, head_size, dtype)
        return KVPages(pages.keys.zero_(), pages.values.zero_())


class _Checker:
    """Runs the reference beside a back end's first call with each set of shapes and strides."""

    def __init__(self, device: Device, kernels: GpuKernels) -> None:
        self._device = device
        self._kernels = kernels
        self._tolerance = TOLERANCE[device.dtype]
        self._seen: set[object] = set()
        self.errors: dict[str, list[float]] = {}  # by method

    def attach(self) -> None:
        """Check the back end's calls from now on."""
        checks: dict[str, Callable[..., Any]] = {"linear": self._check_linear}
        for name in [*vars(Kernels), *vars(FusedOps)]:
            if not name.startswith(("_", *_NOT_MIRRORED)):
                checks[name] = partial(self._check_against_reference, name)
        for name, check in checks.items():
            setattr(self._kernels, name, partial(self._call, name, getattr(self._kernels, name), check))

    def _call(
        self, name: str, method: Callable[..., Any], check: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        signature = (name, _layout(args), _layout(tuple(kwargs.values())))
        if signature in self._seen:
            return method(*args, **kwargs)
        self._seen.add(signature)
        try:
            return check(method, *args, **kwargs)
        except AssertionError as error:
            raise AssertionError(f"in {name}, {error}") from error

    def _check_against_reference(
        self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Compare the results, and then the arguments, since a kernel may write to a cache or a residual."""
        reference_args = _for_reference(args)
        reference_kwargs = {key: _for_reference(value) for key, value in kwargs.items()}
        result = method(*args, **kwargs)
        reference = UnfusedOps(REFERENCE) if name in vars(FusedOps) else REFERENCE
        expected = getattr(reference, name)(*reference_args, **reference_kwargs)
        tolerance = _FLOAT8_TOLERANCE if isinstance(result, QuantizedActivations) else self._tolerance
        self._compare(name, _for_reference(result), expected, tolerance)
        self._compare(name, _for_reference(args), reference_args, self._tolerance)
        return result

    def _check_linear(self, method: Callable[..., Tensor], x: MatmulInput, weight: Matrix) -> Tensor:
        """Compare some outputs with a product in float64. Other items check `embed`, which unpacks them."""
        result = method(x, weight)
        if quantization.takes_float8(weight):
            if not isinstance(x, QuantizedActivations):
                x = quantization.quantize_activations(
                    self._device.gpu, x.contiguous(), weight, self._device.dtype
                )
        elif isinstance(x, QuantizedActivations):
            assert x.unquantized is not None
            x = x.unquantized
        outputs = torch.linspace(0, weight.outputs - 1, min(_OUTPUTS_CHECKED, weight.outputs)).long()
        rows = self._kernels.embed(outputs.to(result.device), weight)
        expected = _for_reference(x).double() @ rows.cpu().double().T
        self._compare("linear", result.cpu()[:, outputs], expected.float(), self._tolerance)
        return result

    def _compare(self, name: str, result: Any, expected: Any, tolerance: float) -> None:
        if isinstance(result, tuple):
            for part, expected_part in zip(result, expected, strict=True):
                self._compare(name, part, expected_part, tolerance)
        elif isinstance(result, Tensor):
            if result.is_floating_point() and expected.any():
                error = checked_error(result, expected.float(), tolerance)
                self.errors.setdefault(name, []).append(error)
            else:
                assert_same_bits(result, expected, "a result is not the reference's")


def check_serving_strides(device: Device) -> Finding:
    """Check every call of the reference pair's kernels in prefill, decoding, drafting and verification."""
    sizes = device.sizes
    kernels = _ZeroingKernels(device.gpu, device.dtype)
    stream = device.new_stream_without_graphs()  # a comparison cannot be captured
    engine, _ = load_engine(device, sizes.shallow_pair, kernels, stream, timed=False, **sizes.check_settings)
    checker = _Checker(device, kernels)
    checker.attach()
    requests = mixed_requests(engine, sizes.prompt_length, _REPLY_LENGTH)
    Traffic(engine, requests[:1]).finish()
    Traffic(engine, requests, sizes.shallow_pair.block_size).finish()
    largest = {name: max(errors) for name, errors in checker.errors.items()}
    return Finding(
        f"{len(largest)} kinds of call are within {max(largest.values()):.0e} of the reference",
        {"largest_error": largest},
    )


def _layout(value: Any) -> object:
    """What decides which binaries a call with this argument runs."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, Matrix | QuantizedActivations):
        return _layout(value.data)
    if isinstance(value, tuple | list):
        return tuple(_layout(part) for part in value)
    return value


def _for_reference(value: Any) -> Any:
    """Copy an argument or a result to the CPU, in the form in which the reference would have it."""
    if isinstance(value, QuantizedActivations):
        return value.float().cpu()
    if isinstance(value, KVPages):
        # From [pages, KV heads, PAGE_SIZE, head size] to [slots, KV heads, head size].
        return KVPages(*(cache.cpu().transpose(1, 2).flatten(0, 1).clone() for cache in value))
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        return value.to("cpu", dtype, copy=True).contiguous()
    if isinstance(value, tuple):
        parts = [_for_reference(part) for part in value]
        return tuple(parts) if type(value) is tuple else type(value)(*parts)
    return value
