"""The sizing of caches, on a card that is only numbers."""

import json
import re
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.kv_cache.spec import CacheLayout, CacheSize, CacheSpec
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.loading import load_model_drafter
from leadout.engine.worker import memory_budget as memory
from leadout.engine.worker.memory_budget import (
    GpuMemoryBudget,
    cache_size_on_one_machine,
    fit_cache_size,
    memory_budget_for,
)
from leadout.engine.worker.model_runner import ModelRunner
from leadout.errors import StartupError
from leadout.kernels.cpu import CpuKernels
from leadout.kernels.interface import DeltaShape
from leadout.kernels.reference import ReferenceKernels
from leadout.models.interface import KVShape
from leadout.policy.admission import Decision
from tests.passes import CPU
from tests.real_sizes import CONFIGS
from tests.tiny import FP8_LAYOUTS

GB, CUDA = 10**9, torch.device("cuda")
KEYS = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SIZES = {"1B": (2048, 8192, 16, 32, 8), "8B": (4096, 14336, 32, 32, 8), "70B": (8192, 28672, 80, 64, 8)}


@dataclass
class GpuMemory:
    total: int = 80 * GB
    others: int = 0  # bytes that other processes hold
    tensors: int = 0
    device: torch.device = CUDA

    def held(self):
        return self.tensors

    def free(self):
        return self.total - self.others - self.tensors

    def peak(self, work):
        return work()


@pytest.fixture(scope="module")
def resolve(target, tmp_path_factory):
    """Llama 3's configs, without their weights."""
    folders = {}
    for name, sizes in SIZES.items():
        folder = shutil.copytree(target, tmp_path_factory.mktemp("llama") / name)
        config = json.loads((folder / "config.json").read_text()) | dict(zip(KEYS, sizes, strict=True))
        config |= {"vocab_size": 128256, "head_dim": sizes[0] // sizes[3], "max_position_embeddings": 1 << 17}
        (folder / "config.json").write_text(json.dumps(config))
        folders[name] = str(folder)

    def resolve(name, placement=None, **settings):
        speculative = placement and SpeculativeSettings(model=folders["1B"], placement=placement)
        return ResolvedConfig.resolve(
            EngineSettings(folders[name], speculative_config=speculative, **settings)
        )

    return resolve


def sizes(footprint):
    return footprint.weight_bytes, footprint.page_bytes


def fill(resolved, checkpoint, card, peak=GB // 4):
    """Loads a model and its cache, and returns the pages."""
    budget, (weight_bytes, page_bytes) = (
        GpuMemoryBudget(resolved, checkpoint, card),
        sizes(checkpoint.rank_cache_spec),
    )
    budget.estimate()
    card.tensors += weight_bytes
    pages = budget.cache_size(lambda: peak).pages
    card.tensors += pages * page_bytes
    return pages


def test_footprints_match_the_published_sizes(resolve):
    assert sizes(resolve("8B").target.cache_spec) == (pytest.approx(2 * 8.03e9, rel=1e-3), 16 * 131072)
    assert sizes(resolve("70B", tensor_parallel_size=2).target.rank_cache_spec) == (
        pytest.approx(70.55e9, rel=1e-3),
        16 * 327680 / 2,
    )


def test_the_cache_takes_what_the_weights_and_the_largest_pass_leave(resolve):
    resolved, card = resolve("8B"), GpuMemory()
    pages = fill(resolved, resolved.target, card)
    assert 70 * GB < card.tensors < 0.9 * 80 * GB - GB // 2
    page_bytes = resolved.target.cache_spec.page_bytes
    fewer = fill(resolved, resolved.target, GpuMemory(), peak=5 * GB // 4)
    assert (pages - fewer) * page_bytes == pytest.approx(2 * GB, abs=page_bytes)
    halved = resolve("8B", kv_cache_dtype="fp8")
    assert fill(halved, halved.target, GpuMemory()) // 2 == pages


@pytest.fixture(scope="module")
def pair(resolve):
    return resolve("8B", "shared", max_model_len=2048, max_num_seqs=4096)


@given(st.integers(20, 180), st.tuples(*[st.integers(0, 2 * GB)] * 2), st.booleans(), st.booleans())
def test_a_target_and_its_drafter_keep_within_one_share_in_either_order(pair, size, peaks, swap, one_process):
    cards = [GpuMemory(size * GB)] * 2 if one_process else [GpuMemory(size * GB), GpuMemory(size * GB)]
    models = [*zip(pair.checkpoints, cards, peaks, strict=True)][:: -1 if swap else 1]
    try:
        pages = [fill(pair, *model) for model in models]
    except StartupError:
        assert size < 45
        assume(False)
    used = sum(card.tensors for card in cards[one_process:]) + 2 * sum(peaks) + 2 * memory._NON_TORCH_BYTES
    assert used == pytest.approx(0.9 * size * GB, abs=0.01 * GB) and used <= 0.9 * size * GB
    assert any(peaks) or max(pages) < 1.6 * min(pages)


def test_a_drafter_on_its_own_card_takes_that_cards_share(resolve):
    resolved, card = resolve("8B", "dedicated", max_model_len=8192, kv_cache_memory_bytes=4 * GB), GpuMemory()
    assert fill(resolved, resolved.target, GpuMemory()) == 4 * GB // resolved.target.cache_spec.page_bytes
    fill(resolved, resolved.drafter, card)
    assert 70 * GB < card.tensors < 72 * GB


@pytest.mark.parametrize(
    ("placement", "targets"), [("shared", 16), ("dedicated", 16), ("inline", 1), ("auto", 1)]
)
def test_a_drafter_actor_has_room_for_several_targets(resolve, monkeypatch, placement, targets):
    monkeypatch.setattr(memory, "available_memory", lambda: 44 * GB)
    resolved = resolve("8B", placement, max_model_len=1600, max_num_seqs=2)
    assert [fill(resolved, each, GpuMemory()) for each in resolved.checkpoints] == [200, 200 * targets]
    with memory_budget_for(resolved, resolved.drafter, CPU) as budget:
        assert (budget.usual_size, budget.cache_size(None)) == ((200, 2), (200 * targets, 2 * targets))
    monkeypatch.setattr(memory, "available_memory", lambda: 4 * GB)
    with memory_budget_for(resolved, resolved.drafter, CPU) as budget:
        weight_bytes, page_bytes = sizes(resolved.drafter.cache_spec)
        assert (
            budget.usual_size.pages
            == 200
            <= budget.cache_size(None).pages
            < (4 * GB - weight_bytes) / page_bytes
        )


def test_the_rehearsal_is_as_large_as_any_pass_that_the_engine_runs(target, drafter, monkeypatch):
    class Measuring(CpuKernels):
        largest, fuse = np.zeros(4), None  # fused layers would not call `attend`

        def attend(self, queries, batch, *rest):
            self.largest = np.maximum(self.largest, [len(queries), *batch.page_tables.shape, 0])
            return super().attend(queries, batch, *rest)

        def sample(self, logits, *rest):
            self.largest = np.maximum(self.largest, [0, 0, 0, len(logits)])
            return super().sample(logits, *rest)

    def load(resolved, checkpoint):
        runner = ModelRunner.load(resolved, checkpoint, kernels := Measuring())
        rehearsed[kernels], kernels.largest = kernels.largest, np.zeros(4)
        return runner

    rehearsed = {}
    monkeypatch.setattr(memory, "CpuMemoryBudget", lambda *model: GpuMemoryBudget(*model[:2], GpuMemory()))
    monkeypatch.setattr(GpuMemory, "peak", lambda card, work: work() or 0)
    speculative = SpeculativeSettings(model=drafter, num_speculative_tokens=5)
    limits = {"max_model_len": 100, "max_num_seqs": 4, "max_num_batched_tokens": 12}
    resolved = ResolvedConfig.resolve(EngineSettings(target, speculative_config=speculative, **limits))
    engine = Engine.load(resolved, load_model_drafter(resolved, load), load)
    for seed, length in enumerate([1, 2, 3, 60, 1, 40]):
        engine.add(Request([seed + 1] * length, 40, Sampling(1.0, 0, 1.0, seed), decision=Decision(5, "")))
    while engine.scheduler.depth:
        engine.step()
    for kernels, (*batch, draws) in rehearsed.items():  # it also scores a whole prompt, which these do not
        assert [*kernels.largest[:3]] == batch and 0 < kernels.largest[3] <= draws


def test_weights_pass_through_ram_one_matrix_at_a_time(target):
    class Forgetful(ReferenceKernels):
        def pack(self, weight, scales=None):
            assert all(each.expired() for each in seen)
            seen.append(StorageWeakRef(weight.untyped_storage()))
            return super().pack(weight, scales)

    seen = []
    ResolvedConfig.resolve(EngineSettings(target)).target.load(Forgetful(CPU), TensorParallelGroup())
    assert len(seen) == 10


def test_a_card_that_is_partly_in_use(resolve):
    resolved, card = resolve("8B"), GpuMemory(others=40 * GB)
    fill(resolved, resolved.target, card)
    assert GB < card.free() < 2 * GB
    with pytest.raises(StartupError, match=r"20.00 GB is free. Set max_model_len.*Something else is using"):
        fill(resolved, resolved.target, GpuMemory(others=60 * GB))


def test_too_small_a_card_is_refused_with_the_numbers_before_loading(resolve, monkeypatch):
    monkeypatch.setattr(memory, "GpuMemory", lambda device: GpuMemory())
    resolved = resolve("70B")
    refusal = (
        r"141.11 GB for weights.*72.00 GB is free.*80.00 GB.*gpu_memory_utilization is 0.9.*tensor_parallel"
    )
    with pytest.raises(StartupError, match=refusal):
        cache_size_on_one_machine(resolved, 1, 0, CUDA)
    with pytest.raises(StartupError, match=refusal), memory_budget_for(resolved, resolved.target, CUDA):
        pytest.fail("It began to load.")
    assert cache_size_on_one_machine(resolve("70B", "auto", tensor_parallel_size=4), 1, 1, CUDA) is None


def test_running_out_while_loading_names_the_numbers(resolve, monkeypatch):
    monkeypatch.setattr(memory, "GpuMemory", lambda device: GpuMemory(others=70 * GB))
    resolved = resolve("8B")
    with (
        pytest.raises(StartupError, match=r"need 16.06 GB, and 10.00 GB of the GPU's 80.00 GB was free"),
        memory_budget_for(resolved, resolved.target, CUDA),
    ):
        raise torch.OutOfMemoryError


def test_replicas_and_ranks_on_one_machine_share_its_ram(resolve, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 44 * GB)
    resolved = resolve("8B", "shared", max_model_len=2048, tensor_parallel_size=2)
    assert cache_size_on_one_machine(resolved, 1, 1, CPU) is None
    pages = cache_size_on_one_machine(resolved, 2, 1, CPU).pages
    target, drafter = resolved.target.cache_spec, resolved.drafter.cache_spec
    caches = 2 * pages * (target.page_bytes + drafter.page_bytes)  # the one drafter caches for both
    assert 2 * target.weight_bytes + drafter.weight_bytes + caches == pytest.approx(41.3 * GB, abs=0.05 * GB)
    with pytest.raises(StartupError, match="does not fit in memory"):
        cache_size_on_one_machine(resolved, 3, 1, CPU)


@pytest.fixture(scope="module")
def published(target, tmp_path_factory):
    def resolve(name, fp8=False, **settings):
        folder = shutil.copytree(target, tmp_path_factory.mktemp("published") / name)
        config = CONFIGS[name] | ({"quantization_config": FP8_LAYOUTS["block"][0]} if fp8 else {})
        (folder / "config.json").write_text(json.dumps(config))
        resolved = ResolvedConfig.resolve(EngineSettings(str(folder), **settings).for_device("cuda"))
        return (
            resolved,
            CacheLayout(resolved.settings, resolved.target.max_model_len),
            [resolved.target.cache_spec],
        )

    return resolve


def test_recurrent_states_get_fewer_seats_than_requests_rather_than_most_of_the_cache(published):
    resolved, plan, models = published("Qwen3.6-27B", fp8=True, max_num_seqs=256)
    seat = plan.bytes(models, CacheSize(0, 2)) - plan.bytes(models, CacheSize(0, 1))
    assert 3 * 144 * 2**20 < seat < 3.2 * 144 * 2**20  # with two snapshots
    room = GpuMemoryBudget(resolved, resolved.target, GpuMemory()).estimate()
    assert 32 < room.state_slots < 64 and room.pages * 16 >= 262_144
    assert 70 * GB < models[0].weight_bytes + plan.bytes(models, room) < 72 * GB


def test_sliding_layers_let_a_long_context_fit(published):
    resolved, plan, models = published("gemma-4-31B", fp8=True)
    assert plan.bytes(models, plan.min_size) == pytest.approx(23.3 * GB, rel=0.01)  # 236 if all were full
    room = GpuMemoryBudget(resolved, resolved.target, GpuMemory()).estimate()
    assert room.pages * 16 >= 262_144 and room.state_slots > 8

    resolved, *_ = published("gemma-4-31B")
    with pytest.raises(StartupError, match=r"Set max_model_len to \d+") as refusal:
        GpuMemoryBudget(resolved, resolved.target, GpuMemory()).estimate()
    resolved, *_ = published(
        "gemma-4-31B", max_model_len=int(re.findall(r"to (\d+) or", str(refusal.value))[0])
    )
    assert GpuMemoryBudget(resolved, resolved.target, GpuMemory()).estimate().state_slots >= 4


@pytest.mark.parametrize("name", ["Qwen3.6-27B", "gpt-oss-20b"])
def test_a_long_context_on_a_cpu_leaves_seats_to_batch_with(published, monkeypatch, name):
    resolved, plan, models = published(name)
    scarce = models[0].weight_bytes + memory.WORKING_BYTES + plan.bytes(models, plan.min_size)
    for free, seats in (200 * GB, 16), (scarce, 1):
        monkeypatch.setattr(memory, "available_memory", lambda free=free: free)
        with memory_budget_for(resolved, resolved.target, CPU) as budget:
            assert budget.cache_size(None) == (plan.min_size.pages, seats)


def test_the_documented_examples_batch_on_one_card(published):
    for name, settings in ("Qwen3.6-35B-A3B", {"fp8": True}), ("gemma-4-31B", {"max_model_len": 16384}):
        resolved, *_ = published(name, **settings)
        assert GpuMemoryBudget(resolved, resolved.target, GpuMemory()).estimate().state_slots >= 4


layers = st.lists(
    st.sampled_from([KVShape(2, 64), KVShape(4, 64, 128), DeltaShape(2, 4, 64, 64, 4)]), max_size=4
)


@given(st.lists(layers, min_size=1, max_size=2), st.integers(1, 9000), st.integers(0, 10**8), st.booleans())
def test_any_layers_get_room_for_one_request_within_the_budget_or_are_refused(shapes, context, free, reuse):
    plan = CacheLayout(settings := EngineSettings("any", enable_prefix_caching=reuse), context)
    models = [CacheSpec(0, tuple(each), torch.float16) for each in shapes]
    if plan.bytes(models, plan.min_size) > free:
        with pytest.raises(StartupError, match="does not fit"):
            fit_cache_size(settings, plan.max_size, models, context, free, working_bytes=0)
        return
    room = fit_cache_size(settings, plan.max_size, models, context, free, working_bytes=0)
    assert all(
        least <= size <= most for least, size, most in zip(plan.min_size, room, plan.max_size, strict=True)
    )
    assert plan.bytes(models, room) <= free
