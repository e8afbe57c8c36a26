"""Every method, on every kind of target, through all that the engine does to a request."""

import logging
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from leadout import LLM, SamplingParams
from leadout.deployments.drafter.draft_server import DraftServer
from leadout.deployments.target.draft_client import SocketDraftClient
from leadout.engine.engine import Engine
from leadout.engine.request import Sampling
from leadout.engine.spec import block_sizes
from leadout.engine.spec.loading import load_standalone_drafter
from leadout.engine.spec.remote import Draft, DraftRequest
from leadout.policy.account import Account
from leadout.policy.allocation import StepModel
from leadout.policy.planner import DraftPlan
from tests.drafters import BLOCK_SIZE, make_pair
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
    ("dflash2", "qwen3_5_moe"),
    ("dspark", "qwen3_moe"),
]
READERS = [("dflash", "qwen3_5"), ("eagle3", "mistral"), ("medusa", "llama"), ("mtp", "qwen3_5")]
READERS += [("assistant", "gemma4"), ("dflash2", "llama"), ("dspark", "qwen3")]


def pair(kind, family, folder):
    if kind == "draft_model":
        drafter = save_family(family, folder / "drafter", blur=0.05)
        return save_family(family, folder / "target"), {
            "model": drafter,
            "num_speculative_tokens": BLOCK_SIZE,
        }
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
        for block_size in BLOCK_SIZE, None:
            replies = llm.generate(PROMPTS, replace(params, block_size=block_size))
            assert tokens(replies) == expected
            if block_size and params is HOT:
                reports = [reply.speculation for reply in replies]
                assert sum(each.drafted for each in reports) > sum(each.accepted for each in reports)
                assert kind == "ngram" or sum(each.accepted for each in reports) > 0
    drafter = llm._engine.speculator.drafter
    assert llm._engine.pool.used == 0
    assert not (drafter and drafter.pages and drafter.pages.pool.used)


@pytest.fixture(scope="module", params=READERS, ids=lambda each: each[0])
def reader(request, tmp_path_factory):
    target, speculative = pair(*request.param, tmp_path_factory.mktemp("pair"))
    return LLM(target, speculative_config=speculative | {"copy_first": False}, **SMALL)


def watch_steps(monkeypatch, llm):
    """The plans of the steps that are launched from now on."""
    plans = []
    launch = llm._engine._runner.launch
    monkeypatch.setattr(llm._engine._runner, "launch", lambda plan: (plans.append(plan), launch(plan)))
    return plans


def watch_drafter(monkeypatch, llm):
    """The requests that the drafter is given from now on."""
    requests = []
    drafter = llm._engine.speculator.drafter
    submit = drafter.submit
    monkeypatch.setattr(drafter, "submit", lambda batch: (requests.extend(batch), submit(batch)))
    return requests


def captures_hidden_states(plans):
    return any(scheduled.captures_hidden_states for plan in plans for scheduled in plan.scheduled)


def test_company_changes_no_draft(reader):
    params = replace(HOT, block_size=BLOCK_SIZE)
    alone = [reader.generate([each], replace(params, cache_salt=str(each)))[0] for each in PROMPTS]
    crowd = reader.generate(PROMPTS, [replace(params, cache_salt=f"crowd {each}") for each in PROMPTS])
    assert [each.speculation.accepted_per_position for each in crowd] == [
        each.speculation.accepted_per_position for each in alone
    ]


def test_bypass_captures_nothing_and_calls_no_drafter(reader, monkeypatch):
    plans = watch_steps(monkeypatch, reader)
    requests = watch_drafter(monkeypatch, reader)
    reader.generate(PROMPTS, replace(HOT, block_size=0))
    assert plans and not requests and not captures_hidden_states(plans)


def test_after_a_long_bypass_it_resumes_from_a_window_and_the_target_prefills_nothing_again(
    reader, monkeypatch
):
    speculator = reader._engine.speculator
    params = replace(HOT, max_tokens=180, cache_salt="pause")
    (plain,) = reader.generate([[1, 2]], replace(params, block_size=0, cache_salt="plain"))

    def plan(views, *_, may_probe):
        (view,) = views
        size = 0 if 9 < view.generated < 160 else min(3, view.draft_limit)
        return DraftPlan([size], [0], {}, 0 if view.generated == 20 else None, 0.0)

    monkeypatch.setattr(speculator.planner, "plan", plan)
    monkeypatch.setattr(StepModel, "saturated", False)
    # The script above is to decide every step, however the real clock runs.
    monkeypatch.setattr(speculator.stats, "account", Account())
    monkeypatch.setattr(Account, "note_step", lambda *_: None)
    monkeypatch.setattr(block_sizes, "_STEPS_PER_CHOICE", 1)
    monkeypatch.setattr(block_sizes, "_STEPS_PER_EMPTY_CHOICE", 1)
    plans = watch_steps(monkeypatch, reader)
    requests = watch_drafter(monkeypatch, reader)
    (reply,) = reader.generate([[1, 2]], params)
    assert reply.token_ids == plain.token_ids
    assert max(plan.scheduled[0].num_tokens + plan.scheduled[0].num_draft_tokens for plan in plans) == 4
    sent = [request.end - request.start for request in requests if request.block_size]
    assert max(sent) == speculator.hidden_states.window and not any(
        request.skips_prefix for request in requests
    )
    assert reply.speculation.drafted > 3 * (len(sent) - 3)


@pytest.mark.parametrize("kind", ["dflash", "eagle3"])
def test_preemption_and_a_socket_change_no_draft(kind, tmp_path):
    target, speculative = pair(kind, "llama", tmp_path)
    llm, params = LLM(target, speculative_config=speculative, **SMALL), replace(HOT, block_size=BLOCK_SIZE)
    inline = llm.generate(PROMPTS, params)

    drafter, remote = load_standalone_drafter(llm._resolved), SocketDraftClient()
    server = DraftServer(drafter, "127.0.0.1")
    remote.connect(server.address)
    llm._engine = Engine.load(llm._resolved, remote)
    assert llm.generate(PROMPTS, params) == inline
    eventually(lambda: drafter.pages.pool.used == server.requests == 0)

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


@pytest.fixture(scope="module", params=["dflash", "eagle3"])
def cached_reader(request, tmp_path_factory):
    target, speculative = pair(request.param, "llama", tmp_path_factory.mktemp("pair"))
    return LLM(target, speculative_config=speculative, max_model_len=512, max_num_batched_tokens=150)


@pytest.mark.parametrize("length", [100, 140, 200, 400])
def test_an_admitted_prompt_is_prefilled_whole_through_a_preemption_and_a_late_start(
    cached_reader, monkeypatch, length
):
    engine = cached_reader._engine
    scheduler = engine.scheduler
    sizer = engine.speculator.sizer
    schedule, ask_drafter = scheduler.schedule, sizer._ask_drafter

    def preempting(in_flight):
        if not scheduler.preemptions and scheduler.running and scheduler.running[0].num_generated == 1:
            scheduler._preempt(scheduler.running[0])
        return schedule(in_flight)

    def asking_late(scheduled, size):
        ask_drafter(scheduled, size if scheduled.sequence.num_generated > 40 else 0)
        draft = scheduled.sequence.draft
        if draft.cache:
            gaps.append(draft.position_offset - engine.speculator.drafter.pages.token_offset)

    gaps = []
    monkeypatch.setattr(scheduler, "preemptions", 0)
    monkeypatch.setattr(scheduler, "schedule", preempting)
    monkeypatch.setattr(sizer, "_ask_drafter", asking_late)
    requests = watch_drafter(monkeypatch, cached_reader)
    prompt = rng.choices(range(1, 257), k=length)
    (reply,) = cached_reader.generate([prompt], replace(HOT, max_tokens=70, block_size=2))
    prefilled = {position for request in requests for position in range(request.start, request.end)}
    assert prefilled == set(range(len(prefilled))) and len(prefilled) >= (length + 69) // 16 * 16
    assert gaps and not any(gaps)
    assert reply.speculation.drafted and scheduler.preemptions


@pytest.fixture(scope="module")
def remote_reader(cached_reader):
    """The same pair, with the drafter as a Drafter actor runs it."""
    drafter = load_standalone_drafter(cached_reader._resolved)
    return Engine.load(cached_reader._resolved, drafter), drafter


@pytest.mark.parametrize("fault", ["away", "late", "replaced"])
def test_a_drafter_that_misses_some_steps_is_sent_them_again(
    cached_reader, remote_reader, monkeypatch, fault
):
    engine, drafter = remote_reader
    propose = drafter.propose
    confidences = {}

    def faulty(requests):
        (request,) = requests
        if request.cache_salt == fault and 20 < len(request.tokens) < 40:
            if fault != "away":
                propose(requests)
            if fault == "replaced":
                drafter.release(request.request_id)
                engine.reset_drafter()
            return [Draft([], [])]
        drafts = propose(requests)
        confidences.setdefault(len(request.tokens) * request.block_size, []).append(drafts[0].confidences)
        return drafts

    monkeypatch.setattr(drafter, "propose", faulty)
    monkeypatch.setattr(cached_reader, "_engine", engine)
    for salt in f"not {fault}", fault:
        cached_reader.generate([[1, 2]], replace(HOT, max_tokens=60, block_size=1, cache_salt=salt))
    both = [pair for length, pair in confidences.items() if length >= 40 and len(pair) == 2]
    assert len(both) > 5 and all(first == second for first, second in both)


def test_a_saturated_batch_captures_nothing(cached_reader, monkeypatch):
    monkeypatch.setattr(StepModel, "saturated", True)
    plans = watch_steps(monkeypatch, cached_reader)
    cached_reader.generate(PROMPTS, HOT)
    assert plans and not captures_hidden_states(plans)


def test_a_request_longer_than_the_drafters_context_gets_no_draft(remote_reader):
    _, drafter = remote_reader
    hidden_states = np.ones((128, 54), np.float32)
    request = DraftRequest(
        "long", [1] * 601, Sampling(0, 0, 1, 0), "", 2, start=472, end=600, hidden_states=hidden_states
    )
    assert not drafter.propose([request])[0].tokens
    drafter.release("long")


def test_eagle3_attends_no_further_than_it_was_trained_to(tmp_path):
    target, speculative, _ = make_pair("eagle3", "llama", tmp_path, original=True)
    edit_config(speculative["model"], max_position_embeddings=64)
    for context, window in (64, 0), (192, 64):
        llm = LLM(target, speculative_config=speculative, max_model_len=context)
        assert [shape.window for shape in llm._resolved.drafter.cache_spec.shapes] == [window]
    assert llm.generate(PROMPTS[2:], replace(HOT, block_size=2))[0].speculation.accepted
