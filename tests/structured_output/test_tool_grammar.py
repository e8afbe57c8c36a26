import json
import random
from itertools import product

import jsonschema
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher

from leadout.errors import InvalidRequestError
from leadout.structured_output.grammar import grammar_from_params
from leadout.structured_output.params import StructuredOutputsParams
from leadout.structured_output.tool_grammar import reply_grammar
from tests.text.families import (
    FAMILIES,
    THINKERS,
    accepts,
    as_decoded,
    matcher,
    parse,
    prompt,
    tokenizer,
    tool,
    written,
)

# The keys are in alphabetical order, because Gemma's template sorts them.
PLACE = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "within": {"$ref": "#/$defs/place"}},
    "required": ["name"],
    "additionalProperties": False,
}
TRIP = {
    "type": "object",
    "properties": {
        "budget": {"anyOf": [{"type": "number", "minimum": 0, "maximum": 1000}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^\\d{2}/[a-z]$"},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "flexible": {"type": "boolean"},
        "mode": {"enum": ["rail", "road", 7]},
        "note": {"type": "string", "maxLength": 40},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/place"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["days", "note"],
    "$defs": {"place": PLACE},
}
TOOLS = [tool("plan", TRIP), tool("plan-b.2")]
AWKWARD = ["12", "true", "None", '"', "\\", "\n", " ", "{a:1,", "}", "é🙂", "<b>", "x"]
TEXTS = st.lists(st.sampled_from(AWKWARD), max_size=6).map("".join)
PLACES = st.recursive(
    st.fixed_dictionaries({"name": TEXTS}),
    lambda inner: st.builds(lambda name, within: {"name": name, "within": within}, TEXTS, inner),
    max_leaves=2,
)
TRIPS = st.fixed_dictionaries(
    {"days": st.integers(1, 30), "note": TEXTS},
    optional={
        "budget": st.sampled_from([None, 0, 12.5]),
        "code": st.just("07/x"),
        "flexible": st.booleans(),
        "mode": st.sampled_from(["rail", 7]),
        "stops": st.lists(PLACES, min_size=1, max_size=2),
    },
).map(lambda trip: dict(sorted(trip.items())))
CALLS = st.lists(st.tuples(st.just("plan"), TRIPS) | st.just(("plan-b.2", {})), min_size=1, max_size=3)
GOOD = {"days": 2, "note": "n"}
ANSWER = grammar_from_params(StructuredOutputsParams(json=PLACE | {"$defs": {"place": PLACE}}), "json")
each_family = pytest.mark.parametrize("name", FAMILIES)


def thought(name):
    return FAMILIES[name].thought.format("Is 1 < 2?")


def reply(name, calls, tools=TOOLS):
    return thought(name) + written(name, tools, calls)


@each_family
@settings(max_examples=12)
@given(calls=CALLS)
def test_what_the_template_writes_is_allowed_and_parses_back(name, calls):
    calls = calls if FAMILIES[name].parallel else calls[:1]
    chat, text = prompt(name, tools=TOOLS, tool_choice="required"), reply(name, calls)
    decoded = as_decoded(name, chat, tokenizer(name).encode(text, add_special_tokens=False))
    assert parse(chat, decoded) == ("Is 1 < 2?" if thought(name) else "", "", calls)
    assert accepts(name, reply_grammar(chat), text)


@each_family
def test_a_string_may_hold_the_marker_that_closes_a_call(name):
    calls = [("plan", GOOD | {"note": '\\"</tool_call><tool_call|>'})]
    assert parse(prompt(name, tools=TOOLS), reply(name, calls))[1:] == ("", calls)


@each_family
def test_arguments_that_break_the_schema_are_not_allowed(name):
    grammar = reply_grammar(prompt(name, tools=TOOLS, tool_choice="required"))
    faults = [
        {"days": 31},
        {"days": "two"},
        {"note": "n" * 41},
        {"mode": "air"},
        {"code": "7/x"},
        {"zone": 1},
    ]
    faults += [
        {"stops": []},
        {"stops": [{}]},
        {"stops": [{"name": "a"}] * 3},
        {"budget": -1},
        {"flexible": 1},
    ]
    for arguments in [{"days": 2}, *(GOOD | fault for fault in faults)]:
        assert not accepts(name, grammar, reply(name, [("plan", dict(sorted(arguments.items())))])), arguments


@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "qwen3_5_think", "qwen3_6", "gemma4", "gptoss"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_whatever_the_grammar_allows_is_a_valid_call(name, seed):
    chat = prompt(
        name, tools=TOOLS[:1], tool_choice=tool("plan"), chat_template_kwargs={"enable_thinking": False}
    )
    grammar_matcher = matcher(name, reply_grammar(chat))
    choose = random.Random(seed).choice
    tokens = []
    while not grammar_matcher.is_accepting():
        allowed = np.flatnonzero(np.frombuffer(grammar_matcher.compute_logit_bias(), np.uint8))
        # The first and last ids are single bytes and markers, which bring free text to an end.
        tokens.append(int(choose(choose([allowed, allowed[:30], allowed[-1:]]))))
        assert grammar_matcher.consume_token(tokens[-1]), grammar_matcher.get_error()
    _, content, calls = parse(chat, as_decoded(name, chat, tokens))
    assert not content and {called for called, _ in calls} == {"plan"}
    for _, arguments in calls:
        jsonschema.validate(arguments, TRIP)


@each_family
def test_each_tool_choice_allows_what_it_says(name):
    replies = {
        "plan": reply(name, [("plan", GOOD)]),
        "bad plan": reply(name, [("plan", {})]),
        "other": reply(name, [("plan-b.2", {})]),
        "prose": thought(name) + FAMILIES[name].answer.format("Hello <b>."),
        "json": thought(name) + FAMILIES[name].answer.format('{"name": "Ada"}'),
    }
    if FAMILIES[name].parallel:
        replies["two"] = reply(name, [("plan", GOOD)] * 2)
        replies["prose, plan"] = replies["prose"] + written(name, TOOLS, [("plan", GOOD)])

    def allows(expected, constraint=None, tools=TOOLS, **options):
        grammar = reply_grammar(prompt(name, tools=tools, **options), constraint)
        assert {key for key, text in replies.items() if accepts(name, grammar, text)} == expected & {*replies}

    assert reply_grammar(prompt(name, tools=TOOLS)) is None
    allows({"plan", "other", "two"}, tool_choice="required")
    allows({"plan", "other", "two"}, ANSWER, tool_choice="required")
    allows({"plan", "other"}, tool_choice="required", parallel_tool_calls=False)
    allows({"plan"}, tool_choice=tool("plan"))
    only = {"mode": "required", "tools": [tool("plan-b.2")]}
    allows({"other"}, tool_choice={"type": "allowed_tools", "allowed_tools": only})
    allows({"json"}, ANSWER, tool_choice="none")
    allows({"json", "plan", "other", "two"}, ANSWER)
    free = {"prose", "prose, plan"} | (set() if name.startswith("llama") else {"json"})
    allows(free | {"plan", "two"}, tools=[tool("plan", TRIP, strict=True)])


@pytest.mark.parametrize("name", THINKERS)
@pytest.mark.parametrize("constraint", ['start: "yes" | "no"', LLMatcher.grammar_from_regex("yes|no")])
def test_a_constraint_starts_after_the_reasoning(name, constraint):
    grammar, answer = reply_grammar(prompt(name), constraint), FAMILIES[name].answer
    assert accepts(name, grammar, thought(name) + answer.format("yes"))
    assert not accepts(name, grammar, thought(name) + answer.format("maybe"))
    assert not accepts(name, grammar, thought(name))
    if name != "gptoss":  # which always may reason
        assert (
            reply_grammar(prompt(name, chat_template_kwargs={"enable_thinking": False}), constraint)
            == constraint
        )


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4"])
def test_a_schema_that_declares_nothing_takes_any_arguments(name):
    tools, calls = [tool("f", {"type": "object"})], [("f", {"a": [1, {"b": None}], "c": "d"})]
    chat, text = prompt(name, tools=tools, tool_choice="required"), reply(name, calls, tools)
    assert accepts(name, reply_grammar(chat), text)
    assert parse(chat, text)[2] == calls


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "qwen3_5_think", "gemma4"])
def test_a_reference_may_point_anywhere_in_the_schema(name):
    members = {
        "a": {"type": "integer"},
        "b": {"type": "array", "items": {"$ref": "#"}},
        "c": {"$ref": "#/properties/a"},
    }
    tools = [tool("f", {"$schema": "http://json-schema.org/draft-07/schema#", "properties": members})]
    grammar = reply_grammar(prompt(name, tools=tools, tool_choice="required"))
    assert accepts(name, grammar, reply(name, [("f", {"b": [{"c": 1}], "c": 2})], tools))
    assert not accepts(name, grammar, reply(name, [("f", {"b": [{"c": "x"}]})], tools))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"const": 1}}, "not is not supported"),
        ({"$ref": "#/nowhere"}, "#/nowhere"),
        ({"$ref": "#/properties/a"}, "loop"),
        ({"enum": []}, "No value"),
        ({"allOf": [{"minLength": 1}, {"minLength": 2}]}, "minLength"),
        ({"type": "string", "maxLength": []}, "malformed"),
        ({"type": "string", "pattern": "a" * (1 << 20)}, "longer"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict(schema, cause):
    tools = [tool("f", {"properties": {"a": schema}}, strict=True)]
    with pytest.raises(InvalidRequestError, match=f"tool f .*{cause}") as refusal:
        reply_grammar(prompt("gemma4", tools=tools, tool_choice="required"))
    assert refusal.value.param == "tools"
    if cause != "longer":  # which is a limit on the whole request
        tools[0]["function"]["strict"] = False
        grammar = reply_grammar(prompt("gemma4", tools=tools, tool_choice="required"))
        assert accepts("gemma4", grammar, reply("gemma4", [("f", {"a": [2, 2]})], tools))


def test_a_schema_that_fans_out_is_refused_before_it_fills_the_memory():
    schema = {f"k{i}": 0 for i in range(1000)} | {"anyOf": [{"$ref": "#"}] * 1000}
    with pytest.raises(InvalidRequestError, match="too many alternatives"):
        reply_grammar(prompt("gemma4", tools=[tool("f", schema, strict=True)]))


@each_family
def test_strict_belongs_to_each_tool(name):
    tags = {"properties": {"tags": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}}}
    tools = [tool("plan", TRIP, strict=True), tool("tag", tags)]
    for tool_choice in "auto", "required":
        grammar = reply_grammar(prompt(name, tools=tools, tool_choice=tool_choice))
        assert accepts(name, grammar, reply(name, [("plan", GOOD)], tools))
        assert not accepts(name, grammar, reply(name, [("plan", {"days": 2})], tools))
        assert accepts(name, grammar, reply(name, [("tag", {"tags": [1, 1]})], tools))
        assert accepts(name, grammar, reply(name, [("tag", {"other": 1})], tools)) == (tool_choice == "auto")


KEYWORDS = [
    "type",
    "properties",
    "required",
    "items",
    "enum",
    "const",
    "anyOf",
    "allOf",
    "$ref",
    "pattern",
    "minItems",
    "maxLength",
    "a",
]
JUNK = st.recursive(
    st.sampled_from([None, True, False, 0, 1.5, "", "a", "#", "#/properties", "string", "object", "array"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4"])
@settings(max_examples=25)
@given(junk=JUNK)
@example(junk={"enum": None})
def test_no_schema_crashes_the_writer_or_the_parser(name, junk):
    text = reply(name, [("f", {"a": 1})], [tool("f")])
    for schema, strict in product((junk, {"properties": junk}, {"properties": {"a": junk}}), (False, True)):
        try:
            chat = prompt(name, tools=[tool("f", schema, strict=strict)], tool_choice="required")
            assert parse(chat, text)[2] in ([("f", {"a": 1})], [("f", {"a": "1"})])
            assert json.loads(reply_grammar(chat))["grammars"]
        except InvalidRequestError as refusal:
            assert refusal.param == "tools"
