"""The self-test passes, fails when a kernel is wrong, and has no slip in the parts that need a GPU."""

import os
import re
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

pytest.importorskip("triton")

from leadout.cli import app
from leadout.engine.selftest import (
    cases,
    checks,
    generation,
    kernels,
    models,
    stages,
    stateful_kernels,
    timing,
)
from leadout.engine.selftest.interpreter import INTERPRETER
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu

INTERPRETER_CHECKS = checks.interpreter_checks()
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton does not interpret")


@without_a_gpu
@pytest.mark.parametrize(
    "name", [name for name in INTERPRETER_CHECKS if not re.search("attention|rope|windows", name)]
)
def test_the_interpreted_kernels_pass(name):
    """The slowest checks are left to the whole command's test. The generation uses their kernels too."""
    assert "reference" in INTERPRETER_CHECKS[name]()


@without_a_gpu
@pytest.mark.parametrize(
    ("corrupt", "expected_finding"),
    [
        (lambda out: out * 1.001, "from the reference"),
        (lambda out: out * torch.nan, "a row depends on its batch"),
        (lambda out: out + 1e-7 * len(out), "a row depends on its batch"),
    ],
    ids=["inexact", "nan", "batch-dependent"],
)
def test_a_wrong_kernel_fails_its_check(monkeypatch, corrupt, expected_finding):
    correct = GpuKernels.gated
    monkeypatch.setattr(GpuKernels, "gated", lambda *args, **kwargs: corrupt(correct(*args, **kwargs)))
    passed, finding = stages._run_check(INTERPRETER_CHECKS["interpreter activation"])
    assert not passed
    assert expected_finding in finding


@pytest.mark.slow
def test_a_check_that_fails_or_crashes_gets_a_line_and_fails_the_command(monkeypatch, capsys):
    made_up = {"x good": partial(str, "fine"), "x bad": partial(int, "one"), "x crash": partial(os._exit, 1)}
    monkeypatch.setattr(checks, "interpreter_checks", lambda: made_up)
    monkeypatch.setattr(stages, "_MAX_WORKERS", 1)
    assert stages.run("x ") == 1
    report = (
        r"ok +x good +fine\nFAIL +x bad +ValueError.*\nFAIL +x crash +BrokenProcessPool.*\n1 passed, 2 failed"
    )
    assert re.search(report, capsys.readouterr().out)


@without_a_gpu
def test_asking_for_a_gpu_that_is_not_there_fails():
    result = CliRunner().invoke(app, ["selftest", "--only", "gpu"])
    assert result.exit_code == 1
    assert "no GPU found" in result.output
    assert "FAIL" in result.output


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_whole_command_passes_without_ray_pydantic_or_a_network(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(ray=None, pydantic=None)\n")
    variables = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [sys.executable, "-m", "leadout.engine.selftest"],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    for name in INTERPRETER_CHECKS | checks.compile_checks():
        assert re.search(f"^ok +{name} ", result.stdout, re.MULTILINE)
    assert ("None ran on a GPU" in result.stdout) != torch.cuda.is_available()


class CpuAsGpuKernels(CpuKernels):
    """The CPU back end with the constructor of `GpuKernels`. It is quick enough for a real GPU's sizes."""

    fuse = None

    def __init__(self, gpu, dtype, batch_invariant=True):
        super().__init__()

    def linear(self, x, weight):
        return super().linear(x.float().contiguous(), weight)


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Make the checks for a real GPU run on the CPU back end."""
    h100 = SimpleNamespace(major=9, minor=0, shared_memory_per_block_optin=227 << 10, multi_processor_count=2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: h100)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (80 << 30, 80 << 30))
    gpu = Gpu.of(torch.device("cpu"))
    monkeypatch.setattr(Gpu, "of", lambda _: gpu)
    monkeypatch.setattr(cases, "is_real", lambda _: True)
    for module in kernels, stateful_kernels, generation, timing:
        monkeypatch.setattr(module, "GpuKernels", CpuAsGpuKernels)
    monkeypatch.setattr(generation, "_SMALL", models.llama(128, 256, 2, (4, 2, 32), 1024))
    monkeypatch.setattr(timing, "_PROBE_BYTES", 1 << 20)


@without_a_gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in checks.gpu_checks() if "speed" not in name])
def test_the_checks_for_a_gpu_pass_with_the_cpu_in_its_place(cpu_as_gpu, name):
    assert re.search("the reference|tokens equal", checks.gpu_checks()[name]())


@without_a_gpu
@pytest.mark.slow
def test_the_speed_check_reports_each_figure_or_why_not(cpu_as_gpu, monkeypatch):
    finding = timing.race(models.llama(32, 48, 1, (2, 1, 16), 97), INTERPRETER)
    assert re.fullmatch(
        r"\d+ tok/s, which is \d+% of .* GB/s; 16 tokens cost .*x one; transformers \d+ tok/s", finding
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10**10, 10**10))
    assert checks.gpu_checks()["gpu speed of 8B"]() == "not timed: it needs 19.60 GB, and 10.00 GB is free"


def test_the_timed_models_have_the_parameters_of_qwen3():
    from transformers import AutoConfig, AutoModelForCausalLM

    billions = []
    for shape in timing.SHAPES.values():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape))
        billions.append(round(model.num_parameters() / 1e9, 1))
    assert billions == [0.6, 8.2]
