"""A drafter on its own GPU, with real models: its branches draft what it would alone, and no text changes."""

import random
from contextlib import nullcontext
from dataclasses import replace

import pytest

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.kv_cache.spec import CacheLayout, CacheSize
from leadout.engine.request import Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.sampling_params import SamplingParams
from leadout.engine.spec.ahead.messages import AheadRequest, DraftRound
from leadout.engine.spec.ahead.rounds import ActiveRound
from leadout.engine.spec.loading import load_ahead_drafter, load_standalone_drafter
from leadout.engine.spec.remote import DraftRequest
from leadout.engine.worker.model_runner import ModelRunner
from leadout.policy.account import Account
from leadout.policy.admission import Decision
from leadout.policy.costs import CostCurve
from tests.ahead import LocalClient, without_timeouts
from tests.families import save_family
from tests.late_stream import late_device

BLOCK_SIZE = 4
LIMITS = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 24}
TEXT = random.Random(0).choices(range(1, 257), k=128)
SLOW = pytest.mark.slow


@pytest.fixture(scope="module", params=["qwen3_5_moe_text", pytest.param("gemma4_small", marks=SLOW)])
def resolved(request, tmp_path_factory):
    """Recurrent and full layers, or sliding and full ones."""
    target, drafter = (
        save_family(request.param, tmp_path_factory.mktemp("model"), blur=blur) for blur in (0, 0.03)
    )
    speculative = SpeculativeSettings(model=drafter, num_speculative_tokens=BLOCK_SIZE)
    return ResolvedConfig.resolve(EngineSettings(target, speculative_config=speculative, **LIMITS))


@pytest.fixture(scope="module")
def requests(resolved):
    """The longest ends at the context's end, and one has penalties, for which a branch needs its history."""
    return [
        resolved.limits.build_request(
            TEXT[:length],
            SamplingParams(
                temperature=length % 2,
                seed=length,
                max_tokens=30,
                ignore_eos=True,
                repetition_penalty=penalty,
            ),
        )
        for length, penalty in [(1, 1), (98, 1), (17, 1.5), (48, 1), (31, 1)]
    ]


@pytest.fixture(scope="module")
def expected(resolved, requests):
    settings = replace(resolved.settings, speculative_config=None)
    return text(serve(Engine.load(replace(resolved, settings=settings, drafter=None)), requests))


def as_on_a_gpu(pages=None):
    """Load a runner whose passes are priced as a GPU's are, so that branches and draft tokens are cheap."""

    def load(resolved, checkpoint):
        runner = ModelRunner.load(resolved, checkpoint)
        if pages:
            layout = CacheLayout(resolved.settings, 128)
            size = CacheSize(pages, runner.state_slots)
            runner = replace(runner, pool=layout.pool(runner.loaded.model.cache_shapes, size, None, 0))
        costs = CostCurve([1, 32, 64], [0.01, 0.01, 0.02])
        costs.observe = lambda *arguments: None
        runner.measure_costs = lambda: costs
        return runner

    return load


def serve(engine, requests, between_steps=lambda: None):
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.scheduler.depth:
        for request_id, output in engine.step().items():
            outputs[request_id].append(output)
        between_steps()
    assert engine.pool.used == 0
    return list(outputs.values())


def text(all_outputs):
    return [[token for output in outputs for token in output.tokens] for outputs in all_outputs]


def with_decision(requests, decision):
    return [request.with_decision(decision) for request in requests]


def drafting_alone(resolved, sampling, options):
    """A function that drafts a whole block after some tokens, with no branches."""
    alone = load_standalone_drafter(resolved)

    def draft(tokens):
        request = DraftRequest("a", tokens, sampling, "", BLOCK_SIZE, logits_options=options)
        (proposal,) = alone.propose([request])
        alone.release("a")
        return proposal.tokens

    return draft


def test_what_is_drafted_too_late_for_one_step_is_a_head_start_on_the_next(resolved, requests, monkeypatch):
    drafter = load_ahead_drafter(resolved, as_on_a_gpu())
    sampling = Sampling(1.0, 0, 1.0, 5)
    options = requests[2].logits_options
    draft_alone = drafting_alone(resolved, sampling, options)
    monkeypatch.setattr(ActiveRound, "wants_token", lambda active, ready_at: active.num_launched < 1)

    tokens = TEXT[:44]
    new_tokens = tokens
    block = []
    for round_id, expected_size in enumerate([1, 3, 2, 3]):  # a block and its tail must fit in BLOCK_SIZE
        request = AheadRequest("a", new_tokens, block, [0.9] * len(block), sampling, "", options)
        drafter.add("target", DraftRound(round_id, [request], BLOCK_SIZE))
        drafter._pause_s = 0.0  # so that there is time for a tail
        answers = []
        while drafter.has_work:
            answers += [answer.blocks for answer in drafter.step()]
        (blocks,) = [blocks for blocks in answers if blocks.is_final]
        assert sorted(blocks.sizes.tolist())[-2:] == [1, expected_size]

        new_tokens = block + draft_alone(tokens + block)[:1]
        tokens = tokens + new_tokens
        block = blocks.find(0, len(tokens), tokens[-1]).tokens
        assert block == draft_alone(tokens)[:expected_size]


@pytest.mark.parametrize("on_a_late_device", [False, True])
def test_every_branch_drafts_what_the_model_would_from_its_outcome(resolved, requests, on_a_late_device):
    with late_device(graphs=True) if on_a_late_device else nullcontext():
        drafter = load_ahead_drafter(resolved, as_on_a_gpu())
    sampling = Sampling(1.0, 0, 1.0, 5)
    options = requests[2].logits_options if on_a_late_device else None
    draft_alone = drafting_alone(resolved, sampling, options)

    tokens = TEXT[:44]
    num_sent = 0
    block = []
    accepted_counts = set()
    for round_id in range(4):
        request = AheadRequest("a", tokens[num_sent:], block, [0.7] * len(block), sampling, "", options)
        num_sent = len(tokens)
        drafter.add("target", DraftRound(round_id, [request], BLOCK_SIZE))
        answers = []
        while drafter.has_work:
            answers += [answer.blocks for answer in drafter.step()]
        assert [blocks.block_size for blocks in answers] == [1, 2, 3, 4]
        assert [blocks.is_final for blocks in answers] == [False, False, False, True]

        blocks = answers[-1]
        outcomes = [
            [*(tokens + block)[: length - 1], token]
            for length, token in zip(blocks.lengths.tolist(), blocks.last_tokens.tolist(), strict=True)
        ]
        assert len({*map(tuple, outcomes)}) == len(outcomes) > 4
        for outcome, drafted in list(zip(outcomes, blocks.tokens.tolist(), strict=True))[::3]:
            assert drafted == draft_alone(outcome)
            accepted_counts.add(len(outcome) - len(tokens) - 1)
        tokens = outcomes[round_id]
        block = blocks.tokens[round_id].tolist()
    assert len(accepted_counts) > 2
    drafter.release("target", "a")
    assert drafter.pages_used == drafter.num_requests == 0


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=SLOW) for seed in range(1, 4))])
@without_timeouts
def test_a_fixed_block_size_gets_the_very_blocks_of_an_inline_drafter(resolved, requests, seed):
    fixed = with_decision(requests[:1] + requests[2:], Decision(3, ""))
    client = LocalClient(load_ahead_drafter(resolved, as_on_a_gpu()), seed)

    def steps(engine):
        return [[(step.tokens, step.drafted) for step in outputs] for outputs in serve(engine, fixed)]

    # With a small token budget, an inline drafter may still be prefilling at a request's first decode.
    roomy = replace(resolved, settings=replace(resolved.settings, max_num_batched_tokens=256))
    assert steps(Engine.load(resolved, client)) == steps(Engine.load(roomy))
    assert {draft_round.is_verifying for draft_round in client.rounds} == {False, True}


def test_the_device_picks_the_blocks_while_a_step_is_in_flight(resolved, requests, expected, monkeypatch):
    # The prices are a GPU's and the clock is this CPU's, by which the account would rightly back off.
    monkeypatch.setattr(Account, "note_step", lambda *arguments: None)
    client = LocalClient(load_ahead_drafter(resolved, as_on_a_gpu()))
    with late_device(graphs=True):
        engine = Engine.load(resolved, client, as_on_a_gpu())
    in_flight = []
    planned = with_decision(requests, Decision(BLOCK_SIZE, "", revisable=True))
    outputs = serve(engine, planned, lambda: in_flight.append(engine._runner.num_steps_in_flight))
    assert text(outputs) == expected
    assert sum(in_flight) >= len(in_flight) - 2
    drafted = [step for steps in outputs for step in steps if step.drafted and not step.copied]
    assert sum(len(step.tokens) - 1 for step in drafted) > 25


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=SLOW) for seed in range(2, 8))])
def test_no_drafter_changes_the_text_however_late_dead_or_reordered(resolved, requests, expected, seed):
    """The target's cache is small enough to preempt, and at times the drafter's is too. One is cancelled."""
    rng = random.Random(seed)
    with late_device(seed, graphs=True) if seed % 2 else nullcontext():
        drafter = load_ahead_drafter(resolved, as_on_a_gpu(pages=rng.choice([None, 16])))
    client = LocalClient(drafter, seed)
    with late_device(seed, graphs=True) if seed % 3 != 1 else nullcontext():
        engine = Engine.load(resolved, client, as_on_a_gpu(pages=10))
    decisions = [Decision(BLOCK_SIZE, "", revisable=True)] * 3 + [Decision(2, ""), Decision(0, "")]
    mixed = [request.with_decision(rng.choice(decisions)) for request in requests]
    cancelled = replace(mixed[3], id="cancelled")

    def misbehave():
        if rng.random() < 0.03:
            client.disconnect()
        elif not client.is_connected and rng.random() < 0.3:
            client.is_connected = True
            engine.reset_drafter()
        client.is_frozen = rng.random() < 0.2
        client.is_backed_up = rng.random() < 0.1
        if rng.random() < 0.04:
            engine.remove("cancelled")

    cancelled_text, *texts = text(serve(engine, [cancelled, *mixed], misbehave))
    assert texts == expected
    assert cancelled_text == expected[3][: len(cancelled_text)]
    client.run()
    assert drafter.pages_used == drafter.num_requests == 0 and not drafter.has_work
    assert drafter._branches.num_free == drafter._branches.size
