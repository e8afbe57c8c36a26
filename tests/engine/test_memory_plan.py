"""The memory plan, against what a replica really allocates on a GPU that computes nothing."""

from functools import partial

import pytest
import torch

from leadout.engine.engine import Engine
from leadout.engine.selftest.configs import REFERENCE_PAIR, SHALLOW_REFERENCE_PAIR, TINY_PAIRS
from leadout.engine.spec.loading import load_standalone_drafter
from leadout.engine.worker import memory_budget
from leadout.engine.worker.memory_plan import plan_memory
from leadout.errors import StartupError
from tests.kernels.recording import RecordingGpu
from tests.meta_gpu import H100_BYTES, MetaMemory, meta_process, resolve
from tests.scripted import Scripted

TINY = {"max_num_seqs": 16, "max_num_batched_tokens": 256}
# The lists that graphs take from the host, and the kernels' counters. The allowance for CUDA covers them.
TINY_UNPLANNED_BYTES = 64 << 10
SLOW = pytest.mark.slow


class SilentGpu(RecordingGpu):
    """Records nothing, since a record would keep its launch's tensors alive."""

    def launch(self, kernel, *grid):
        return lambda *arguments, **options: None


def measured(load, architecture=90, total=H100_BYTES):
    """Load something in a process of its own. Returns it, the process's memory and its stream."""
    memory = MetaMemory()
    memory.total = total
    with memory, meta_process(memory, SilentGpu(architecture=architecture)) as stream:
        return load(), memory, stream


def planned_bytes(resolved, checkpoints, runners, has_float8=True):
    """The bytes of some models' plans, and of their runners' caches."""
    storages = {id(layer): layer for runner in runners for layer in runner.loaded.storage}
    cache_bytes = sum(tensor.nbytes for layer in storages.values() for tensor in layer.tensors)
    plans = [plan_memory(resolved, model, has_float8) for model in checkpoints]
    return cache_bytes + sum(plan.weight_bytes + plan.buffer_bytes for plan in plans)


def runners_of(engine):
    draft_runner = getattr(engine.speculator.drafter, "runner", None)
    return [engine.target, draft_runner] if draft_runner else [engine.target]


@pytest.mark.parametrize("architecture", [90, pytest.param(80, marks=SLOW)])
@pytest.mark.parametrize("pair", TINY_PAIRS, ids=lambda pair: f"{pair.method} on {pair.name}")
def test_an_engine_holds_what_was_planned(pair, architecture, tmp_path):
    resolved = resolve(pair, tmp_path, **TINY)
    engine, memory, _ = measured(partial(Engine.load, resolved), architecture)
    planned = planned_bytes(resolved, resolved.checkpoints, runners_of(engine), architecture == 90)
    assert memory.held() == pytest.approx(planned, abs=TINY_UNPLANNED_BYTES)


@pytest.mark.parametrize(
    "pair",
    [pair for pair in TINY_PAIRS if pair.method in ("draft_model", "dflash", "eagle3")],
    ids=lambda pair: f"{pair.method} on {pair.name}",
)
def test_a_drafter_actor_and_its_target_each_hold_what_was_planned(pair, tmp_path):
    resolved = resolve(pair, tmp_path, "shared", **TINY)
    drafter, memory, _ = measured(partial(load_standalone_drafter, resolved))
    planned = planned_bytes(resolved, [resolved.drafter], [drafter.proposer.runner])
    assert memory.held() == pytest.approx(planned, abs=TINY_UNPLANNED_BYTES)

    engine, memory, _ = measured(partial(Engine.load, resolved, Scripted()))
    planned = planned_bytes(resolved, [resolved.target], [engine.target])
    assert memory.held() == pytest.approx(planned, abs=TINY_UNPLANNED_BYTES)


@pytest.mark.parametrize(
    "pair", [SHALLOW_REFERENCE_PAIR, pytest.param(REFERENCE_PAIR, marks=SLOW)], ids=["shallow", "whole"]
)
def test_the_reference_pair_keeps_within_gpu_memory_utilization(pair, tmp_path):
    resolved = resolve(pair, tmp_path)
    engine, memory, stream = measured(partial(Engine.load, resolved))
    held = memory.held()
    planned = planned_bytes(resolved, resolved.checkpoints, runners_of(engine))
    assert held == pytest.approx(planned, abs=10e6)

    profiled = sum(memory.peaks)
    for model, peak in zip(resolved.checkpoints, memory.peaks, strict=True):
        assert plan_memory(resolved, model, True).activation_bytes == pytest.approx(peak, rel=0.2)

    # The graphs share a pool, which must hold the largest one's tensors. That is the first of each kind.
    largest = {getattr(work.func, "__qualname__", work.args): work for work in reversed(stream.graphs)}
    with memory, torch.inference_mode():
        pool_bytes = max(memory.peak(work) for work in largest.values())
    assert pool_bytes <= profiled
    used = held + 2 * profiled + 2 * memory_budget._NON_TORCH_BYTES
    assert 0.89 * H100_BYTES < used <= 0.9 * H100_BYTES + 10e6


def test_a_gpu_that_is_too_small_for_the_buffers_is_refused_before_loading(tmp_path):
    resolved = resolve(SHALLOW_REFERENCE_PAIR, tmp_path)
    weight_bytes = sum(plan_memory(resolved, model, True).weight_bytes for model in resolved.checkpoints)
    refusal = r"GB for weights.*to work in.*gpu_memory_utilization is 0.9.*smaller max_num_seqs"
    with pytest.raises(StartupError, match=refusal):
        measured(partial(Engine.load, resolved), total=int(weight_bytes / 0.9) + 10**9)
