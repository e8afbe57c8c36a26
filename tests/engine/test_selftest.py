"""The self-test passes, fails when a kernel is wrong, and has no slip in the parts that wait for a card."""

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
from leadout.engine.selftest import checks, generation, kernels, models, stages, timing
from leadout.engine.selftest.interpreter import INTERPRETER, interpreting
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from tests.passes import load, logits_of

INTERPRETED = checks.in_the_interpreter()
without_a_card = pytest.mark.skipif(torch.cuda.is_available(), reason="with one, Triton does not interpret")


def python(*arguments, **variables):
    return subprocess.run(
        [sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True
    )


@without_a_card
@pytest.mark.parametrize(
    "name", [name for name in INTERPRETED if not re.search("attention|rope|windows", name)]
)
def test_the_interpreted_kernels_pass(name):
    """The slowest are left to the whole command's test. The generation uses their kernels too."""
    assert "reference" in INTERPRETED[name]()


@without_a_card
@pytest.mark.slow
@interpreting()
def test_a_checkpoint_gives_the_reference_logits_through_triton(target):
    ours, theirs = GpuKernels(INTERPRETER, torch.float16), kernels.REFERENCE
    logits, expected = (logits_of(load(target, each, dtype="float16")) for each in (ours, theirs))
    torch.testing.assert_close(logits, expected, atol=0.05, rtol=0)
    assert torch.equal(logits_of(load(target, ours, dtype="float16"), sizes=[24]), logits)


@without_a_card
@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (lambda out: out * 1.001, "from the reference"),
        (lambda out: out * torch.nan, "a row depends on its batch"),
        (lambda out: out + 1e-7 * len(out), "a row depends on its batch"),
    ],
)
def test_a_wrong_kernel_fails_its_check(monkeypatch, fault, finding):
    right = GpuKernels.gated
    monkeypatch.setattr(GpuKernels, "gated", lambda *args, **named: fault(right(*args, **named)))
    passed, found = stages._attempt(INTERPRETED["interpreter activation"])
    assert not passed and finding in found


@pytest.mark.slow
def test_a_check_that_fails_or_crashes_gets_a_line_and_fails_the_command(monkeypatch, capsys):
    made_up = {"x good": partial(str, "fine"), "x bad": partial(int, "one"), "x crash": partial(os._exit, 1)}
    monkeypatch.setattr(checks, "in_the_interpreter", lambda: made_up)
    monkeypatch.setattr(stages, "_MOST_WORKERS", 1)
    assert stages.run("x ") == 1
    report = (
        r"ok +x good +fine\nFAIL +x bad +ValueError.*\nFAIL +x crash +BrokenProcessPool.*\n1 passed, 2 failed"
    )
    assert re.search(report, capsys.readouterr().out)


@without_a_card
def test_asking_for_a_card_that_is_not_there_fails():
    result = CliRunner().invoke(app, ["selftest", "--only", "gpu"])
    assert result.exit_code == 1 and "no GPU found" in result.output and "FAIL" in result.output


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_whole_command_passes_without_ray_pydantic_or_a_network(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(ray=None, pydantic=None)\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = python("-m", "leadout.engine.selftest", PYTHONPATH=path, HF_HUB_OFFLINE="1")
    assert result.returncode == 0, result.stdout + result.stderr
    for name in [*INTERPRETED, *checks.in_the_compiler()]:
        assert re.search(f"^ok +{name} ", result.stdout, re.MULTILINE)
    assert ("None ran on a GPU" in result.stdout) != torch.cuda.is_available()


@pytest.mark.slow
def test_kernels_fit_the_smaller_shared_memory_of_sm_89_and_too_little_is_noticed():
    script = """
from leadout.engine.selftest.compiling import LAUNCHES, SHARED_BYTES, build
print(*(build(89, LAUNCHES[name]) for name in ("product", "fp8", "attention", "experts")))
SHARED_BYTES[89] = 8 << 10
build(89, LAUNCHES["attention"])
"""
    result = python("-c", script, TRITON_INTERPRET="0")
    assert result.stdout.count("of 99 KiB") == 4, result.stderr
    assert re.search(r"_attend needs \d+ bytes of shared memory, of 8192", result.stderr)


@pytest.mark.slow
def test_the_odd_shapes_that_a_card_is_checked_on_compile_too():
    script = """
from dataclasses import replace
import torch
from leadout.engine.selftest import compiling
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.interface import Batch, SamplingMetadata, AttentionParams

def launches(gpu):
    ours, ids = GpuKernels(gpu, torch.float32), gpu.empty(1, dtype=torch.int64)
    ours.sample(gpu.empty(1, 33), SamplingMetadata(gpu.empty(1), ids, gpu.empty(1), ids, ids))
    ours.add_norm(gpu.empty(1, 54), gpu.empty(1, 54), gpu.empty(54), 1e-5)
    ours.linear(gpu.empty(1, 48), ours.pack(gpu.empty(97, 48)))
    float8, batch = torch.float8_e4m3fn, Batch(ids, ids, ids, ids, ids[None])
    for each in gpu, replace(gpu, architecture=80):
        ours = GpuKernels(each, torch.bfloat16)
        matrix = ours.pack(gpu.empty(1031, 2100, dtype=float8), gpu.empty(1031, 1))
        ours.linear(gpu.empty(1, 2100), matrix), ours.linear(gpu.empty(700, 2100), matrix)
    for kv_heads, group, size, dtype in (1, 2, 10, torch.float32), (4, 1, 96, float8):
        pages, qkv = ours.allocate_pages(1, kv_heads, size, dtype), gpu.empty(1, (group + 2) * kv_heads, size)
        queries = ours.rope_and_cache(qkv, gpu.empty(1, size), batch, pages)
        ours.attend(queries, batch, pages, AttentionParams(0.1))

print(compiling.build(90, launches))
"""
    result = python("-c", script, TRITON_INTERPRET="0")
    assert "16 binaries" in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_the_branches_that_only_some_models_take_compile_too():
    """The interpreter accepts Python that the compiler does not."""
    script = """
import torch
from leadout.engine.selftest import compiling
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.interface import Batch, DeltaShape, DeltaWeights, AttentionParams

def launches(gpu):
    ours, ids, x = GpuKernels(gpu, torch.float32), gpu.empty(1, dtype=torch.int64), gpu.empty(1, 64)
    batch, pages = Batch(ids, ids, ids, ids, ids[None]), ours.allocate_pages(1, 1, 16, torch.float16)
    ours.rope_and_cache(gpu.empty(1, 2, 16), gpu.empty(1, 0), batch, pages)
    queries = ours.rope_and_cache(gpu.empty(1, 1, 16), gpu.empty(1, 6), batch, None)
    for window in 0, 1, 9:
        ours.attend(queries, batch, pages, AttentionParams(0.1, window, False, 30.0, gpu.empty(1)))
    ours.activate(x, "sigmoid"), ours.activate(x, "tanh"), ours.norm(x[:, None, :10], gpu.empty(1, 10), 1e-6)
    codes, exponents = (gpu.empty(3, 10, width, dtype=torch.uint8) for width in (32, 2))
    for chosen in 1, 2:
        routes = ours.route(x[:, :3], chosen, False)
        ours.combine(ours.linear_experts(x, ours.pack_experts(codes, exponents), routes), routes)
    weights = DeltaWeights(gpu.empty(17, 2), gpu.empty(1), gpu.empty(1))
    ours.gated_delta(x[:, :19], weights, batch, ours.allocate_states(DeltaShape(1, 1, 6, 5, 2), 1, 0, 0))

print(compiling.build(90, launches))
"""
    result = python("-c", script, TRITON_INTERPRET="0")
    assert "binaries" in result.stdout, result.stdout + result.stderr


class StandIn(CpuKernels):
    """Quick enough for a card's sizes."""

    fuse = None

    def __init__(self, gpu, dtype, batch_invariant=True):
        super().__init__()

    def linear(self, x, weight):
        return super().linear(x.float().contiguous(), weight)


@pytest.fixture
def pretend_card(monkeypatch):
    card = SimpleNamespace(major=9, minor=0, shared_memory_per_block_optin=227 << 10, multi_processor_count=2)
    answers = {"get_device_properties": card, "synchronize": None, "mem_get_info": (80 << 30, 80 << 30)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(Gpu, "of", partial(lambda of, _: of(torch.device("cpu")), Gpu.of))
    monkeypatch.setattr(kernels, "_is_a_card", lambda _: True)
    for module in kernels, generation, timing:
        monkeypatch.setattr(module, "GpuKernels", StandIn)
    monkeypatch.setattr(generation, "_SMALL", models.llama(128, 256, 2, (4, 2, 32), 1024))
    monkeypatch.setattr(timing, "_PROBE_BYTES", 1 << 20)


@without_a_card
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in checks.on_the_card() if "speed" not in name])
def test_the_checks_for_a_card_pass_with_the_cpu_in_its_place(pretend_card, name):
    assert re.search("the reference|tokens equal", checks.on_the_card()[name]())


@without_a_card
@pytest.mark.slow
def test_the_race_reports_each_figure_or_why_not(pretend_card, monkeypatch):
    found = timing.race(models.llama(32, 48, 1, (2, 1, 16), 97), INTERPRETER)
    assert re.fullmatch(
        r"\d+ tok/s, which is \d+% of .* GB/s; 16 tokens cost .*x one; transformers \d+ tok/s", found
    )
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (10**10, 10**10))
    assert checks.on_the_card()["gpu speed of 8B"]() == "not timed: it needs 19.60 GB, and 10.00 GB is free"


def test_the_timed_models_have_the_parameters_of_qwen3():
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        built = [
            AutoModelForCausalLM.from_config(AutoConfig.for_model(**each)) for each in timing.SHAPES.values()
        ]
    assert [round(each.num_parameters() / 1e9, 1) for each in built] == [0.6, 8.2]


def test_without_batch_invariance_only_plain_products_go_to_cublas(monkeypatch):
    launched = []
    monkeypatch.setattr(Gpu, "launch", lambda _, kernel, *grid: lambda *a, **k: launched.append(kernel))
    gpu = Gpu(torch.device("meta"), 90, 227 << 10, 132)  # whose operators check their arguments as CUDA's do
    ours, x, weight = (
        GpuKernels(gpu, torch.bfloat16, batch_invariant=False),
        gpu.empty(3, 256),
        gpu.empty(8, 256),
    )
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        product = ours.linear(x, ours.pack(weight.to(dtype)))
        assert (product.shape, product.dtype, launched) == ((3, 8), torch.float32, [])
    ours.linear(x, ours.pack(weight.to(kernels.FLOAT8), gpu.empty(8, 1)))
    assert launched
