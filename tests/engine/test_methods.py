"""Every method, on every kind of target, through all that the engine does to a request."""

import logging
import random
from dataclasses import replace

import pytest
import torch

from leadout import LLM, SamplingParams
from leadout.deployments.drafter.draft_server import DraftServer
from leadout.deployments.target.draft_client import RemoteDrafter
from leadout.engine.engine import Engine
from leadout.engine.request import Sampling
from leadout.engine.spec.interface import Ask, Draft, Features
from leadout.engine.spec.loading import load_model_drafter
from leadout.policy.allocation import Pass
from leadout.policy.planner import Order
from tests.drafters import GUESSES, make_pair
from tests.families import edit_config, edit_tensors, save_family
from tests.serving import eventually

rng = random.Random(0)
SHARED = rng.choices(range(1, 257), k=70)
PROMPTS = [[9], SHARED[:50], SHARED + rng.choices(range(1, 257), k=90), [*SHARED, 3, 4]]
# So hot that the shared noise decides many tokens, and a drafter with random weights is often right.
HOT = SamplingParams(temperature=5, seed=3, max_tokens=30, ignore_eos=True)
SMALL = {"max_model_len": 192, "max_num_batched_tokens": 48}
FAMILIES = ["llama", "mistral", "qwen2", "qwen3_moe", "qwen3_5_moe", "gemma4_small", "gpt_oss_mxfp4"]
MATRIX = [
    *(
        (kind, family)
        for kind in ("dflash", "eagle3", "medusa", "draft_model", "ngram")
        for family in FAMILIES
    ),
    ("mtp", "qwen3_5_text"),
    ("mtp", "qwen3_5_moe"),
    ("assistant", "gemma4_moe"),
    ("assistant", "gemma4_small"),
]
READERS = [("dflash", "qwen3_5"), ("eagle3", "mistral"), ("medusa", "llama"), ("mtp", "qwen3_5")]
READERS.append(("assistant", "gemma4"))


def pair(kind, family, folder):
    if kind == "draft_model":
        drafter = save_family(family, folder / "drafter", blur=0.05)
        return save_family(family, folder / "target"), {"model": drafter, "num_speculative_tokens": GUESSES}
    if kind == "ngram":
        return save_family(family, folder), {"method": "ngram", "prompt_lookup_max": 1}
    return make_pair(kind, family, folder)[:2]


def tokens(replies):
    return [reply.token_ids for reply in replies]


@pytest.mark.parametrize(
    ("kind", "family"),
    [pytest.param(*each, marks=[pytest.mark.slow] * bool(at % 3)) for at, each in enumerate(MATRIX)],
)
def test_the_text_is_that_of_no_drafter(kind, family, tmp_path):
    target, speculative = pair(kind, family, tmp_path)
    plain = LLM(target, enable_prefix_caching=False, **SMALL)
    llm = LLM(target, speculative_config=speculative, **SMALL)
    for params in HOT, replace(HOT, temperature=0, repetition_penalty=1.2, max_tokens=40):
        expected = tokens(plain.generate(PROMPTS, params))
        for block_size in GUESSES, None:
            replies = llm.generate(PROMPTS, replace(params, block_size=block_size))
            assert tokens(replies) == expected
            if block_size and params is HOT:
                reports = [reply.speculation for reply in replies]
                assert sum(each.drafted for each in reports) > sum(each.accepted for each in reports)
                assert kind == "ngram" or sum(each.accepted for each in reports) > 0
    drafter = llm._engine.speculator.drafter
    assert llm._engine.pool.used == getattr(drafter, "pool", llm._engine.pool).used == 0


@pytest.fixture(scope="module", params=READERS, ids=lambda each: each[0])
def reader(request, tmp_path_factory):
    target, speculative = pair(*request.param, tmp_path_factory.mktemp("pair"))
    return LLM(target, speculative_config=speculative | {"copy_first": False}, **SMALL)


def spy(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda given: calls.append(given) or real(given))
    return calls


def test_company_changes_no_guess(reader):
    params = replace(HOT, block_size=GUESSES)
    alone = [reader.generate([each], replace(params, cache_salt=str(each)))[0] for each in PROMPTS]
    crowd = reader.generate(PROMPTS, [replace(params, cache_salt=f"crowd {each}") for each in PROMPTS])
    assert [each.speculation.accepted_per_position for each in crowd] == [
        each.speculation.accepted_per_position for each in alone
    ]


def test_bypass_captures_nothing_and_calls_no_drafter(reader, monkeypatch):
    passes = spy(monkeypatch, reader._engine._runner, "draw")
    asked = spy(monkeypatch, reader._engine.speculator.drafter, "propose")
    reader.generate(PROMPTS, replace(HOT, block_size=0))
    assert passes and not asked and not any(run.tapped for runs in passes for run in runs)


def test_after_a_long_bypass_it_resumes_from_a_window_and_the_target_reads_nothing_again(reader, monkeypatch):
    speculator, params = reader._engine.speculator, replace(HOT, max_tokens=180, cache_salt="pause")
    (plain,) = reader.generate([[1, 2]], replace(params, block_size=0, cache_salt="plain"))

    def plan(streams, *_):
        paused, probe = Order(), Order(1, probe=True, offset=6)
        return [
            probe if s.generated == 20 else paused if 9 < s.generated < 160 else Order(3) for s in streams
        ], 0

    monkeypatch.setattr(speculator._planner, "plan", plan)
    passes, asked = (
        spy(monkeypatch, reader._engine._runner, "draw"),
        spy(monkeypatch, speculator.drafter, "propose"),
    )
    (reply,) = reader.generate([[1, 2]], params)
    assert reply.token_ids == plain.token_ids
    assert max(len(run.tokens) for (run,) in passes) == 4
    sent, window = [len(ask.features.rows) for (ask,) in asked if ask.block_size], speculator._backlogs.window
    assert max(sent) == window and not any(ask.offset for (ask,) in asked)
    assert reply.speculation.drafted > 3 * (len(sent) - 3)


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_preemption_and_a_socket_change_no_guess(kind, tmp_path):
    target, speculative = pair(kind, "llama", tmp_path)
    llm, params = LLM(target, speculative_config=speculative, **SMALL), replace(HOT, block_size=GUESSES)
    inline = llm.generate(PROMPTS, params)

    drafter, remote = load_model_drafter(llm._resolved), RemoteDrafter()
    server = DraftServer(drafter, "127.0.0.1", overlap=True)
    remote.connect(server.address)
    llm._engine = Engine.load(llm._resolved, remote)
    assert llm.generate(PROMPTS, params) == inline
    eventually(lambda: drafter.pool.used == server.requests == 0)

    room = 12 * llm._resolved.target.cache_spec.page_bytes
    tight = LLM(target, speculative_config=speculative, kv_cache_memory_bytes=room, **SMALL)
    prompts, params = [[token] * 20 for token in range(1, 6)], replace(params, max_tokens=50)
    assert tokens(tight.generate(prompts, params)) == tokens(llm.generate(prompts, params))
    assert tight._engine.scheduler.preemptions


def test_a_drafter_whose_weights_are_not_numbers_changes_no_text(tmp_path):
    target, speculative = pair("dflash", "llama", tmp_path)
    edit_tensors(speculative["model"], lambda tensors: {name: t * torch.nan for name, t in tensors.items()})
    llm = LLM(target, speculative_config=speculative, **SMALL)
    replies = [tokens(llm.generate(PROMPTS, replace(HOT, block_size=size))) for size in (0, 2, None)]
    assert replies[0] == replies[1] == replies[2]


def test_an_unused_mtp_head_is_pointed_out(tmp_path, caplog):
    target, speculative = pair("mtp", "qwen3_5", tmp_path)
    with caplog.at_level(logging.WARNING):
        LLM(target, speculative_config=speculative, **SMALL)
        assert not caplog.messages
        LLM(target, **SMALL)
        edit_tensors(target, lambda tensors: {n: t for n, t in tensors.items() if not n.startswith("mtp.")})
        LLM(target, **SMALL)
    (advice,) = caplog.messages
    assert 'set speculative_config to {"method": "mtp"}' in advice


def positions_read(monkeypatch, llm):
    """Those of the features that reach the drafter, as it is asked."""
    asked = spy(monkeypatch, llm._engine.speculator.drafter, "propose")
    sent = (ask.features for asks in asked for ask in asks)
    return (at for each in sent for at in range(each.start, each.start + len(each.rows)))


@pytest.fixture(scope="module", params=["dflash", "eagle3"])
def cached_reader(request, tmp_path_factory):
    target, speculative = pair(request.param, "llama", tmp_path_factory.mktemp("pair"))
    return LLM(target, speculative_config=speculative, max_model_len=512, max_num_batched_tokens=150)


@pytest.mark.parametrize("length", [100, 140, 200, 400])
def test_an_admitted_prompt_is_read_whole_through_a_preemption_and_a_late_start(
    cached_reader, monkeypatch, length
):
    engine, prompt = cached_reader._engine, rng.choices(range(1, 257), k=length)
    params, read = replace(HOT, max_tokens=70, block_size=2), positions_read(monkeypatch, cached_reader)
    draft, schedule = engine.speculator._draft, engine.scheduler.schedule

    def preempting():
        for job in engine.scheduler.running:
            if job.generated == 1 and not engine.scheduler.preemptions:
                engine.pool.free(job.context)
                engine.scheduler.preemptions = 1
        return schedule()

    monkeypatch.setattr(engine.scheduler, "preemptions", 0)
    monkeypatch.setattr(engine.scheduler, "schedule", preempting)
    monkeypatch.setattr(
        engine.speculator,
        "_draft",
        lambda orders: draft({j: o for j, o in orders.items() if j.generated > 40}),
    )
    (reply,) = cached_reader.generate([prompt], params)
    read = [*read]
    assert read == [*range(len(read))] and len(read) >= (length + 69) // 16 * 16
    assert reply.speculation.drafted and engine.scheduler.preemptions


@pytest.mark.parametrize("fault", ["away", "late", "replaced"])
def test_a_drafter_that_misses_some_steps_is_sent_them_again(cached_reader, monkeypatch, fault):
    speculator, params = cached_reader._engine.speculator, replace(HOT, max_tokens=60, block_size=1)
    propose, guesses = speculator.drafter.propose, {}

    def faulty(asks):
        (ask,) = asks
        if ask.salt == fault and 20 < len(ask.tokens) < 40:
            if fault != "away":
                propose(asks)
            if fault == "replaced":
                speculator.drafter.release(ask.request_id)
                speculator.forget_what_was_read()
            return [Draft()]
        drafts = propose(asks)
        guesses.setdefault(len(ask.tokens) * ask.block_size, []).append(drafts[0].confidences)
        return drafts

    monkeypatch.setattr(speculator.drafter, "propose", faulty)
    for salt in f"not {fault}", fault:
        cached_reader.generate([[1, 2]], replace(params, cache_salt=salt))
    both = [each for length, each in guesses.items() if length >= 40 and len(each) == 2]
    assert len(both) > 5 and all(first == second for first, second in both)


def test_a_saturated_batch_captures_nothing(cached_reader, monkeypatch):
    monkeypatch.setattr(Pass, "saturated", True)
    passes = spy(monkeypatch, cached_reader._engine._runner, "draw")
    cached_reader.generate(PROMPTS, HOT)
    assert not any(run.tapped for runs in passes for run in runs)


def test_a_request_longer_than_the_drafters_context_gets_no_guesses(cached_reader):
    features = Features(0, torch.ones(600, 54))
    drafter, ask = (
        cached_reader._engine.speculator.drafter,
        Ask("long", [1] * 601, Sampling(0, 0, 1, 0), "", 2),
    )
    assert not drafter.propose([ask._replace(features=features)])[0].tokens
    drafter.release("long")


def test_eagle3_attends_no_further_than_it_was_trained_to(tmp_path):
    target, speculative, _ = make_pair("eagle3", "llama", tmp_path, original=True)
    edit_config(speculative["model"], max_position_embeddings=64)
    for context, window in (64, 0), (192, 64):
        llm = LLM(target, speculative_config=speculative, max_model_len=context)
        assert [shape.window for shape in llm._resolved.drafter.cache_spec.shapes] == [window]
    assert llm.generate(PROMPTS[2:], replace(HOT, block_size=2))[0].speculation.accepted
