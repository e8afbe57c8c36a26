"""What a process does when its GPU is real but unusable, or only logical."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import triton

from leadout.cluster import hardware
from leadout.errors import StartupError
from leadout.kernels import cuda_start
from leadout.kernels.backends import default_device
from leadout.kernels.gpu.device import Gpu

TOO_OLD = (
    "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver by "
    "downloading and installing a new version."
)
PCI_FUNCTIONS = [
    ("0x10de", "0x030200"),
    ("0x10de", "0x030000"),
    ("0x10de", "0x040300"),
    ("0x8086", "0x030000"),
]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two NVIDIA GPUs, whose driver is too old for torch's CUDA 13."""
    for number, (vendor, device_class) in enumerate(PCI_FUNCTIONS):
        device = tmp_path / "pci" / str(number)
        device.mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text(f"{device_class}\n")
    (tmp_path / "version").write_text(
        "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar 5\n"
    )
    monkeypatch.setattr(cuda_start, "_PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setattr(cuda_start, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(cuda_start, "_DRIVER_VERSION", tmp_path / "version")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", MagicMock(side_effect=RuntimeError(TOO_OLD)))
    return tmp_path


@pytest.mark.parametrize("visible", ["0", "1", "1,0", "GPU-5ebe9f43"])
def test_a_real_gpu_that_cannot_be_used_stops_the_process(machine, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(StartupError, match=r"too old.*CUDA 13.0.*driver 580 or later.*has 550.54.15"):
        default_device()


@pytest.mark.parametrize("visible", ["", "-1", "2", "10,11"])
def test_no_gpu_or_a_logical_one_means_the_cpu(machine, monkeypatch, visible):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert default_device().type == "cpu"


def test_a_missing_driver_and_a_torch_without_cuda_are_named(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(cuda_start, "_PCI_DEVICES", machine / "hidden")
    (machine / "nvidia3").touch()
    (machine / "version").unlink()
    with pytest.raises(StartupError, match="has no driver loaded"):
        default_device()
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(StartupError, match="built without CUDA"):
        default_device()


def test_an_old_driver_is_reported_before_ray_starts(machine, monkeypatch):
    monkeypatch.setattr(hardware.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(StartupError, match="driver 580 or later"):
        hardware.local_gpu_memory_gib()


@pytest.mark.parametrize(
    "error", [triton.OutOfResources(131072, 101376, "shared memory"), RuntimeError("PassManager::run failed")]
)
def test_a_kernel_that_does_not_compile_is_a_startup_error(error):
    kernel = MagicMock(fn=SimpleNamespace(__name__="_attend"))
    kernel.__getitem__.return_value.side_effect = error
    with pytest.raises(StartupError, match=r"_attend failed.*sm_89.*99 KiB.*(131072|PassManager)"):
        Gpu(torch.device("cpu"), 89, 99 << 10, 4).launch(kernel, 1)()


def test_an_error_from_the_driver_is_not_blamed_on_the_compiler():
    kernel = MagicMock(fn=SimpleNamespace(__name__="_attend"))
    error = RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered")
    kernel.__getitem__.return_value.side_effect = error
    with pytest.raises(StartupError, match=r"_attend.*illegal memory access.*earlier kernel") as raised:
        Gpu(torch.device("cpu"), 89, 99 << 10, 4).launch(kernel, 1)()
    assert "compile" not in str(raised.value)
