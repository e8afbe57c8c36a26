"""Each option means what it does elsewhere: transformers is the oracle wherever it has the option."""

import json
import math
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from leadout import LLM, InvalidRequestError, SamplingParams, StartupError
from leadout.engine.worker import executor
from leadout.kernels.reference import gumbel_noise
from leadout.policy.admission import Decision
from tests.engine_runs import run_all
from tests.late_stream import late_device
from tests.scripted import gist
from tests.tiny import END, random_llama, save

PROMPT = [*range(40, 70), 41, 41, 42, 7, 7]
SEEDED = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(random_llama(), tmp_path_factory.mktemp("float32"))


@pytest.fixture(scope="module")
def llm(folder):
    """Its own drafter."""
    return LLM(folder, speculative_config={"model": folder}, policy="fixed", max_num_batched_tokens=13)


@pytest.fixture(scope="module")
def oracle(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    return lambda reply: model(torch.tensor([reply.prompt_token_ids + reply.token_ids])).logits[0]


@settings(max_examples=20)
@given(
    st.builds(
        SamplingParams,
        seed=st.integers(0, 99),
        max_tokens=st.just(24),
        temperature=st.sampled_from([0.6, 1.0, 1.7]),
        top_p=st.sampled_from([1.0, 0.7]),
        min_p=st.sampled_from([0.0, 0.1, 0.5]),
        repetition_penalty=st.sampled_from([1.0, 0.5, 1.8]),
        presence_penalty=st.sampled_from([0.0, -2.0, 1.0]),
        frequency_penalty=st.sampled_from([0.0, -0.5, 2.0]),
        min_tokens=st.integers(0, 24),
        logit_bias=st.dictionaries(st.sampled_from([END, 7, 41, 200]), st.floats(-8, 8), min_size=1),
    )
)
def test_every_token_is_sampled_from_transformers_processed_logits(llm, oracle, params):
    (reply,) = llm.generate([PROMPT], params, progress=False)
    before = transformers.LogitsProcessorList(
        [
            transformers.SequenceBiasLogitsProcessor({(k,): v for k, v in params.logit_bias.items()}),
            transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty),
            transformers.MinNewTokensLengthLogitsProcessor(len(PROMPT), params.min_tokens, END),
        ]
    )
    after = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(params.temperature),
            transformers.MinPLogitsWarper(params.min_p),
            transformers.TopPLogitsWarper(params.top_p),
        ]
    )
    for at, logits in enumerate(oracle(reply)[len(PROMPT) - 1 : -1]):
        known = torch.tensor([PROMPT + reply.token_ids[:at]])
        counts = known[0, len(PROMPT) :].bincount(minlength=len(logits))
        # transformers has neither of OpenAI's penalties, so these follow OpenAI's formula.
        penalty = counts * params.frequency_penalty + (counts > 0) * params.presence_penalty
        scores = after(known, before(known, logits[None]) - penalty)[0]
        assert (scores + gumbel_noise(params.seed, known.shape[1], len(logits))).argmax() == reply.token_ids[
            at
        ]
    assert reply.speculation.accepted >= reply.speculation.drafted - 8, (
        "the drafter must process its logits as the target does"
    )


def test_logprobs_are_the_models_own_whatever_the_options(llm, oracle):
    params = replace(SEEDED, temperature=2, repetition_penalty=1.5, top_k=9, logprobs=20, prompt_logprobs=3)
    (reply,) = llm.generate([PROMPT], params)
    assert reply.prompt_logprobs[0] is None
    listed, tokens = reply.prompt_logprobs[1:] + reply.logprobs, PROMPT[1:] + reply.token_ids
    for at, (ours, token, theirs) in enumerate(
        zip(listed, tokens, oracle(reply)[:-1].log_softmax(1), strict=True)
    ):
        best = theirs.topk(3 if at < len(PROMPT) - 1 else 20).indices.tolist()
        assert list(ours) == list(dict.fromkeys([token, *best]))
        for listed_token, (logprob, rank, _) in ours.items():
            assert logprob == pytest.approx(theirs[listed_token].item(), abs=3e-4)
            assert rank == 1 + (theirs > theirs[listed_token]).sum()


def test_prompt_logprobs_under_a_cached_prefix_with_no_reply_and_a_few_rows_at_a_time(llm, monkeypatch):
    params = replace(SEEDED, logprobs=1, prompt_logprobs=2, cache_salt="scored")
    (cold,) = llm.generate([PROMPT], params)
    monkeypatch.setattr(executor, "_MAX_LOGITS", 3 * 257)
    monkeypatch.setattr(executor, "_ROW_ALIGNMENT", 1)
    warm, silent, single, plain = llm.generate(
        [PROMPT, PROMPT, [5], PROMPT],
        [params, *[replace(params, max_tokens=0)] * 2, replace(params, logprobs=None, prompt_logprobs=None)],
    )
    assert gist(warm) == gist(cold)
    assert (silent.prompt_logprobs, silent.token_ids, silent.finish_reason) == (
        cold.prompt_logprobs,
        [],
        "length",
    )
    assert single.prompt_logprobs == [None]
    assert (plain.token_ids, plain.cached_tokens, plain.logprobs) == (cold.token_ids, 32, None)


def test_a_prompts_logprobs_are_bit_for_bit_those_of_the_reply_that_it_holds(llm):
    (reply,) = llm.generate([PROMPT], replace(SEEDED, logprobs=5))
    (echo,) = llm.generate([PROMPT + reply.token_ids], SamplingParams(max_tokens=0, prompt_logprobs=5))
    assert echo.prompt_logprobs[len(PROMPT) :] == reply.logprobs


def test_choices_differ_follow_from_the_seed_and_begin_with_the_only_one(llm):
    def texts(**options):
        (reply,) = llm.generate([PROMPT], replace(SEEDED, **options))
        assert [choice.index for choice in reply.outputs] == list(range(options["n"]))
        return [tuple(choice.token_ids) for choice in reply.outputs]

    four = texts(n=4)
    assert (texts(n=1), texts(n=3, block_size=0)) == (four[:1], four[:3])
    assert len({*four, *texts(n=4, seed=2)}) == 8


def test_the_generation_config_gives_defaults_and_end_tokens(llm, folder, tmp_path):
    defaults = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.4}
    (expected,) = llm.generate([PROMPT], replace(SEEDED, **defaults))
    config = Path(shutil.copytree(folder, tmp_path / "model")) / "generation_config.json"
    config.write_text(json.dumps(defaults | {"eos_token_id": [expected.token_ids[9]], "max_new_tokens": 20}))
    configured = LLM(config.parent)

    def tokens(model=configured, **options):
        return model.generate([PROMPT], replace(SEEDED, **options))[0].token_ids

    assert tokens() == expected.token_ids != tokens(llm)
    assert tokens(max_tokens=None) == expected.token_ids[:20]
    assert (
        tokens(ignore_eos=False) == expected.token_ids[: expected.token_ids.index(expected.token_ids[9]) + 1]
    )
    assert tokens(ignore_eos=False, logit_bias={END: 100}) == [END]
    assert tokens(temperature=1, top_k=0, top_p=1, min_p=0, repetition_penalty=1) == tokens(llm)
    config.write_text('{"top_p": 7}')
    with pytest.raises(StartupError, match=r"generation_config\.json .* top_p must be"):
        LLM(config.parent)


def test_a_completion_names_its_prompt(llm):
    from_text, from_tokens = llm.generate(["Once", PROMPT], SamplingParams(max_tokens=1))
    (from_chat,) = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1))
    assert (from_text.prompt, from_tokens.prompt) == ("Once", None)
    assert from_chat.prompt == "user: Hi<end>assistant: "


def test_special_tokens_are_shown_only_if_asked_for(llm):
    params = replace(SEEDED, max_tokens=2, logit_bias={END: 100})
    hidden, shown = llm.generate([PROMPT] * 2, [params, replace(params, skip_special_tokens=False)])
    assert (hidden.text, shown.text) == ("", "<end><end>")


@pytest.mark.parametrize("temperature", [0, 1e-5, 1e300])
@pytest.mark.parametrize("repetition_penalty", [1e-320, 1e300])
def test_extreme_values_still_sample_a_token_that_is_allowed(llm, temperature, repetition_penalty):
    extremes = {"min_p": 1e-320, "top_p": 1e-320, "top_k": 2**63 - 1, "logit_bias": {END: 100, 7: -100}}
    params = SamplingParams(
        temperature=temperature, repetition_penalty=repetition_penalty, min_tokens=16, **extremes
    )
    (reply,) = llm.generate([[END, *PROMPT]], params)
    assert len(reply.token_ids) == 16 and END not in reply.token_ids


@pytest.mark.parametrize(
    "options",
    [
        {"n": 0},
        {"n": 129},
        {"min_p": 1.1},
        {"temperature": 10**400},
        {"presence_penalty": math.nan},
        {"frequency_penalty": 2.5},
        {"repetition_penalty": 0},
        {"logit_bias": {"7": 1}},
        {"logit_bias": {7: 101}},
        {"logit_bias": {257: 1}},
        {"logit_bias": [7]},
        {"stop_token_ids": [257]},
        {"stop_token_ids": [1] * 5000},
        {"min_tokens": 17},
        {"max_tokens": -1},
        {"logprobs": 21},
        {"prompt_logprobs": -1},
        {"prompt_logprobs": 20, "n": 128},
        {"structured_outputs": {"regex": "a"}},
        {"skip_special_tokens": "no"},
        {"cache_salt": 1},
        {"bad_words": "word"},
        {"truncate_prompt_tokens": 0},
        {"prediction": [1]},
    ],
    ids=lambda options: str(options)[:40],
)
def test_a_bad_option_is_named(llm, options):
    with pytest.raises(InvalidRequestError, match=next(iter(options))) as refusal:
        llm.generate([PROMPT * 30], SamplingParams(**options))
    assert refusal.value.param == next(iter(options))


@pytest.mark.parametrize("on_a_late_device", [False, True])
def test_bad_words_against_transformers(target, drafter, on_a_late_device):
    with late_device() if on_a_late_device else nullcontext():
        pair = LLM(target, speculative_config={"model": drafter}, policy="fixed", dtype="float32")
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    request = pair._resolved.limits.build_request(
        PROMPT, SamplingParams(temperature=0, max_tokens=24, min_tokens=24)
    )
    words = []
    for start, end in (2, 3), (4, 6), (9, 12), (15, 17), (0, 0):
        options = request.logits_options._replace(bad_words=tuple(words))
        outputs = run_all(pair._engine, [replace(request, logits_options=options, decision=Decision(4, ""))])
        reply = [token for output in outputs[request.id] for token in output.tokens]
        banned = [list(word) for word in words] or None
        expected = model.generate(
            torch.tensor([PROMPT]),
            do_sample=False,
            min_new_tokens=24,
            max_new_tokens=24,
            bad_words_ids=banned,
        )
        assert reply == expected[0, len(PROMPT) :].tolist()
        words.append(tuple(reply[start:end]))
