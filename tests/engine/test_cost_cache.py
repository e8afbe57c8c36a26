"""A CPU's cost curve is kept for the next start, which only checks it."""

import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker import cost_cache, cpu_turns, profiling
from leadout.engine.worker.cost_cache import CostCache
from leadout.engine.worker.model_runner import ModelRunner
from leadout.policy.costs import CostCurve

SAMPLE = Path(__file__).parent / "samples" / "cost_curve.json"
CURVE = CostCurve([1, 8, 16, 32], [0.125, 0.175, 0.3, 0.6], per_attended=2e-6, per_kv_token=1.5e-5)


def machine(speed=1.0):
    return lambda tokens, cached: CURVE.seconds(tokens) / speed


@pytest.fixture
def cache(tmp_path):
    return CostCache(Path(shutil.copy(SAMPLE, tmp_path)))


def test_a_saved_curve_opens_whole(cache):
    assert cache.load_and_check(machine()) == CURVE
    cache.save(CURVE)
    assert json.loads(cache.path.read_text()) == json.loads(SAMPLE.read_text())


def test_a_busy_machine_keeps_the_curve_and_a_much_quicker_one_refutes_it(cache):
    assert cache.load_and_check(machine(speed=0.25)) == replace(CURVE, level=4.0)
    assert cache.load_and_check(machine(speed=1.25)).level == pytest.approx(0.8)
    assert cache.load_and_check(machine(speed=2)) is None


def test_one_disturbed_pass_does_not_move_the_curve(cache):
    def stalls_at_eight(tokens, cached):
        return 5.0 if tokens == 8 else CURVE.seconds(tokens)

    assert cache.load_and_check(stalls_at_eight) == CURVE


def test_a_curve_of_the_wrong_shape_is_refuted_even_on_a_busy_machine(cache):
    def slow_but_at_eight(tokens, cached):
        return CURVE.seconds(tokens) * (1 if tokens == 8 else 2)

    assert cache.load_and_check(slow_but_at_eight) is None


@pytest.mark.parametrize(
    "change",
    [
        {"format_version": 2},
        {"points": []},
        {"points": None},
        {"points": [[1, 0.0]]},
        {"points": [[1, float("nan")]]},
        {"points": [[1, 0.1], [8, 0.2], [4, 0.3]]},
        {"points": [[float("inf"), 0.1]]},
        {"per_attended": -1},
        {"per_kv_token": "slow"},
    ],
)
def test_a_file_that_holds_no_usable_curve_is_ignored(cache, change):
    cache.path.write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    assert cache.load_and_check(machine()) is None


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe\xfd", SAMPLE.read_bytes()[:40]])
def test_a_damaged_file_is_ignored(cache, content):
    cache.path.write_bytes(content)
    assert cache.load_and_check(machine()) is None


def test_a_cache_that_cannot_be_written_is_no_error():
    cache = CostCache(Path("/dev/null/costs.json"))
    cache.save(CURVE)
    assert cache.load_and_check(machine()) is None


def test_only_a_model_whose_passes_cost_the_same_shares_a_file(target, drafter, monkeypatch):
    def cache_of(model, device="cpu", **settings):
        resolved = ResolvedConfig.resolve(EngineSettings(model, **settings))
        return CostCache.for_model(resolved.target, resolved.settings, torch.device(device))

    assert cache_of(target) is None  # being tiny
    monkeypatch.setattr(cost_cache, "_LEAST_WEIGHT_BYTES", 0)
    assert cache_of(target, "cuda") is None
    usual = cache_of(target)
    assert usual == cache_of(target, kv_cache_memory_bytes=1 << 30)
    others = [cache_of(drafter), cache_of(target, quantization="int8"), cache_of(target, dtype="float32")]
    assert len({usual, *others}) == 4


def test_a_second_start_runs_only_a_warm_up_and_the_check(target, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cost_cache, "_LEAST_WEIGHT_BYTES", 0)
    monkeypatch.setattr(cost_cache, "_LEAST_PLAUSIBLE_RATIO", 0)  # so that no timing decides this test
    resolved = ResolvedConfig.resolve(EngineSettings(target))
    measured = ModelRunner.load(resolved, resolved.target).measure_costs()

    sizes = []
    monkeypatch.setattr(
        profiling, "run_made_up_pass", lambda _, shape, *args, **kwargs: sizes.append(shape.tokens)
    )
    checked = ModelRunner.load(resolved, resolved.target).measure_costs()
    assert sizes == [1, 1, 8, 16]
    assert replace(checked, level=1.0) == measured


def test_a_curve_that_was_timed_beside_a_load_is_not_saved(target, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cost_cache, "_LEAST_WEIGHT_BYTES", 0)
    monkeypatch.setattr(cpu_turns, "_LONGEST_WAIT_S", 0.01)
    resolved = ResolvedConfig.resolve(EngineSettings(target))
    runner = ModelRunner.load(resolved, resolved.target)
    with cpu_turns.loading_turn():
        runner.measure_costs()
    assert not runner.cost_cache.path.exists()


def test_timing_waits_for_every_load_but_not_for_ever(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    is_timing = threading.Event()

    def time_passes():
        with cpu_turns.timing_turn():
            is_timing.set()

    with cpu_turns.loading_turn():
        with cpu_turns.loading_turn():
            threading.Thread(target=time_passes).start()
        assert not is_timing.wait(0.2)
    assert is_timing.wait(30)

    is_timing.clear()
    monkeypatch.setattr(cpu_turns, "_LONGEST_WAIT_S", 0.01)
    with cpu_turns.loading_turn():
        time_passes()
    assert is_timing.is_set()
