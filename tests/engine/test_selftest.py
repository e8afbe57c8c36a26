"""The self-test's items pass, and fail when a kernel or the engine is wrong."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

pytest.importorskip("triton")

from leadout.engine.selftest import (
    cases,
    generation,
    kernel_profile,
    kernels,
    logits,
    models,
    plan,
    precompile,
    sizes,
    speed,
    stateful_kernels,
    sweep,
)
from leadout.engine.selftest.configs import REFERENCE_PAIR, TINY_PAIRS, TINY_REFERENCE_PAIR
from leadout.engine.selftest.device import InterpretedDevice
from leadout.engine.selftest.kernel_profile import Span
from leadout.engine.selftest.processes import outcome_of
from leadout.engine.worker.memory_budget import GpuMemoryBudget
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from tests.fake_gpu import GB, FakeGpuMemory

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton does not interpret")

INTERPRETER_ITEMS = {item.name.removeprefix("interpreter "): item for item in plan.interpreter_items()}


def run(name):
    return outcome_of(INTERPRETER_ITEMS[name].run)


def corrupt_results(monkeypatch, method, corrupt):
    """Make a method of the Triton back end return `corrupt(its result, the back end)`."""
    correct = getattr(GpuKernels, method)
    monkeypatch.setattr(
        GpuKernels, method, lambda self, *args, **kwargs: corrupt(correct(self, *args, **kwargs), self)
    )


@pytest.mark.parametrize(
    "name", ["product", "fp8", "norm", "activation", "experts", "delta", "sampling", "generation"]
)
def test_the_interpreted_kernels_pass(name):
    """The other items are left to the whole command's test."""
    outcome = run(name)
    assert outcome.status == "ok", outcome.traceback
    assert "reference" in outcome.finding


@pytest.mark.parametrize(
    ("corrupt", "expected_finding"),
    [
        (lambda out, _: out * 1.001, "from the reference"),
        (lambda out, _: out * torch.nan, "a row depends on its batch"),
        (lambda out, _: out + 1e-7 * len(out), "a row depends on its batch"),
    ],
    ids=["inexact", "nan", "batch-dependent"],
)
def test_a_wrong_kernel_fails_its_check(monkeypatch, corrupt, expected_finding):
    corrupt_results(monkeypatch, "gated", corrupt)
    outcome = run("activation")
    assert outcome.status == "failed"
    assert expected_finding in outcome.finding


@pytest.mark.parametrize(
    ("item", "method"), [("repeated split-k", "linear"), ("repeated delta", "gated_delta")]
)
def test_a_race_is_noticed(monkeypatch, item, method):
    corrupt_results(monkeypatch, method, lambda out, _: out + 1e-4 * torch.rand(()))
    assert "differ from the first" in run(item).finding


def test_a_page_offset_that_wraps_is_noticed(monkeypatch):
    correct = GpuKernels.rope_and_cache

    def wrapping(self, qkv, cos_sin, batch, pages):
        return correct(self, qkv, cos_sin, batch._replace(slots=batch.slots % 32), pages)

    monkeypatch.setattr(GpuKernels, "rope_and_cache", wrapping)
    assert "a far page differs" in run("large cache").finding


@pytest.mark.slow
def test_a_kernel_that_is_wrong_only_in_a_model_is_named(monkeypatch):
    corrupt_results(monkeypatch, "linear", lambda out, _: out * 1.05)
    assert "in linear" in run("serving strides").finding


@pytest.mark.slow
def test_a_tile_that_changes_a_bit_fails_the_sweep_and_is_never_chosen(monkeypatch):
    def depends_on_the_tile(out, backend):
        stages = [tile.num_stages for tiles in backend._tiles.values() for tile in tiles.values()]
        return out + 1e-4 * sum(stages)

    corrupt_results(monkeypatch, "linear", depends_on_the_tile)
    monkeypatch.setattr(sweep, "_MIN_GAIN", -1e9)
    outcome = run("tiles for decoding")
    assert outcome.status == "failed"
    for row in outcome.figures["rows"]:
        assert row["tiles_that_change_bits"]
        assert row["best_tile"] not in row["tiles_that_change_bits"]


def test_a_profile_counts_overlapping_kernels_once_and_finds_the_gaps():
    spans = [Span(0, 4, "a"), Span(1, 2, "b"), Span(6, 8, "b"), Span(8, 9, "a"), Span(12, 14, "b")]
    assert kernel_profile.summarize(spans, num_steps=2) == {
        "busy_s": 4.5,
        "idle_s": 2.5,
        "kernels": [
            {"name": "a", "launches": 1, "seconds": 2.5},
            {"name": "b", "launches": 1.5, "seconds": 2.5},
        ],
        "gaps": [{"after": "a", "before": "b", "seconds": 2.5}],
    }


def test_the_reference_pair_has_the_bytes_of_the_published_one():
    with models.resolved_pair(REFERENCE_PAIR, **sizes.FULL.settings) as resolved:
        assert resolved.aux_layers == (2, 17, 32, 47, 62)
        # 24.3 billion weights in FP8, and an LM head of 2.5 GB.
        assert speed._bytes_per_step(resolved, 0, 0) == pytest.approx(26.9e9, rel=0.005)
        # 64 KiB a token, and a state of 144 MiB that is read and written.
        per_stream = speed._bytes_per_step(resolved, 1, 1000) - speed._bytes_per_step(resolved, 0, 0)
        assert per_stream == 1000 * (64 << 10) + 2 * (144 << 20)


def test_the_sanitizer_sees_every_method():
    assert {pair.method for pair in TINY_PAIRS} >= {
        "draft_model",
        "ngram",
        "eagle3",
        "dflash",
        "medusa",
        "mtp",
    }


class ZerosOnTheHost(TorchDispatchMode):
    """Lets the host read meta tensors, as zeros. Mixing them with the CPU's still raises, as on a GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            if operator is torch.ops.aten._local_scalar_dense.default:
                return 0
            if operator is torch.ops.aten.equal.default:
                return args[1].is_meta
            if operator is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return operator(*args, **kwargs)


@pytest.fixture
def meta_gpu(monkeypatch):
    """A device with a GPU's sizes, whose launches only check that every tensor is on it."""

    def launch(*arguments, **options):
        assert all(
            leaf.is_meta for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)
        )

    monkeypatch.setattr(precompile._CompilingGpu, "launch", lambda *_: launch)
    monkeypatch.setattr(precompile.driver, "set_active", lambda _: None)
    device = precompile.MetaDevice(InterpretedDevice.gpu)
    with device.in_use(), ZerosOnTheHost():
        yield device


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["bandwidth", "graph node", "wait", "repeated split-k", "repeated delta", "large cache", "long contexts"],
)
def test_an_item_keeps_its_tensors_on_the_device_at_real_sizes(meta_gpu, name):
    assert outcome_of(partial(plan._ENTRIES[name].run, meta_gpu)).traceback == ""


@pytest.mark.slow
def test_the_sweep_covers_the_reference_pair_s_matmuls_at_real_sizes(meta_gpu, monkeypatch):
    weights = sweep._weights(meta_gpu, generates=False)
    monkeypatch.setattr(sweep, "_weights", lambda *_, **__: weights)
    meta_gpu.sizes = sizes.FULL._replace(decode_sweep_tokens=(16,), sweep_bytes=1)
    rows = sweep.sweep_matmuls(False, meta_gpu).figures["rows"]
    shapes = {tuple(row["shape"].values())[:3] for row in rows}
    assert {
        (2 * 17408, 5120, "float8_e4m3fn"),
        (5120, 17408, "float8_e4m3fn"),
        (248320, 5120, "bfloat16"),
    } < shapes
    assert all(len(row["tiles"]) > 3 and len(row["split_k_s"]) == 4 for row in rows)


def test_an_h100_has_a_state_slot_for_each_timed_stream():
    with models.resolved_pair(REFERENCE_PAIR, enable_prefix_caching=False, **sizes.FULL.settings) as resolved:
        size = GpuMemoryBudget(resolved, resolved.target, FakeGpuMemory(total=80 * GB)).estimate()
    assert size.state_slots >= max(sizes.FULL.streams)


class CpuAsGpuKernels(CpuKernels):
    """The CPU back end with the constructor of `GpuKernels`. It is quick enough for a real GPU's sizes."""

    fuse = None
    capturable = True

    def __init__(self, gpu, dtype, batch_invariant=True):
        super().__init__()

    def linear(self, x, weight):
        return super().linear(x.float().contiguous(), weight)


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """A device with a GPU's sizes but a tiny pair, on which the items use the CPU back end."""
    h100 = SimpleNamespace(major=9, minor=0, shared_memory_per_block_optin=227 << 10, multi_processor_count=2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: h100)
    monkeypatch.setattr(cases, "is_real", lambda _: True)
    for module in kernels, stateful_kernels, models, logits:
        monkeypatch.setattr(module, "GpuKernels", CpuAsGpuKernels)
    pair = TINY_REFERENCE_PAIR._replace(
        target={**TINY_REFERENCE_PAIR.target, "max_position_embeddings": 32768},
        drafter={**TINY_REFERENCE_PAIR.drafter, "block_size": 16},
        block_size=15,
    )
    device = InterpretedDevice()
    device.gpu = Gpu.of(torch.device("cpu"))
    device.sizes = sizes.FULL._replace(pair=pair, repeats=1)
    return device


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name for name, entry in plan._ENTRIES.items() if getattr(entry.run, "func", 0) is plan._check_on_gpu],
)
def test_the_kernel_checks_pass_at_real_sizes_with_the_cpu_for_a_gpu(cpu_as_gpu, name):
    torch.manual_seed(0)
    assert "the reference" in plan._ENTRIES[name].run(cpu_as_gpu)


@pytest.mark.slow
@pytest.mark.parametrize(
    "check",
    [generation.graphs_against_eager, generation.speculation_against_plain],
    ids=lambda check: check.__name__,
)
def test_the_generations_agree_at_real_lengths(cpu_as_gpu, check):
    assert "96 tokens equal" in check(cpu_as_gpu)


@pytest.mark.slow
def test_scripted_acceptance_gives_six_tokens_a_step_at_real_lengths(cpu_as_gpu):
    finding = speed.measure_decoding(cpu_as_gpu)
    assert finding.passed
    rows = finding.figures["rows"]
    assert [row["streams"] for row in rows] == [1] * 4 + [8] * 4 + [32] * 4
    assert [row["tokens_per_step"] for row in rows] == pytest.approx([1, 6] * 6, rel=0.02)


@pytest.mark.slow
def test_the_longest_prompt_fits_the_timed_engine(cpu_as_gpu):
    assert speed.measure_prefill(cpu_as_gpu).figures["rows"][-1]["tokens"] == 32000


@pytest.mark.slow
def test_logits_that_depend_on_the_batch_are_noticed_although_no_token_changes(cpu_as_gpu, monkeypatch):
    assert logits.check_logits(cpu_as_gpu).passed
    correct = CpuAsGpuKernels.linear

    def by_batch(self, x, weight):
        is_head = weight.outputs == TINY_REFERENCE_PAIR.target["vocab_size"]
        return correct(self, x, weight) + (1e-6 if is_head and len(x) > 8 else 0)

    monkeypatch.setattr(CpuAsGpuKernels, "linear", by_batch)
    finding = logits.check_logits(cpu_as_gpu)
    assert not finding.passed
    assert re.fullmatch(r"decoding's logits differ in verification from row \d+", finding.text)
