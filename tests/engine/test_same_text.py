"""Whatever the drafter, block size, company, cache or preemption, a seed gives the same tokens."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout import LLM, SamplingParams
from tests.tiny import random_llama, save

rng = random.Random(0)
SHARED = rng.choices(range(1, 257), k=40)
PROMPTS = [SHARED[: rng.randrange(41)] + rng.choices(range(1, 257), k=size) for size in (1, 2, 9, 16, 30, 50)]
PROMPTS.append([5, 6, 7] * 8)
GREEDY = SamplingParams(temperature=0, max_tokens=60)
SEEDED = SamplingParams(temperature=0.8, top_k=50, top_p=0.95, seed=11, max_tokens=60)
both_kinds = pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "seeded"])


def tokens(replies):
    return [reply.token_ids for reply in replies]


@pytest.fixture(scope="module")
def plain(target):
    """Each prompt alone, with no drafter and no prefix cache."""
    llm = LLM(target, enable_prefix_caching=False)
    return lambda prompts, params: [llm.generate([prompt], params, progress=False)[0] for prompt in prompts]


@pytest.fixture(scope="module")
def llm(target, drafter):
    return LLM(target, speculative_config={"model": drafter}, max_num_batched_tokens=24)


@both_kinds
@pytest.mark.parametrize("block_size", [*range(9), None])
def test_block_sizes_alone_in_a_crowd_cold_and_warm(plain, llm, params, block_size):
    expected = tokens(plain(PROMPTS, params))
    params = replace(params, block_size=block_size, cache_salt=f"{block_size} {params.seed}")
    (alone,) = llm.generate(PROMPTS[-2:-1], params)
    assert alone.token_ids == expected[-2]
    assert alone.cached_tokens == 0
    crowd = llm.generate(PROMPTS, params)
    assert tokens(crowd) == expected
    assert crowd[-2].cached_tokens == (len(PROMPTS[-2]) - 1) // 16 * 16
    for reply in crowd:
        assert len(reply.token_ids) == 1 + reply.speculation.steps + reply.speculation.accepted
    if block_size is not None:
        accepted, drafted = (
            sum(getattr(r.speculation, key) for r in crowd) for key in ("accepted", "drafted")
        )
        assert 0 < accepted < drafted if block_size else drafted == 0
        assert max(len(reply.speculation.drafted_per_position) for reply in crowd) == block_size


@settings(max_examples=25)
@given(st.data())
def test_any_mix_of_requests_in_one_batch(plain, llm, data):
    params = st.builds(
        SamplingParams,
        temperature=st.sampled_from([0, 0.5, 1.3]),
        seed=st.integers(0, 9),
        max_tokens=st.integers(1, 40),
        block_size=st.none() | st.integers(0, 8),
        stop=st.none() | st.sampled_from("abcdefgh"),
    )
    batch = data.draw(st.lists(st.tuples(st.sampled_from(PROMPTS), params), min_size=1, max_size=6))
    for reply, (prompt, each) in zip(llm.generate(*zip(*batch, strict=True)), batch, strict=True):
        (expected,) = plain([prompt], each)
        assert (reply.token_ids, reply.text, reply.finish_reason) == (
            expected.token_ids,
            expected.text,
            expected.finish_reason,
        )
    assert llm._engine.pool.used == llm._engine.speculator.drafter.pages.pool.used == 0


@pytest.mark.parametrize("caching", [True, False])
def test_across_preemption(plain, target, drafter, caching):
    eleven_pages = 11 * 16 * 2 * 2 * 2 * 10 * 2
    cramped = LLM(
        target,
        speculative_config={"model": drafter},
        max_model_len=160,
        kv_cache_memory_bytes=eleven_pages,
        enable_prefix_caching=caching,
    )
    for params in GREEDY, SEEDED:
        expected = tokens(plain(PROMPTS, params))
        for block_size in *range(9), None:
            before = cramped._engine.scheduler.preemptions
            assert tokens(cramped.generate(PROMPTS, replace(params, block_size=block_size))) == expected
            assert cramped._engine.scheduler.preemptions > before


@both_kinds
@pytest.mark.parametrize("policy", ["fixed", "auto"])
def test_ngram(plain, target, params, policy):
    lookup = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    replies = LLM(target, speculative_config=lookup, policy=policy).generate(PROMPTS, params)
    assert tokens(replies) == tokens(plain(PROMPTS, params))
    assert policy == "auto" or sum(reply.speculation.drafted for reply in replies) > 0


def test_the_target_as_its_own_drafter_is_always_right(target):
    """Equal text cannot reveal a broken drafter, but this can: its cache, its positions and its noise."""
    twins = LLM(target, speculative_config={"model": target}, policy="fixed", max_num_batched_tokens=24)
    for _cold_then_warm in range(2):
        for reply in twins.generate(PROMPTS, replace(SEEDED, ignore_eos=True)):
            assert reply.speculation.accepted == reply.speculation.drafted > 40


@pytest.mark.parametrize(("target_rows", "drafter_rows"), [(300, 257), (257, 300)])
def test_a_pair_that_pads_its_vocabulary_differently(tmp_path, target_rows, drafter_rows):
    big = save(random_llama(vocab_size=target_rows), tmp_path / "target")
    small = save(random_llama(vocab_size=drafter_rows, blur=0.02), tmp_path / "drafter")
    pair = LLM(big, speculative_config={"model": small}, policy="fixed")
    replies = pair.generate(PROMPTS, SEEDED)
    assert tokens(replies) == tokens(pair.generate(PROMPTS, replace(SEEDED, block_size=0)))
    assert (max(map(max, tokens(replies))) >= 257) == (target_rows == 300)
    assert sum(reply.speculation.accepted for reply in replies) > 0


def test_replies_run_to_the_end_of_the_context_and_past_the_drafters(tmp_path, plain, target):
    short_sighted = save(random_llama(blur=0.05, max_position_embeddings=40), tmp_path)
    pair = LLM(target, speculative_config={"model": short_sighted}, policy="fixed", max_model_len=64)
    endless = replace(SEEDED, max_tokens=None, ignore_eos=True)
    for length in 20, 39, 40, 41, 60, 63:
        prompt = PROMPTS[-1][:1] * length
        (reply,) = pair.generate([prompt], endless)
        assert reply.finish_reason == "length"
        assert [reply.token_ids] == tokens(plain([prompt], replace(endless, max_tokens=64 - length)))


@pytest.mark.parametrize("seed", [None, -1])
def test_without_a_seed_replies_differ(llm, seed):
    first, second = llm.generate(PROMPTS[:1] * 2, replace(SEEDED, seed=seed, ignore_eos=True))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids
