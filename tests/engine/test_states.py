"""Models with sliding or recurrent layers give the same bits, however their state came to be."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.kv_cache.spec import CacheLayout, CacheSize
from leadout.engine.request import Request, Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.loading import load_standalone_drafter
from leadout.engine.spec.remote import DraftRequest
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.reference import ReferenceKernels
from leadout.policy.admission import Decision
from tests.families import save_family
from tests.late_stream import late_device
from tests.passes import CPU, load, logits_of, ranks

LIMITS = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 24}
TEXT = torch.randint(1, 257, [128], generator=torch.Generator().manual_seed(0)).tolist()
REQUESTS = [
    Request(TEXT[:length], 44, Sampling(1.0, 0, 1.0, length), logprobs=0, id=str(length))
    for length in (3, 70, 17, 48)
]


@pytest.fixture(scope="module", params=["qwen3_5_moe_text", "gemma4_small", "mistral"])
def resolved(request, tmp_path_factory):
    """Recurrent and full layers, sliding and full ones, or sliding ones alone."""
    target, drafter = (
        save_family(request.param, tmp_path_factory.mktemp("model"), blur=b) for b in (0, 0.03)
    )
    speculative = SpeculativeSettings(model=drafter, num_speculative_tokens=4)
    return ResolvedConfig.resolve(EngineSettings(target, speculative_config=speculative, **LIMITS))


@pytest.fixture(scope="module")
def expected(resolved):
    """Each request alone, with no drafter and no prefix cache."""
    engine = Engine.load(changed(resolved, enable_prefix_caching=False))
    return [text(*serve(engine, [request])) for request in REQUESTS]


def changed(resolved, **settings):
    return replace(resolved, settings=replace(resolved.settings, **settings))


def serve(engine, requests, block_size=0):
    steps = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request.with_decision(Decision(block_size, "")))
    while engine.scheduler.depth:
        for request_id, step in engine.step().items():
            steps[request_id].append(step)
    assert engine.pool.used == 0 and not (engine.speculator and engine.speculator.drafter.pages.pool.used)
    return [*steps.values()]


def text(steps):
    return [pair for step in steps for pair in zip(step.tokens, step.logprobs, strict=True)]


@pytest.mark.parametrize("on_a_late_device", [False, True])
def test_with_a_drafter_cold_and_after_a_prefix_hit(resolved, expected, on_a_late_device):
    with late_device(graphs=True) if on_a_late_device else nullcontext():
        engine = Engine.load(resolved)
    cold = serve(engine, REQUESTS, 4)
    assert [*map(text, cold)] == expected
    accepted = {len(step.tokens) - 1 for steps in cold for step in steps if step.drafted == 4}
    assert {0, 4} < accepted

    request = replace(REQUESTS[1], cache_salt="apart")
    (first,), (again,) = serve(engine, [request], 4), serve(engine, [request], 3)
    assert first[0].reused == 0 and again[0].reused >= 48
    assert text(first) == text(again) == expected[1]

    resumed = [token for token, _ in expected[1][:41]]
    next_turn = replace(request, prompt=request.prompt + resumed, max_tokens=3)
    (steps,) = serve(engine, [next_turn], 4)
    assert steps[0].reused >= 96 and text(steps) == expected[1][41:]


def test_when_the_cache_holds_only_one_long_request(resolved, expected, caplog):
    caplog.set_level("INFO", "leadout")
    plan = CacheLayout(resolved.settings, 128)
    for room in plan.min_size, CacheSize(10, 3):
        size = plan.bytes([resolved.target.cache_spec], room)
        engine = Engine.load(changed(resolved, kv_cache_memory_bytes=size))
        assert [*map(text, serve(engine, REQUESTS, 4))] == expected
    assert "state slots for 1 long requests at once, although max_num_seqs is 4" in caplog.text


def test_under_preemption(resolved, expected):
    engine = Engine.load(resolved, load=cramped)
    assert [*map(text, serve(engine, REQUESTS, 4))] == expected
    assert engine.scheduler.preemptions > 0


def cramped(resolved, checkpoint):
    runner, plan = ModelRunner.load(resolved, checkpoint), CacheLayout(resolved.settings, 128)
    return replace(runner, pool=plan.pool(runner.loaded.model.cache_shapes, CacheSize(9, 4), None, 0))


def test_after_a_failover_and_when_scoring_a_known_prompt(resolved, expected):
    engine, request = Engine.load(resolved), REQUESTS[1]
    tokens = [token for token, _ in expected[1]]
    for cut in (30, 1, 10, 43):
        assert text(*serve(engine, [replace(request, resumed=tokens[:cut])], 4)) == expected[1][cut:]
    (steps,) = serve(
        engine, [replace(request, prompt=request.prompt + tokens, max_tokens=1, prompt_logprobs=0)]
    )
    assert steps[0].prompt_logprobs[-44:] == [score for _, score in expected[1]]


def test_as_a_drafter_in_an_actor(resolved):
    model = load_standalone_drafter(resolved)
    one_more = replace(resolved.settings.speculative_config, num_speculative_tokens=5)
    fresh = load_standalone_drafter(
        changed(resolved, enable_prefix_caching=False, speculative_config=one_more)
    )
    tokens, sampling = TEXT[:40], Sampling(1.0, 0, 1.0, 5)
    for right in (4, 0, 5, 2, 5, 5, 1, 0):
        (draft,) = model.propose([DraftRequest("a", tokens, sampling, "", 4)])
        (longer,) = fresh.propose([DraftRequest("a", tokens, sampling, "", 5)])
        fresh.release("a")
        assert (draft.tokens, draft.confidences) == (longer.tokens[:4], longer.confidences[:4])
        tokens = tokens + longer.tokens[:right] + [1] * (right < 5)


def test_the_cache_takes_the_bytes_that_were_planned(resolved):
    plan, runner = (
        CacheLayout(resolved.settings, 128),
        ModelRunner.load(resolved, resolved.target, ReferenceKernels(CPU)),
    )
    held = sum(tensor.nbytes for layer in runner.loaded.storage for tensor in layer.tensors)
    assert held == plan.bytes([resolved.target.cache_spec], plan.max_size)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
def test_across_ranks(tmp_path, family):
    folder = save_family(family, tmp_path)
    with ranks(ResolvedConfig.resolve(EngineSettings(folder, tensor_parallel_size=2, **LIMITS))) as (
        runner,
        _,
    ):
        settings = EngineSettings(folder, **LIMITS)
        engine = Engine(settings, runner, InputBatch(runner.stream, settings, 128))
        assert_close(logits_of(runner), logits_of(load(folder)), atol=1e-3, rtol=0)
        (first,), (again,) = serve(engine, REQUESTS[1:2]), serve(engine, REQUESTS[1:2])
    assert again[0].reused >= 48 and text(first) == text(again)
