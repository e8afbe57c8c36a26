"""Starts CUDA, or says why it cannot start. It also tells a real GPU from a logical one."""

import os
import re
from pathlib import Path

import torch

from leadout.errors import StartupError

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DEVICE_FILES = Path("/dev")
_DRIVER_VERSION = Path("/proc/driver/nvidia/version")
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"  # which leaves out a GPU's audio function and the NVSwitches
_OLDEST_DRIVER_BY_CUDA = {"12": 525, "13": 580}


def was_given_real_gpu() -> bool:
    """Whether CUDA_VISIBLE_DEVICES, which Ray sets for each actor, names a GPU that this machine has.

    A GPU that the machine lacks is logical. Ray finds no such GPU by itself, so it was asked for.
    """
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0].strip()
    if first_visible.startswith(("GPU-", "MIG-")):
        return True
    return first_visible.isdigit() and int(first_visible) < _count_installed_gpus()


def start_cuda() -> None:
    """Start CUDA in this process, or raise a StartupError with the cause and the driver that torch needs."""
    to_use_the_cpu = "To use the CPU instead, set device: cpu."
    if torch.version.cuda is None:
        raise StartupError(
            f"The GPU cannot be used, because torch {torch.__version__} was built without CUDA. Install a "
            f"build with CUDA. {to_use_the_cpu}"
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = " ".join(str(error).split()).partition(" Please ")[0].rstrip(".")
        oldest_driver = _OLDEST_DRIVER_BY_CUDA.get(torch.version.cuda.partition(".")[0])
        needed = f"NVIDIA driver {oldest_driver} or later" if oldest_driver else "a driver that supports it"
        raise StartupError(
            f"The GPU cannot be used: {cause}. torch {torch.__version__} was built for CUDA "
            f"{torch.version.cuda}, which needs {needed}, and this machine has {_installed_driver()}. Update "
            "the driver, or install a torch that was built for an older CUDA. A container must also be given "
            f"its GPUs, as by `docker run --gpus all`. {to_use_the_cpu}"
        ) from error


def _count_installed_gpus() -> int:
    """Count NVIDIA's GPUs without asking the driver, which may be what is broken.

    The PCI bus shows them even with no driver, but a sandbox may show only their device files.
    """
    on_bus = [
        device
        for device in _PCI_DEVICES.glob("*")
        if (device / "vendor").read_text().startswith(_NVIDIA_VENDOR)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
    ]
    device_files = list(_DEVICE_FILES.glob("nvidia[0-9]*"))
    return max(len(on_bus), len(device_files))


def _installed_driver() -> str:
    """The version of the loaded NVIDIA driver, in words that follow "this machine has"."""
    text = _DRIVER_VERSION.read_text() if _DRIVER_VERSION.exists() else ""
    version = re.search(r"\s(\d{3}\.\d+(\.\d+)?)\s", text)
    return version[1] if version else "no driver loaded"
