"""One step in flight, on a device that completes out of step with the host."""

import random
from dataclasses import replace

import pytest
import torch

from leadout import LLM, SamplingParams, StructuredOutputsParams
from leadout.engine.engine import Engine
from leadout.engine.request import Request, Sampling
from leadout.engine.worker import model_runner
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.gpu.device import Gpu
from leadout.policy.admission import Decision
from leadout.policy.costs import CostCurve
from tests.engine.test_methods import pair
from tests.engine_runs import run_all, transcript
from tests.late_stream import NoWaiting, late_device
from tests.passes import CPU, ranks

METHODS = [
    ("draft_model", "llama"),
    ("draft_model", "qwen3_5_text"),
    ("draft_model", "gemma4_small"),
    ("ngram", "mistral"),
    ("dflash", "qwen3_5"),
    ("eagle3", "mistral"),
    ("medusa", "llama"),
    ("mtp", "qwen3_5"),
    ("assistant", "gemma4"),
]
SMALL = {"max_model_len": 160, "max_num_batched_tokens": 24, "max_num_seqs": 4}
SHARED = random.Random(0).choices(range(1, 257), k=70)
# So hot that the shared noise decides many tokens, and a drafter with random weights is often right.
HOT = SamplingParams(temperature=5, seed=3, max_tokens=40, ignore_eos=True)
OPTIONS = [
    {},
    {},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"frequency_penalty": 1.5, "presence_penalty": -0.5, "min_p": 0.05, "logit_bias": {7: 9}},
    {"logprobs": 2, "prompt_logprobs": 1},
    {"stop_token_ids": list(range(0, 257, 9)), "min_tokens": 5},
    {"max_tokens": 1},
    {"max_tokens": 2},
]


@pytest.fixture(scope="module", params=METHODS, ids=" on ".join)
def models(request, tmp_path_factory):
    """An engine that waits for every pass, and one on a late device."""
    target, speculative = pair(*request.param, tmp_path_factory.mktemp("pair"))
    waiting = LLM(target, speculative_config=speculative, **SMALL)
    with late_device(graphs=True) as stream:
        late = LLM(target, speculative_config=speculative, **SMALL)
    return waiting, late, stream


def random_request(llm, chance):
    prompt = SHARED[: chance.randrange(71)] + chance.choices(range(1, 257), k=chance.randint(1, 30))
    params = replace(HOT, seed=chance.randrange(4), **chance.choice(OPTIONS))
    return llm._resolved.limits.build_request(prompt, params)


def assert_idle(engine):
    drafter = engine.speculator.drafter
    assert engine.pool.used == 0 and not engine._sequences
    assert not (drafter and drafter.pages and drafter.pages.pool.used)
    assert sorted(engine.scheduler._free_rows) == [0, 1, 2, 3]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_requests_that_come_end_are_cancelled_and_are_preempted_at_random(models, seed):
    waiting, late, stream = models
    engine = late._engine
    chance = random.Random(seed)
    stream.reseed(seed)
    requests = [random_request(late, chance) for _ in range(16)]
    expected = run_all(waiting._engine, requests)
    # Pages are held back, so that two long requests do not fit together.
    held_back = [engine.pool.allocator.allocate() for _ in range(engine.pool.size - 11)]
    preemptions = engine.scheduler.preemptions
    largest_block = late._resolved.settings.largest_block

    outputs = {}
    cancelled = set()
    cancelled_in_flight = 0
    coming = list(requests)
    while coming or engine.scheduler.depth:
        if coming and chance.random() < 0.3:
            request = coming.pop()
            outputs[request.id] = []
            engine.add(
                request.with_decision(
                    Decision(chance.randint(0, largest_block), "", revisable=chance.random() < 0.3)
                )
            )
        for request_id, output in engine.step().items():
            assert request_id not in cancelled
            assert not (outputs[request_id] and outputs[request_id][-1].finish_reason)
            outputs[request_id].append(output)
        if engine.scheduler.running and chance.random() < (0.02 if cancelled_in_flight else 0.2):
            sequence = chance.choice(engine.scheduler.running)
            cancelled_in_flight += sequence.num_in_flight > 0
            cancelled.add(sequence.request.id)
            engine.remove(sequence.request.id)

    for page in held_back:
        engine.pool.allocator.release(page)
    assert_idle(engine)
    assert cancelled_in_flight and engine.scheduler.preemptions > preemptions
    for request_id, its_outputs in outputs.items():
        tokens, prompt_logprobs = transcript(its_outputs)
        all_tokens, all_prompt_logprobs = transcript(expected[request_id])
        if request_id in cancelled:
            assert tokens == all_tokens[: len(tokens)]
        else:
            assert (tokens, prompt_logprobs) == (all_tokens, all_prompt_logprobs)
            assert its_outputs[-1].finish_reason == expected[request_id][-1].finish_reason


def test_the_drafter_proposes_what_it_does_when_the_host_waits(models):
    """Equal text cannot reveal a drafter whose cache has gone wrong, but equal steps can."""
    waiting, late, _ = models
    largest_block = late._resolved.settings.largest_block
    prompts = [SHARED[:3], SHARED + SHARED[::-1][:30], SHARED[:20] * 2]
    for number, prompt in enumerate(prompts):
        for block_size, penalty in (largest_block, 1.0), (2, 1.5):
            params = replace(HOT, repetition_penalty=penalty, cache_salt=f"{number} {block_size}")
            request = late._resolved.limits.build_request(prompt, params).with_decision(
                Decision(block_size, "")
            )
            steps = [
                [(output.tokens, output.drafted) for output in run_all(llm._engine, [request])[request.id]]
                for llm in (waiting, late)
            ]
            assert steps[0] == steps[1]


def test_the_next_step_is_launched_before_the_last_is_collected(models):
    _, late, stream = models
    engine = late._engine
    params = replace(HOT, repetition_penalty=1.2, logprobs=1)
    engine.add(late._resolved.limits.build_request([1, 2, 3], params).with_decision(Decision(2, "")))
    engine.step()
    for _ in range(8):
        waits = stream.num_waits
        assert engine.step() and engine._runner.num_steps_in_flight == 1
        assert stream.num_waits == waits + 1
    engine.remove(next(iter(engine._sequences)))


def test_a_grammar_among_other_requests(target, drafter):
    with late_device(1, graphs=True):
        late = LLM(target, speculative_config={"model": drafter}, **SMALL)
    waiting = LLM(target, **SMALL)
    guided = replace(HOT, temperature=1, structured_outputs=StructuredOutputsParams(regex="([a-f]{3}, ){4}"))
    prompts = [SHARED[:9], SHARED, SHARED[:2], SHARED[:50], SHARED[:1], SHARED[5:]]
    params = [HOT, guided, replace(HOT, max_tokens=80), HOT, guided, guided]
    expected = [reply.token_ids for reply in waiting.generate(prompts, params)]
    for block_size in 0, 3, None:
        replies = late.generate(prompts, [replace(one, block_size=block_size) for one in params])
        assert [reply.token_ids for reply in replies] == expected
    assert_idle(late._engine)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "family"), [("draft_model", "llama"), ("mtp", "qwen3_5")])
def test_over_two_ranks(kind, family, tmp_path):
    target, speculative = pair(kind, family, tmp_path)
    llm = LLM(target, speculative_config=speculative | {"placement": "inline"}, **SMALL)
    resolved = type(llm._resolved).resolve(replace(llm._resolved.settings, tensor_parallel_size=2))
    chance = random.Random(0)
    requests = [random_request(llm, chance) for _ in range(8)]
    with late_device(2) as stream, ranks(resolved) as (first_rank, _):
        engine = Engine.load(resolved, load=lambda *_: first_rank)
        plain = run_all(engine, requests)
        speculated = run_all(engine, [request.with_decision(Decision(3, "")) for request in requests])
    assert first_rank.stream is stream
    assert [transcript(outputs) for outputs in speculated.values()] == [
        transcript(outputs) for outputs in plain.values()
    ]
    assert any(len(output.tokens) > 1 for outputs in speculated.values() for output in outputs)


class StepKernelsOnly(Gpu):
    """Interprets the step kernels, whose results the host needs. The others leave their outputs at zero."""

    def empty(self, *shape, dtype=torch.float32):
        return super().empty(*shape, dtype=dtype).zero_()

    def launch(self, kernel, *grid):
        def launch(*arguments, **options):
            if ".gpu.step" in kernel.fn.__module__:
                with torch._C.DisableTorchFunction():  # the interpreter copies its arguments to the host
                    Gpu.launch(self, kernel, *grid)(*arguments, **options)

        return launch


@pytest.mark.skipif(torch.cuda.is_available(), reason="Triton's interpreter is off where there is a GPU")
@pytest.mark.parametrize(("kind", "family"), [METHODS[0], *METHODS[3:]])
def test_the_gpu_back_end_waits_once_a_step(kind, family, tmp_path, monkeypatch):
    target, speculative = pair(kind, family, tmp_path)
    kernels = GpuKernels(StepKernelsOnly(CPU, 90, 227 << 10, 4), torch.float16)
    monkeypatch.setattr(model_runner, "kernels_for", lambda *_: kernels)
    monkeypatch.setattr(CostCurve, "measure", lambda *_: CostCurve([1, 64], [1.0, 1.0]))
    with late_device() as stream:
        llm = LLM(target, speculative_config=speculative, dtype="float16", enforce_eager=True, **SMALL)
    run_oldest = stream._run_oldest
    monkeypatch.setattr(stream, "_run_oldest", lambda: run_without_waiting(run_oldest))

    engine = llm._engine
    options = replace(HOT, repetition_penalty=1.2, logprobs=1, min_p=0.1, min_tokens=30, logit_bias={1: 1})
    engine.add(llm._resolved.limits.build_request([0] * 3, options).with_decision(Decision(2, "")))
    engine.add(Request([0] * 4, 40, Sampling(1.0, 0, 1.0, 0), decision=Decision(2, "", revisable=True)))
    engine.step()
    stream.num_waits = 0
    outputs = [output for _ in range(3) for output in engine.step().values()]
    assert stream.num_waits == 3
    assert sum(output.drafted for output in outputs) >= 4


def run_without_waiting(work):
    with NoWaiting():
        work()
