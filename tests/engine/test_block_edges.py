"""Whatever happens in the middle of a block, the reply is the one that speculation off gives."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout import LLM, SamplingParams, StructuredOutputsParams
from leadout.engine.reply import Reply
from leadout.engine.reply_events import NewToken, TextDelta
from leadout.engine.request import EngineOutput, TokenLogprobs
from leadout.policy.admission import Decision
from tests.scripted import at_every_block_size, gist, scripted
from tests.tiny import END, byte_tokenizer

BYTES = byte_tokenizer()
PROMPT = BYTES.encode("A prompt of more than one page.")
LETTERS = dict.fromkeys(BYTES.encode("abcdefgh"), 30)  # few enough that they repeat within a block
CONTEXT = 80

seeds, misses = st.integers(0, 999), st.sets(st.integers(0, 30), max_size=6)
penalties = st.fixed_dictionaries(
    {},
    optional={
        "presence_penalty": st.sampled_from([-1.0, 0.7]),
        "frequency_penalty": st.sampled_from([-0.3, 1.5]),
        "repetition_penalty": st.sampled_from([0.8, 1.1]),
        "min_p": st.sampled_from([0.2, 1.0]),
        "top_k": st.just(4),
        "temperature": st.sampled_from([0, 1.6]),
    },
)


@pytest.fixture(scope="module")
def llm(target):
    return scripted(target, max_model_len=CONTEXT, max_num_batched_tokens=24)


@settings(max_examples=30)
@given(seeds, misses, st.integers(1, 20), st.lists(st.none() | st.integers(0, 4), min_size=3, max_size=3))
def test_end_tokens_stop_strings_and_limits_at_any_place_and_together(llm, seed, wrong, start, offsets):
    params = SamplingParams(seed=seed, temperature=3, max_tokens=30, logit_bias=LETTERS, logprobs=2)
    (whole,) = llm.generate([PROMPT], params, progress=False)
    end, stop, limit = (None if offset is None else start + offset for offset in offsets)
    params = replace(
        params,
        stop_token_ids=end and [whole.token_ids[end]],
        stop=stop and whole.text[stop - 1 : stop + 2],
        max_tokens=limit or 30,
    )
    ends = [
        (whole.token_ids.index(whole.token_ids[end]) + 1, 0, "stop") if end else (99,),
        (whole.text.index(params.stop) + 3, 1, "stop") if stop else (99,),
        (params.max_tokens, 2, "length"),
    ]
    length, cause, reason = min(ends)
    plain, *_ = at_every_block_size(llm, llm.generate, PROMPT, params, wrong, whole.token_ids[length:])
    assert (plain.token_ids, plain.finish_reason) == (whole.token_ids[:length], reason)
    assert plain.text == whole.text[: length - (1, 3, 0)[cause]]
    assert plain.logprobs == whole.logprobs[:length]


@settings(max_examples=15)
@given(seeds, misses, penalties)
def test_a_token_that_repeats_within_a_block_under_penalties(llm, seed, wrong, options):
    params = SamplingParams(
        seed=seed, max_tokens=24, logit_bias=LETTERS, logprobs=3, prompt_logprobs=1, **options
    )
    *_, widest = at_every_block_size(llm, llm.generate, PROMPT, params, wrong)
    assert widest.speculation.accepted > 8


@pytest.mark.parametrize("least", range(11))
def test_min_tokens_runs_out_at_any_place(llm, least):
    params = SamplingParams(seed=least, min_tokens=least, logit_bias={END: 100} | LETTERS)
    plain, *_ = at_every_block_size(llm, llm.generate, PROMPT, params, beyond=[END] * 8)
    assert plain.token_ids.index(END) == least
    params = replace(params, logit_bias={BYTES.encode("a")[0]: 100}, stop="a")
    plain, *_ = at_every_block_size(llm, llm.generate, PROMPT, params)
    assert (plain.text, plain.finish_reason) == ("a" * least, "stop")


@pytest.mark.parametrize("room", range(1, 11))
def test_a_prompt_within_a_block_of_the_context_limit(llm, room):
    params = SamplingParams(seed=room, max_tokens=None, ignore_eos=True, presence_penalty=1, logprobs=0)
    plain, *_ = at_every_block_size(llm, llm.generate, (PROMPT * 3)[: CONTEXT - room], params)
    assert (len(plain.token_ids), plain.finish_reason) == (room, "length")


@settings(max_examples=12)
@given(seeds, misses, penalties)
def test_characters_of_several_bytes_and_a_grammar_that_finishes_mid_block(llm, seed, wrong, options):
    wanted = StructuredOutputsParams(regex="[é你🙂a]{2,4}(, or|!)[0-9]?")
    params = SamplingParams(seed=seed, max_tokens=30, structured_outputs=wanted, logprobs=1, **options)
    plain, *_ = at_every_block_size(llm, llm.generate, PROMPT, params, wrong, beyond=PROMPT)
    assert plain.finish_reason == "stop"
    assert BYTES.encode(plain.text) == plain.token_ids[:-1]


@given(st.lists(st.sampled_from(["a", "é", "🙂", "<end>", "ST", "OP"]), min_size=1), st.data())
def test_pieces_join_to_the_same_reply_however_the_steps_are_cut(llm, parts, data):
    tokens = BYTES.encode("".join(parts))
    params = SamplingParams(stop="STOP", ignore_eos=True, skip_special_tokens=data.draw(st.booleans()))
    reply = Reply(llm._resolved.limits.build_request(PROMPT, params), params, llm._tokenizer, None)
    pieces = []
    while not reply.finish_reason:
        size = data.draw(st.integers(1, 9))
        block, tokens = tokens[:size], tokens[size:]
        scores = [TokenLogprobs(token, -1.0, 1, []) for token in block]
        pieces += reply.add(EngineOutput(block, 0, False, None if tokens else "length", 0, logprobs=scores))
    expected = "".join(part for part in parts if part != "<end>" or not params.skip_special_tokens)
    text = "".join(piece.text for piece in pieces if isinstance(piece, TextDelta))
    assert text == reply.text == expected.partition("STOP")[0]
    assert [piece.logprobs.token for piece in pieces if isinstance(piece, NewToken)] == reply.tokens


EVERYTHING = SamplingParams(
    seed=3,
    max_tokens=24,
    frequency_penalty=1.0,
    repetition_penalty=1.3,
    min_tokens=15,
    logprobs=2,
    prompt_logprobs=2,
    structured_outputs=StructuredOutputsParams(regex="([a-f]{3} and )*"),
)


@pytest.fixture(scope="module")
def pair(target, drafter):
    return LLM(target, speculative_config={"model": drafter}, max_num_seqs=1, max_num_batched_tokens=12)


def steps_of(engine, request):
    engine.add(request)
    steps = []
    while engine.scheduler.depth:
        steps += [step for name, step in engine.step().items() if name == request.id]
    scores = [score for step in steps for score in step.logprobs]
    return [token for step in steps for token in step.tokens], scores, [*steps[0].prompt_logprobs]


@pytest.mark.parametrize("block_size", range(1, 9))
def test_a_cancel_at_any_stage_followed_at_once_by_the_same_request(pair, block_size):
    engine = pair._engine
    drafter = engine.speculator.drafter
    (request,) = pair._input_processor.requests(PROMPT, EVERYTHING)
    expected, request = steps_of(engine, request), request.with_decision(Decision(block_size, ""))
    for stage, reached in {
        "queued": lambda sequence: True,
        "in prefill": lambda sequence: sequence.cache.num_computed,
        "while it drafts": lambda sequence: sequence.draft.drafted_last_step,
    }.items():
        engine.add(request)
        while not reached(engine._sequences[request.id]):
            engine.step()
        engine.remove(request.id)
        assert engine.pool.used == drafter.pages.pool.used == len(engine.grammars.guides) == 0, stage
        assert steps_of(engine, request) == expected, stage


@settings(max_examples=8)
@given(seeds, st.integers(1, 14), st.integers(0, 8), st.booleans())
def test_a_failover_goes_on_exactly(pair, seed, cut, block_size, revisable):
    (request,) = pair._input_processor.requests(PROMPT, replace(EVERYTHING, seed=seed))
    tokens, scores, prompt_scores = steps_of(pair._engine, request)
    resumed = replace(request, resumed=tokens[:cut], decision=Decision(block_size, "", revisable=revisable))
    assert steps_of(pair._engine, resumed) == (tokens[cut:], scores[cut:], [])
    assert [score.token for score in prompt_scores] == PROMPT[1:]


@pytest.mark.parametrize("caching", [True, False])
def test_preemption_in_the_prompt_and_in_the_reply(llm, target, drafter, caching):
    prompts = [PROMPT[:15], PROMPT[::-1] * 2, PROMPT[3:] * 2, PROMPT]
    expected = [
        gist(each) for each in llm.generate(prompts, replace(EVERYTHING, max_tokens=16, block_size=0))
    ]
    five_pages = 5 * 16 * 2 * 2 * 2 * 10 * 2
    cramped = LLM(
        target,
        speculative_config={"model": drafter},
        max_model_len=CONTEXT,
        max_num_batched_tokens=8,
        kv_cache_memory_bytes=five_pages,
        enable_prefix_caching=caching,
    )
    for block_size in 0, 3, None:
        replies = cramped.generate(prompts, replace(EVERYTHING, max_tokens=16, block_size=block_size))
        assert [*map(gist, replies)] == expected
    assert cramped._engine.scheduler.preemptions >= 3
