import json
import os
import re
import signal
from contextlib import suppress
from dataclasses import replace

import jsonschema
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout import LLM, InvalidRequestError, SamplingParams
from leadout import StructuredOutputsParams as Structured
from leadout.engine import grammars
from leadout.engine.reply import Reply
from leadout.policy.admission import Decision
from leadout.structured_output import guide
from tests.real_models import SMALL
from tests.scripted import at_every_block_size, gist, script_of, scripted
from tests.tiny import TEMPLATE, byte_tokenizer, random_llama, save

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 7, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "caterpillar", None]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
QUESTION = [{"role": "user", "content": "Describe someone."}]
THINKER = "{# </think> <tool_call> #}" + TEMPLATE + "<think>"
# llguidance follows references by recursion, and this many overflow its stack.
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(9000)}}

seeds, misses = st.integers(0, 999), st.sets(st.integers(0, 60), max_size=12)


def held_to(seed=0, block_size=None, **wanted):
    return SamplingParams(
        seed=seed, max_tokens=200, block_size=block_size, structured_outputs=Structured(**wanted)
    )


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """Its vocabulary is padded, and it reasons before it answers a chat."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.chat_template = THINKER
    return scripted(save(random_llama(vocab_size=300), tmp_path_factory.mktemp("thinker"), tokenizer))


@pytest.fixture
def patient(monkeypatch):
    """So that what is drafted does not depend on how busy the machine is."""
    monkeypatch.setattr(grammars, "_MIN_WAIT_S", 60)
    monkeypatch.setattr(grammars, "_MIN_WAIT_ALONE_S", 60)


@settings(max_examples=6)
@given(seeds, misses)
def test_a_schema_at_every_block_size(llm, seed, wrong):
    plain, *_ = at_every_block_size(llm, llm.generate, "Hi", held_to(seed, json=SCHEMA), wrong)
    jsonschema.validate(json.loads(plain.text), SCHEMA)


@settings(max_examples=10)
@given(seeds, st.lists(st.text(st.characters(codec="utf-8"), max_size=6), min_size=1, max_size=4))
def test_choices_regexes_and_objects(llm, seed, choices):
    closing = dict.fromkeys(llm._tokenizer.encode('"}]'), 6)
    chosen, matched, anything = llm.generate(
        ["Hi"] * 3,
        [
            replace(held_to(seed, choice=choices), ignore_eos=True, min_tokens=100),
            held_to(seed, regex=r'[0-9]{2}/"(x|yz)\\\n'),
            replace(held_to(seed, json_object=True), logit_bias=closing),
        ],
    )
    assert chosen.text in choices and chosen.finish_reason == "stop"
    assert re.fullmatch(r'[0-9]{2}/"(x|yz)\\\n', matched.text)
    assert isinstance(json.loads(anything.text), dict)


def test_forced_tokens_are_draft_tokens_that_cost_no_drafting(llm, patient):
    drafter = script_of(llm)
    drafter.tokens, drafter.asked = [1], 0
    (reply,) = llm.generate("Hi", held_to(block_size=8, choice=["x" * 27]))
    assert (reply.speculation.steps, reply.speculation.accepted, drafter.asked) == (3, 24, 0)
    # After a draft token that is allowed, what the grammar forces replaces those that are not.
    drafter.tokens = llm._tokenizer.encode("a")
    (reply,) = llm.generate(
        "Hi", replace(held_to(block_size=8, regex="[ab]{2}forced"), logit_bias={drafter.tokens[0]: 99})
    )
    assert (reply.text, reply.speculation.steps, drafter.asked) == ("aaforced", 1, 1)


@settings(max_examples=4)
@given(seeds, misses, st.booleans())
def test_the_grammar_starts_after_the_reasoning(llm, seed, wrong, by_tool):
    def chat(*arguments, **options):
        tool = {"type": "function", "function": {"name": "note", "parameters": SCHEMA}}
        calling = {"tools": [tool], "tool_choice": "required", "parallel_tool_calls": False}
        return llm.chat(*arguments, **options, **(calling if by_tool else {}))

    params = replace(held_to(seed, json=SCHEMA), logit_bias={llm._tokenizer.added_tokens["</think>"]: 4})
    plain, *_ = at_every_block_size(llm, chat, QUESTION, params, wrong)
    jsonschema.validate(json.loads(plain.tool_calls[0].arguments if by_tool else plain.text), SCHEMA)
    assert plain.reasoning.strip("\n") == llm._tokenizer.decode(plain.token_ids).partition("</think>")[
        0
    ].strip("\n")


@pytest.mark.parametrize(
    ("wanted", "cause"),
    [
        ({"json": {"type": "integer", "minimum": 5, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#"}}, "no text can satisfy"),
        ({"json": {"$ref": "elsewhere.json"}}, "elsewhere.json"),
        ({"json": {"type": "array", "uniqueItems": True}, "strict": True}, "uniqueItems"),
        ({"json": "{"}, "EOF"),
        ({"json": {"const": float("nan")}}, "float"),
        ({"json": {"const": {1}}}, "not JSON serializable"),
        ({"json": '{"items":' * 9999 + "{}" + "}" * 9999}, "recursion limit"),
        ({"json": {"description": "x" * 2**20}}, "longer than"),
        ({"json": CHAIN}, "too complex"),
        ({"regex": "a?" * 50_000}, "too complex"),
        ({"regex": r"[^\s\S]"}, "no text can satisfy"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "\ud800"}, "surrogate"),
        ({"choice": [""] * 10**6}, "longer than"),
        ({"choice": []}, "one or more strings"),
        ({"choice": "abc"}, "one or more strings"),
        ({"choice": ["a"], "regex": "a"}, "exactly one"),
        ({}, "exactly one"),
    ],
    ids=lambda value: value if isinstance(value, str) else "".join(value),
)
def test_what_cannot_be_enforced_is_refused_at_admission(llm, wanted, cause):
    with pytest.raises(InvalidRequestError, match=f"structured_outputs .*{cause}") as refusal:
        llm._input_processor.requests([1], held_to(**wanted))
    assert refusal.value.param == "structured_outputs" and len(str(refusal.value)) < 500


def test_a_grammar_that_fails_mid_reply_fails_only_its_own_request(llm, monkeypatch):
    monkeypatch.setattr(guide, "_RESPONSE_LIMIT_S", 0.05)
    params = [held_to(regex="[ab]{3}c((a{1000}){1000}){1000}"), held_to(json=SCHEMA), SamplingParams(seed=1)]
    failed, *others = llm.generate(["Hi"] * 3, params)
    assert re.fullmatch("[ab]{3}", failed.text) and failed.finish_reason == "error"
    assert failed.error == "The grammar failed during the reply: it is too complex or too deeply nested."
    assert [*map(gist, others)] == [*map(gist, llm.generate(["Hi"] * 2, params[1:]))]
    assert llm._engine.pool.used == 0


def test_a_draft_token_that_breaks_the_grammar_does_not_fail_the_reply(llm, monkeypatch, patient):
    monkeypatch.setattr(guide, "_RESPONSE_LIMIT_S", 0.05)
    script_of(llm).tokens = trap = llm._tokenizer.encode("x")
    params = held_to(block_size=4, regex="[ab]{6}|[ab]x((a{1000}){1000}){1000}")
    (reply,) = llm.generate("Hi", replace(params, logit_bias={trap[0]: -100}))
    assert re.fullmatch("[ab]{6}", reply.text) and reply.finish_reason == "stop"


def test_a_stalled_grammar_holds_up_no_other_stream_and_a_killed_one_is_started_again(llm):
    engine = llm._engine
    (expected,) = llm.generate("Hi", params := held_to(json=SCHEMA))
    (slow,), (free,) = (
        llm._input_processor.requests(expected.prompt_token_ids, each)
        for each in (params, SamplingParams(ignore_eos=True))
    )
    reply = Reply(slow, params, llm._tokenizer, None)

    def run_until(done):
        while not done():
            if step := engine.step().get(slow.id):
                reply.add(step)

    engine.add(slow.with_decision(Decision(4, "")))
    run_until(lambda: reply.tokens)
    matchers = psutil.Process(llm._input_processor.matchers._server.pid).children()
    for sign in signal.SIGSTOP, signal.SIGKILL:
        for each in matchers:
            with suppress(ProcessLookupError):
                os.kill(each.pid, sign)
        engine.add(free)
        run_until(lambda: free.id not in engine._sequences)
        assert sign == signal.SIGKILL or len(reply.tokens) < 7
    run_until(lambda: reply.finish_reason)
    assert reply.tokens == expected.token_ids


def test_the_matchers_parent_is_replaced_if_it_dies_and_ends_with_its_owner(target):
    llm = LLM(target)
    for _ in range(2):
        assert llm.generate("Hi", held_to(choice=["yes"]))[0].text == "yes"
        (parent := llm._input_processor.matchers._server).kill()
        parent.wait()
    matchers = llm._resolved.matchers()
    matchers.warm_up()
    parent = matchers._server
    matchers._server_socket.close()  # as the system would, had this process been killed
    assert parent.wait() == 0


@pytest.mark.slow
def test_on_a_real_vocabulary_where_tokens_straddle_the_grammars_parts():
    llm = scripted(SMALL, max_model_len=256)
    for seed in range(3):
        params = replace(held_to(seed, json=SCHEMA), logprobs=2, repetition_penalty=1.1)
        plain, *_ = at_every_block_size(llm, llm.chat, QUESTION, params, range(seed, 60, 5))
        jsonschema.validate(json.loads(plain.text), SCHEMA)
