"""The memory budget, on a GPU that is only numbers."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.kv_cache.spec import CacheSize
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.loading import load_ahead_drafter, load_standalone_drafter
from leadout.engine.worker import memory_budget as memory
from leadout.engine.worker.memory_budget import (
    GpuMemoryBudget,
    cache_size_on_one_machine,
    memory_budget_for,
)
from leadout.engine.worker.memory_plan import plan_memory
from leadout.engine.worker.model_runner import ModelRunner
from leadout.errors import StartupError
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.reference import ReferenceKernels
from leadout.policy.admission import Decision
from tests.fake_gpu import GB, FakeGpuMemory
from tests.passes import CPU

CUDA = torch.device("cuda")
LLAMA_3_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
LLAMA_3_SIZES = {
    "1B": (2048, 8192, 16, 32, 8),
    "8B": (4096, 14336, 32, 32, 8),
    "70B": (8192, 28672, 80, 64, 8),
}


@pytest.fixture(scope="module")
def resolve(target, tmp_path_factory):
    """Resolves a Llama 3 by its size, without its weights. With a `placement`, the 1B is its drafter."""
    folders = {}
    for name, sizes in LLAMA_3_SIZES.items():
        folder = shutil.copytree(target, tmp_path_factory.mktemp("llama") / name)
        config = json.loads((folder / "config.json").read_text()) | dict(
            zip(LLAMA_3_KEYS, sizes, strict=True)
        )
        config |= {"vocab_size": 128256, "head_dim": sizes[0] // sizes[3], "max_position_embeddings": 1 << 17}
        (folder / "config.json").write_text(json.dumps(config))
        folders[name] = str(folder)

    def resolve(name, placement=None, **settings):
        speculative = SpeculativeSettings(model=folders["1B"], placement=placement) if placement else None
        return ResolvedConfig.resolve(
            EngineSettings(folders[name], speculative_config=speculative, **settings)
        )

    return resolve


def fill(resolved, checkpoint, gpu, peak=GB // 4):
    """Pretend to load a model and allocate its cache, and return the number of pages."""
    budget = GpuMemoryBudget(resolved, checkpoint, gpu)
    spec = budget.own_spec
    budget.estimate()
    gpu.tensors += spec.weight_bytes
    pages = budget.cache_size(lambda: peak).pages
    gpu.tensors += pages * spec.page_bytes
    return pages


def test_cache_specs_match_the_published_sizes(resolve):
    whole_8b = resolve("8B").target.cache_spec
    assert whole_8b.weight_bytes == pytest.approx(2 * 8.03e9, rel=1e-3)
    assert whole_8b.page_bytes == 16 * 131072
    half_70b = resolve("70B", tensor_parallel_size=2).target.rank_cache_spec
    assert half_70b.weight_bytes == pytest.approx(70.55e9, rel=1e-3)
    assert half_70b.page_bytes == 16 * 327680 / 2


def test_the_cache_takes_what_the_weights_and_the_largest_pass_leave(resolve):
    resolved = resolve("8B")
    gpu = FakeGpuMemory()
    pages = fill(resolved, resolved.target, gpu)
    assert 70 * GB < gpu.tensors < 0.9 * 80 * GB - GB // 2
    page_bytes = resolved.target.cache_spec.page_bytes
    fewer = fill(resolved, resolved.target, FakeGpuMemory(), peak=5 * GB // 4)
    assert (pages - fewer) * page_bytes == pytest.approx(2 * GB, abs=page_bytes)
    halved = resolve("8B", kv_cache_dtype="fp8")
    assert fill(halved, halved.target, FakeGpuMemory()) // 2 == pages


@pytest.fixture(scope="module")
def pair(resolve):
    return resolve("8B", "shared", max_model_len=2048, max_num_seqs=4096, max_num_batched_tokens=16)


@given(
    gigabytes=st.integers(20, 180),
    peaks=st.tuples(st.integers(0, 2 * GB), st.integers(0, 2 * GB)),
    drafter_first=st.booleans(),
    one_process=st.booleans(),
)
def test_a_target_and_its_drafter_keep_within_gpu_memory_utilization_in_either_order(
    pair, gigabytes, peaks, drafter_first, one_process
):
    # Each process has its own view of the one GPU.
    target_view = FakeGpuMemory(gigabytes * GB)
    drafter_view = target_view if one_process else FakeGpuMemory(gigabytes * GB)
    models = [(pair.target, target_view, peaks[0]), (pair.drafter, drafter_view, peaks[1])]
    if drafter_first:
        models.reverse()
    try:
        pages = [fill(pair, *model) for model in models]
    except StartupError:
        assert gigabytes < 45
        assume(False)

    tensors = target_view.tensors if one_process else target_view.tensors + drafter_view.tensors
    buffers = sum(plan_memory(pair, model, has_float8=True).buffer_bytes for model in pair.checkpoints)
    used = tensors + buffers + 2 * sum(peaks) + 2 * memory._NON_TORCH_BYTES
    usable = 0.9 * gigabytes * GB
    assert used == pytest.approx(usable, abs=0.01 * GB)
    assert used <= usable
    if not any(peaks):
        assert max(pages) < 1.6 * min(pages)


def test_a_drafter_on_its_own_gpu_fills_that_gpu(resolve):
    resolved = resolve("8B", "dedicated", max_model_len=8192, kv_cache_memory_bytes=4 * GB)
    gpu = FakeGpuMemory()
    assert fill(resolved, resolved.target, FakeGpuMemory()) == 4 * GB // resolved.target.cache_spec.page_bytes
    fill(resolved, resolved.drafter, gpu)
    assert 70 * GB < gpu.tensors < 72 * GB


@pytest.mark.parametrize(
    ("placement", "targets"), [("shared", 16), ("dedicated", 16), ("inline", 1), ("auto", 1)]
)
def test_a_drafter_actor_has_room_for_several_targets(resolve, monkeypatch, placement, targets):
    monkeypatch.setattr(memory, "available_memory", lambda: 44 * GB)
    resolved = resolve("8B", placement, max_model_len=1600, max_num_seqs=2)
    pages = [fill(resolved, checkpoint, FakeGpuMemory()) for checkpoint in resolved.checkpoints]
    assert pages == [200, 200 * targets]
    with memory_budget_for(resolved, resolved.drafter, CPU) as budget:
        assert budget.usual_size == CacheSize(200, 2)
        assert budget.cache_size(None) == CacheSize(200 * targets, 2 * targets)

    monkeypatch.setattr(memory, "available_memory", lambda: 4 * GB)
    spec = resolved.drafter.cache_spec
    with memory_budget_for(resolved, resolved.drafter, CPU) as budget:
        assert budget.usual_size.pages == 200
        assert 200 <= budget.cache_size(None).pages < (4 * GB - spec.weight_bytes) / spec.page_bytes


def test_the_profile_run_is_as_large_as_any_pass_that_the_engine_runs(target, drafter, monkeypatch):
    class Measuring(CpuKernels):
        largest, fuse = np.zeros(4), None  # fused layers would not call `attend`

        def attend(self, queries, batch, *rest):
            self.largest = np.maximum(self.largest, [len(queries), *batch.page_tables.shape, 0])
            return super().attend(queries, batch, *rest)

        def sample(self, logits, *rest):
            self.largest = np.maximum(self.largest, [0, 0, 0, len(logits)])
            return super().sample(logits, *rest)

    def load(resolved, checkpoint, *_, **options):
        kernels = Measuring()
        runner = real_load(resolved, checkpoint, kernels, **options)
        profiled[kernels], kernels.largest = kernels.largest, np.zeros(4)
        return runner

    real_load = ModelRunner.load
    monkeypatch.setattr(ModelRunner, "load", load)
    profiled = {}
    monkeypatch.setattr(
        memory, "CpuMemoryBudget", lambda *model: GpuMemoryBudget(*model[:2], FakeGpuMemory())
    )
    monkeypatch.setattr(FakeGpuMemory, "peak", lambda gpu, work: work() or 0)
    speculative = SpeculativeSettings(model=drafter, num_speculative_tokens=5)
    limits = {"max_model_len": 100, "max_num_seqs": 4, "max_num_batched_tokens": 12}
    resolved = ResolvedConfig.resolve(EngineSettings(target, speculative_config=speculative, **limits))
    engine = Engine.load(resolved, load=load)
    for seed, length in enumerate([1, 2, 3, 60, 1, 40]):
        engine.add(Request([seed + 1] * length, 40, Sampling(1.0, 0, 1.0, seed), decision=Decision(5, "")))
    while engine.scheduler.depth:
        engine.step()
    assert len(profiled) == 2
    for kernels, (*batch, samples) in profiled.items():  # it also scores a whole prompt, which these do not
        assert [*kernels.largest[:3]] == batch and 0 < kernels.largest[3] <= samples


def test_weights_pass_through_ram_one_matrix_at_a_time(target):
    storages = []

    class CheckingKernels(ReferenceKernels):
        def pack(self, weight, scales=None):
            assert all(storage.expired() for storage in storages)
            storages.append(StorageWeakRef(weight.untyped_storage()))
            return super().pack(weight, scales)

    ResolvedConfig.resolve(EngineSettings(target)).target.load(CheckingKernels(CPU), TensorParallelGroup())
    assert len(storages) == 10


def test_a_gpu_that_is_partly_in_use(resolve):
    resolved = resolve("8B")
    gpu = FakeGpuMemory(others=40 * GB)
    fill(resolved, resolved.target, gpu)
    assert GB < gpu.free() < 2 * GB
    with pytest.raises(StartupError, match=r"20.00 GB is free. Set max_model_len.*Something else is using"):
        fill(resolved, resolved.target, FakeGpuMemory(others=60 * GB))


def test_too_small_a_gpu_is_refused_with_the_numbers_before_loading(resolve, monkeypatch):
    monkeypatch.setattr(memory, "GpuMemory", lambda device: FakeGpuMemory())
    resolved = resolve("70B")
    refusal = (
        r"141.18 GB for weights.*72.00 GB is free.*80.00 GB.*gpu_memory_utilization is 0.9.*tensor_parallel"
    )
    with pytest.raises(StartupError, match=refusal):
        cache_size_on_one_machine(resolved, 1, 0, CUDA)
    with pytest.raises(StartupError, match=refusal), memory_budget_for(resolved, resolved.target, CUDA):
        pytest.fail("It began to load.")
    assert cache_size_on_one_machine(resolve("70B", "auto", tensor_parallel_size=4), 1, 1, CUDA) is None


def test_running_out_while_loading_names_the_numbers(resolve, monkeypatch):
    monkeypatch.setattr(memory, "GpuMemory", lambda device: FakeGpuMemory(others=70 * GB))
    resolved = resolve("8B")
    with (
        pytest.raises(StartupError, match=r"need 16.13 GB, and 10.00 GB of the GPU's 80.00 GB was free"),
        memory_budget_for(resolved, resolved.target, CUDA),
    ):
        raise torch.OutOfMemoryError


@pytest.mark.parametrize("start", [Engine.load, load_ahead_drafter, load_standalone_drafter])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), torch.AcceleratorError("CUDA error: out of memory")]
)
def test_running_out_later_in_start_up_names_the_numbers(start, error, resolve, monkeypatch):
    monkeypatch.setattr(memory, "GpuMemory", lambda device: FakeGpuMemory(others=79 * GB))
    with pytest.raises(StartupError, match=r"1.00 GB of its 80.00 GB free.*gpu_memory_utilization"):
        start(resolve("8B", "dedicated"), load=Mock(side_effect=error))


def test_another_cuda_error_is_not_taken_for_running_out(resolve):
    error = torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    with pytest.raises(torch.AcceleratorError):
        Engine.load(resolve("8B"), load=Mock(side_effect=error))


def test_replicas_and_ranks_on_one_machine_share_its_ram(resolve, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 44 * GB)
    resolved = resolve("8B", "shared", max_model_len=2048, tensor_parallel_size=2)
    assert cache_size_on_one_machine(resolved, 1, 1, CPU) is None
    pages = cache_size_on_one_machine(resolved, 2, 1, CPU).pages
    target = resolved.target.cache_spec
    drafter = resolved.drafter.cache_spec
    caches = 2 * pages * (target.page_bytes + drafter.page_bytes)  # the one drafter caches for both
    assert 2 * target.weight_bytes + drafter.weight_bytes + caches == pytest.approx(41.3 * GB, abs=0.05 * GB)
    with pytest.raises(StartupError, match="does not fit in memory"):
        cache_size_on_one_machine(resolved, 3, 1, CPU)
