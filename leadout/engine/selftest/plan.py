"""The self-test's items, by part and in order, and the choice among them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from leadout.engine.selftest import (
    collectives,
    compiling,
    generation,
    hardware,
    kernel_profile,
    kernels,
    logits,
    precompile,
    sanitizer,
    serving_strides,
    speed,
    stateful_kernels,
    stress,
    sweep,
)
from leadout.engine.selftest.configs import TINY_PAIRS
from leadout.engine.selftest.device import CudaDevice, Device, InterpretedDevice
from leadout.engine.selftest.item import Finding, Item
from leadout.engine.selftest.precompile import Launches, launch_reference_pair, launch_tiny_pairs
from leadout.kernels.gpu.device import Gpu

_COMPILED_ARCHITECTURES = (80, 90, 100)
_BINARIES_LIMIT_S = 300
_CPU_LIMIT_S = 1800  # for an item that needs no GPU, where it only has to end a hang


class _Entry(NamedTuple):
    """An item before it is given a device."""

    name: str
    run: Callable[[Device], Finding | str]
    limit_s: float  # on a GPU, with nothing compiled
    runs_alone: bool = False
    launches: Launches | None = None  # to compile beforehand
    needs_gpu: bool = False


def _kernel_check(name: str, check: Callable[[Gpu], str], needs_gpu: bool = False) -> _Entry:
    return _Entry(name, partial(_check_on_gpu, check), 240, needs_gpu=needs_gpu)


def _check_on_gpu(check: Callable[[Gpu], str], device: Device) -> str:
    return check(device.gpu)


_ENTRIES_BY_PART: dict[str, list[_Entry]] = {
    "start": [
        _Entry("bandwidth", hardware.measure_bandwidth, 60, runs_alone=True),
        _Entry("graph node", hardware.measure_graph_node, 60, runs_alone=True),
        _Entry("wait", hardware.measure_wait, 60, runs_alone=True),
    ],
    "kernels": [
        _kernel_check("attention", stateful_kernels.check_attention),
        _kernel_check("product", kernels.check_matmul),
        _kernel_check("fp8", kernels.check_fp8_matmul),
        _kernel_check("experts", kernels.check_moe),
        _kernel_check("windows", stateful_kernels.check_sliding_windows),
        _kernel_check("rope and cache", stateful_kernels.check_rope_and_cache),
        _kernel_check("delta", stateful_kernels.check_gated_delta),
        _kernel_check("sampling", kernels.check_sampling),
        _kernel_check("norm", kernels.check_norms),
        _kernel_check("activation", kernels.check_activations),
        _kernel_check("cublas", kernels.check_cublas, needs_gpu=True),
        _Entry("generation", generation.against_the_reference, 240),
        _Entry("graphs", generation.graphs_against_eager, 240),
        _Entry("speculation", generation.speculation_against_plain, 240),
        _Entry("repeated split-k", stress.repeat_split_k, 90),
        _Entry("repeated delta", stress.repeat_gated_delta, 90),
        _Entry("large cache", stress.check_large_caches, 90, runs_alone=True),
        _Entry("serving strides", serving_strides.check_serving_strides, 180, True, launch_reference_pair),
    ],
    "model": [
        _Entry("decode speed", speed.measure_decoding, 240, True, launch_reference_pair),
        _Entry("logits", logits.check_logits, 180, True, launch_reference_pair),
        _Entry("profile", kernel_profile.measure_kernels, 120, True, launch_reference_pair),
        _Entry("prefill speed and memory", speed.measure_prefill, 150, True, launch_reference_pair),
    ],
    "sweep": [
        _Entry("tiles for decoding", partial(sweep.sweep_matmuls, False), 240, True, sweep.launch_matmuls),
        _Entry("long contexts", sweep.sweep_attention, 90, runs_alone=True),
        _Entry("tiles for prefill", partial(sweep.sweep_matmuls, True), 180, True, sweep.launch_matmuls),
    ],
    "sanitizer": [
        _Entry(
            f"sanitizer {pair.name}",
            partial(sanitizer.check_memory_accesses, pair),
            240,
            False,
            launch_tiny_pairs,
        )
        for pair in TINY_PAIRS
    ],
    "nccl": [_Entry("nccl", collectives.check_collectives, 90, runs_alone=True)],
}
_ENTRIES = {entry.name: entry for entries in _ENTRIES_BY_PART.values() for entry in entries}


def select_items(has_gpu: bool, only: str, parts: Sequence[str]) -> list[Item]:
    """Return the items to run: those in `parts`, if any are given, whose names contain `only`.

    With a GPU, the items that need none are run only if no other is chosen.
    """

    def chosen(items: Sequence[Item]) -> list[Item]:
        return [item for item in items if only in item.name and (not parts or item.part in parts)]

    on_gpu = chosen(gpu_items()) if has_gpu else []
    if on_gpu:
        return _with_binaries_first(on_gpu)
    return chosen(interpreter_items() + compile_items())


def gpu_items() -> list[Item]:
    """Return the items that run on the first visible GPU."""
    items = [_binaries_item("gpu", CudaDevice, list(_ENTRIES.values()), "start", _BINARIES_LIMIT_S)]
    for part, entries in _ENTRIES_BY_PART.items():
        for entry in entries:
            run = partial(_run_on, CudaDevice, entry.run)
            items.append(Item(f"gpu {entry.name}", part, run, entry.limit_s, runs_alone=entry.runs_alone))
    return items


def interpreter_items() -> list[Item]:
    """Return the same items at tiny sizes, in Triton's interpreter."""
    items = [_binaries_item("interpreter", InterpretedDevice, list(_ENTRIES.values()), "start", _CPU_LIMIT_S)]
    for part, entries in _ENTRIES_BY_PART.items():
        for entry in entries:
            if not entry.needs_gpu:
                run = partial(_run_on, InterpretedDevice, entry.run)
                items.append(Item(f"interpreter {entry.name}", part, run, _CPU_LIMIT_S, interprets=True))
    return items


def compile_items() -> list[Item]:
    """Return the items that only compile kernels, for GPUs that need not be there."""
    return [
        Item(
            f"compile sm_{architecture} {name}",
            "compile",
            partial(compiling.compile_launches, architecture, launches),
            _CPU_LIMIT_S,
        )
        for architecture in _COMPILED_ARCHITECTURES
        for name, launches in compiling.LAUNCHES.items()
    ]


def _with_binaries_first(items: list[Item]) -> list[Item]:
    """Put the compiling of just these items' kernels before them, unless all kernels are to be compiled."""
    if items[0].name == "gpu binaries":
        return items
    entries = [_ENTRIES[item.name.removeprefix("gpu ")] for item in items]
    if not any(entry.launches for entry in entries):
        return items
    return [_binaries_item("gpu", CudaDevice, entries, items[0].part, _BINARIES_LIMIT_S), *items]


def _binaries_item(
    prefix: str, device_class: type[Device], entries: Sequence[_Entry], part: str, limit_s: float
) -> Item:
    all_launches = list(dict.fromkeys(entry.launches for entry in entries if entry.launches))
    run = partial(precompile.compile_all, all_launches, device_class)
    return Item(f"{prefix} binaries", part, run, limit_s, runs_alone=device_class is CudaDevice)


def _run_on(device_class: type[Device], run: Callable[[Device], Finding | str]) -> Finding | str:
    torch.manual_seed(0)
    device = device_class()
    with device.in_use():
        return run(device)
