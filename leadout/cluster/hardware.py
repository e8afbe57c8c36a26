"""Tables of GPU types, under Ray's names for them, and of the cloud machines that have them."""

import shutil
from typing import NamedTuple

from leadout.errors import StartupError

DEFAULT_GPU_TYPE = "L4"
# What a program can use, rounded down. Ray calls both sizes of A100 alike, so this is the smaller.
GPU_MEMORY_GIB = {"A10G": 22, "L4": 22, "L40S": 44, "A100": 39, "H100": 79, "H200": 139, "B200": 178}
FLOAT8_GPU_TYPES = ("L4", "L40S", "H100", "H200", "B200")

# By cloud, then GPU type, then number of GPUs in rising order. Under "CPU", by number of cores.
_MACHINE_TYPES = {
    "aws": {
        "CPU": {8: "m7i.2xlarge", 16: "m7i.4xlarge", 32: "m7i.8xlarge", 64: "m7i.16xlarge"},
        "A10G": {1: "g5.2xlarge", 4: "g5.12xlarge", 8: "g5.48xlarge"},
        "L4": {1: "g6.2xlarge", 4: "g6.12xlarge", 8: "g6.48xlarge"},
        "L40S": {1: "g6e.2xlarge", 4: "g6e.12xlarge", 8: "g6e.48xlarge"},
        "A100": {8: "p4d.24xlarge"},
        "H100": {1: "p5.4xlarge", 8: "p5.48xlarge"},
        "H200": {8: "p5en.48xlarge"},
        "B200": {8: "p6-b200.48xlarge"},
    },
    "gcp": {
        "CPU": {cores: f"n2-standard-{cores}" for cores in (8, 16, 32, 64)},
        "L4": {1: "g2-standard-8", 2: "g2-standard-24", 4: "g2-standard-48", 8: "g2-standard-96"},
        "A100": {gpus: f"a2-highgpu-{gpus}g" for gpus in (1, 2, 4, 8)},
        "H100": {8: "a3-highgpu-8g"},
    },
}


class MachineType(NamedTuple):
    name: str
    size: int  # its GPUs, or its cores if it has no GPU


def smallest_machine_type(cloud: str, processor: str, min_size: int) -> MachineType:
    """Find the smallest machine with `min_size` of a processor, which is a GPU type or "CPU"."""
    machine_types = _MACHINE_TYPES[cloud]
    for size, name in machine_types.get(processor, {}).items():
        if size >= min_size:
            return MachineType(name, size)
    largest = ", ".join(f"{max(sizes)} x {known}" for known, sizes in machine_types.items())
    raise StartupError(
        f"leadout knows no {cloud} machine with {min_size} x {processor}, only with up to {largest}. "
        "Render for one of those, and edit the node type."
    )


def local_gpu_memory_gib() -> list[float]:
    """Return the memory of each GPU that Ray would find on this machine."""
    if not shutil.which("nvidia-smi"):
        return []
    import torch  # which takes seconds

    from leadout.kernels.cuda_start import start_cuda

    if torch.cuda.device_count():  # which asks the driver, and succeeds even if that is too old for torch
        start_cuda()
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return [gpu.total_memory / 2**30 for gpu in gpus]
