"""How a cache is divided between pages and state slots, for published models and for any layers."""

import json
import re
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.spec import CacheLayout, CacheSize, CacheSpec
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker import memory_budget as memory
from leadout.engine.worker.cache_sizing import WORKING_BYTES, fit_cache_size
from leadout.engine.worker.memory_budget import (
    GpuMemoryBudget,
    memory_budget_for,
)
from leadout.errors import StartupError
from leadout.kernels.interface import DeltaShape
from leadout.models.interface import KVShape
from tests.fake_gpu import GB, FakeGpuMemory
from tests.passes import CPU
from tests.real_sizes import CONFIGS
from tests.tiny import FP8_LAYOUTS


def estimate(resolved):
    """The target's estimated cache size on an empty GPU of 80 GB."""
    return GpuMemoryBudget(resolved, resolved.target, FakeGpuMemory()).estimate()


@pytest.fixture(scope="module")
def published(target, tmp_path_factory):
    """Resolves a published model for a GPU, without its weights."""

    def resolve(name, fp8=False, **settings):
        folder = shutil.copytree(target, tmp_path_factory.mktemp("published") / name)
        config = dict(CONFIGS[name])
        if fp8:
            config["quantization_config"] = FP8_LAYOUTS["block"][0]
        (folder / "config.json").write_text(json.dumps(config))
        return ResolvedConfig.resolve(EngineSettings(str(folder), **settings).for_device("cuda"))

    return resolve


def layout_of(resolved):
    return CacheLayout(resolved.settings, resolved.target.max_model_len)


def cache_bytes(resolved, size):
    """The memory that the target's cache takes at this size."""
    return layout_of(resolved).bytes([resolved.target.cache_spec], size)


def test_recurrent_states_get_fewer_slots_than_max_num_seqs_rather_than_most_of_the_cache(published):
    resolved = published("Qwen3.6-27B", fp8=True, max_num_seqs=256)
    slot_bytes = cache_bytes(resolved, CacheSize(0, 2)) - cache_bytes(resolved, CacheSize(0, 1))
    state_bytes = 144 * 2**20
    # A slot comes with two snapshots, each with its convolution's inputs, and a log of 8 draft tokens.
    channels = 2 * 16 * 128 + 48 * 128
    assert slot_bytes == 3 * (state_bytes + 48 * 3 * channels * 4) + 48 * 8 * (channels + 2 * 48) * 4
    size = estimate(resolved)
    assert 32 < size.state_slots < 64
    assert size.pages * 16 >= 262_144
    assert 69.5 * GB < resolved.target.cache_spec.weight_bytes + cache_bytes(resolved, size) < 72 * GB


def test_sliding_layers_let_a_long_context_fit(published):
    resolved = published("gemma-4-31B", fp8=True)
    # With full attention in every layer, it would be 236 GB.
    assert cache_bytes(resolved, layout_of(resolved).min_size) == pytest.approx(23.3 * GB, rel=0.01)
    size = estimate(resolved)
    assert size.pages * 16 >= 262_144
    assert size.state_slots > 8

    with pytest.raises(StartupError, match=r"Set max_model_len to \d+") as refusal:
        estimate(published("gemma-4-31B"))
    advised = int(re.search(r"to (\d+) or", str(refusal.value))[1])
    assert estimate(published("gemma-4-31B", max_model_len=advised)).state_slots >= 4


@pytest.mark.parametrize("name", ["Qwen3.6-27B", "gpt-oss-20b"])
def test_a_long_context_on_a_cpu_leaves_state_slots_to_batch_with(published, monkeypatch, name):
    resolved = published(name)
    min_size = layout_of(resolved).min_size
    barely_enough = resolved.target.cache_spec.weight_bytes + WORKING_BYTES + cache_bytes(resolved, min_size)
    for free, state_slots in (200 * GB, 16), (barely_enough, 1):
        monkeypatch.setattr(memory, "available_memory", lambda free=free: free)
        with memory_budget_for(resolved, resolved.target, CPU) as budget:
            assert budget.cache_size(None) == CacheSize(min_size.pages, state_slots)


def test_the_documented_examples_batch_on_one_gpu(published):
    assert estimate(published("Qwen3.6-35B-A3B", fp8=True)).state_slots >= 4
    assert estimate(published("gemma-4-31B", max_model_len=16384)).state_slots >= 4


layer_shapes = st.lists(
    st.sampled_from([KVShape(2, 64), KVShape(4, 64, 128), DeltaShape(2, 4, 64, 64, 4)]), max_size=4
)


@given(
    shapes_by_model=st.lists(layer_shapes, min_size=1, max_size=2),
    max_model_len=st.integers(1, 9000),
    free=st.integers(0, 10**8),
    prefix_caching=st.booleans(),
)
def test_any_layers_get_a_cache_for_one_request_within_the_budget_or_are_refused(
    shapes_by_model, max_model_len, free, prefix_caching
):
    settings = EngineSettings("any", enable_prefix_caching=prefix_caching)
    layout = CacheLayout(settings, max_model_len)
    models = [CacheSpec(0, tuple(shapes), torch.float16) for shapes in shapes_by_model]
    if layout.bytes(models, layout.min_size) > free:
        with pytest.raises(StartupError, match="does not fit"):
            fit_cache_size(settings, layout.max_size, models, max_model_len, free, working_bytes=0)
        return
    size = fit_cache_size(settings, layout.max_size, models, max_model_len, free, working_bytes=0)
    assert layout.min_size.pages <= size.pages <= layout.max_size.pages
    assert layout.min_size.state_slots <= size.state_slots <= layout.max_size.state_slots
    assert layout.bytes(models, size) <= free
