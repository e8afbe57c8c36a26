import json
import random
import sys
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.text.parser import merge_tool_calls
from leadout.text.tool_arguments import parse_arguments
from tests.text.families import (
    FAMILIES,
    THINKERS,
    USER,
    damaged_reply,
    parse,
    parse_to_text,
    prompt,
    tool,
    written,
)

TOOLS = [tool("f", {"type": "object", "properties": {"a": {"type": "string"}, "n": {"type": "integer"}}})]
CALL = ("f", {"a": "x y", "n": 3})
each_family = pytest.mark.parametrize("name", FAMILIES)


@cache
def chat(name):
    return prompt(name, tools=TOOLS)


@cache
def call(name):
    return written(name, TOOLS, [CALL])


def thought(name, text="Hm."):
    return FAMILIES[name].thought.format(text)


@each_family
def test_a_damaged_reply_parses_the_same_however_it_is_cut(name):
    rng = random.Random(name)
    for _ in range(250):
        reply = damaged_reply(name, call(name), rng)
        cuts = [0, *sorted(rng.choices(range(len(reply) + 1), k=8)), len(reply)]
        whole = parse_to_text(chat(name), reply)
        assert parse_to_text(chat(name), [reply[start:end] for start, end in pairwise(cuts)]) == whole, reply
        assert parse_to_text(chat(name), list(reply)) == whole, reply
        json.dumps(
            [whole, [parse_arguments(text) for _, text in whole[2]]], ensure_ascii=False, allow_nan=False
        ).encode()


def arguments_start(name):
    """The length of the shortest start of `call(name)` that counts as a call."""
    ending = {"qwen3_5_think": "=f>", "qwen3_6": "=f>", "gptoss": "<|message|>{"}.get(name, ": {")
    if name.startswith("gemma"):
        ending = "f{"
    return call(name).index(ending) + len(ending)


@each_family
def test_a_call_that_is_cut_short_before_its_arguments_comes_out_as_content(name):
    for end in range(arguments_start(name)):
        text = call(name)[:end]
        assert parse(chat(name), thought(name, "") + text) == ("", text, []), text


@each_family
def test_a_call_that_is_cut_short_or_broken_in_its_arguments_stays_a_call_that_is_not_json(name):
    whole = call(name)
    broken = [whole[:end] for end in range(arguments_start(name), whole.index("x y") + 4)]
    broken += [whole.replace("3", junk).replace("</function>", "?") for junk in ("3 4]", "[" * 5000)]
    for text in broken:
        _, _, ((called, arguments),) = parse_to_text(chat(name), thought(name, "") + text)
        assert called == "f" and parse_arguments(arguments) == {"INVALID_JSON": arguments}, text
    cut = thought(name, "") + whole[: whole.index("x y") + 2]
    assert parse_to_text(chat(name), cut) == ("", "", [("f", '{"a": "x ')])


@each_family
@pytest.mark.parametrize(
    "schema", [{"type": "string"}, {"type": ["string", "null"]}, {}, {"type": "array"}], ids=json.dumps
)
def test_arguments_stream_as_they_are_written(name, schema):
    text = 'Not "one", \\ but\n\ttwo {é🙂} <b>, and the end'
    arguments = {"a": [text] if schema == {"type": "array"} else text, "n": 3}
    tools = [tool("f", {"properties": {"a": schema, "n": {"type": "integer"}}})]
    reply = thought(name, "") + written(name, tools, [("f", arguments)])
    cut = reply.index(" the end")
    parser = prompt(name, tools=tools).parser()
    early = [piece for character in reply[:cut] for piece in parser.add(character).tool_calls]
    late = parser.add(reply[cut:]).tool_calls + parser.finish().tool_calls
    expected = json.dumps(arguments, ensure_ascii=False)
    assert "".join(piece.arguments for piece in early) == expected[: expected.index(" the end")]
    assert [(call.name, call.arguments) for call in merge_tool_calls(early + late)] == [("f", expected)]


@each_family
def test_a_call_counts_without_its_closing_marker(name):
    unclosed = call(name).removesuffix("</tool_call>").removesuffix("<tool_call|>")
    assert parse(chat(name), thought(name, "") + unclosed) == ("", "", [CALL])


@each_family
@given(answer=st.text('ab <|>/\n\t"é🙂'))
@settings(max_examples=15)
def test_an_answer_is_left_as_it_is(name, answer):
    reply = thought(name, "One.\n\nTwo.") + FAMILIES[name].answer.format(f" {answer}\n")
    assert parse(chat(name), reply) == ("One.\n\nTwo." if thought(name) else "", f" {answer}\n", [])


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_and_content_are_given_as_they_arrive(name):
    parser = chat(name).parser()
    opening, closing = thought(name).split("Hm.")
    assert not parser.add(opening)
    assert parser.add("Hm").reasoning == "Hm"
    assert parser.add(closing + FAMILIES[name].answer.format("a <")).content == "a "
    assert parser.add("b").content == "<b"


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gemma4"])
def test_a_call_in_the_reasoning_counts_only_if_the_reasoning_never_closes(name):
    draft = f"Say {call(name)} maybe"
    assert parse(chat(name), thought(name, draft) + "No.") == (draft, "No.", [])
    opening = thought(name).split("Hm.")[0]
    assert parse(chat(name), f"{opening}Hm.\n{call(name)}") == ("Hm.", "", [CALL])
    assert parse(chat(name), opening + call(name)[:20]) == (call(name)[:20].rstrip("\n"), "", [])


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("qwen3", "Write <think>, then </think>.", ("", "Write <think>, then </think>.", [])),
        ("qwen3", 'A\n<tool_call>{"name": "g"}</tool_call>\nB', ("", "A\n\nB", [("g", {})])),
        (
            "qwen3",
            r'<tool_call>{"name": "f", "arguments": "{\"n\": 1}"}</tool_call>',
            ("", "", [("f", {"n": 1})]),
        ),
        (
            "smollm2",
            '<tool_call>[{"name": "f"}, {"name": "g"}]</tool_call>',
            ("", "", [("f", {}), ("g", {})]),
        ),
        (
            "llama3_1",
            '<|python_tag|>{"name": "f", "parameters": {}}; {"name": "f"}',
            ("", "", [("f", {})] * 2),
        ),
        (
            "qwen3",
            '<tool_call>{"name": "f", "arguments": {"a": "x\ny"}</tool_call>',
            ("", "", [("f", {"a": "x\ny"})]),
        ),
        ("qwen3", '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>', ("", "", [("f", {"n": 1})])),
        (
            "qwen3",
            '<tool_call>{"a": {"b": "x\ny"}} z</tool_call>',
            ("", '<tool_call>{"a": {"b": "x\ny"}} z</tool_call>', []),
        ),
        ("llama3_1", '{"name": "Ada", "parameters": {}}', ("", '{"name": "Ada", "parameters": {}}', [])),
        ("llama3_1", '{"name": "Ada"}', ("", '{"name": "Ada"}', [])),
        ("gemma4", "A<|channel>thought\nHm.<channel|>B", ("Hm.", "AB", [])),
        (
            "gemma4",
            '<|tool_call>call:f{ <|"|>a<|"|>: 1, x:y: None}<tool_call|>',
            ("", "", [("f", {"a": 1, "x:y": None})]),
        ),
        (
            "qwen3_5_think",
            "</think><tool_call><function=f><parameter=a>1</parameter><parameter=n>one</parameter></function>",
            ("", "", [("f", {"a": "1", "n": "one"})]),
        ),
        (
            "gptoss",
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|><|start|>assistant"
            '<|channel|>commentary to=functions.f<|message|>{"n":1}',
            ("", "Wait.", [("f", {}), ("f", {"n": 1})]),
        ),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>fin",
            ("Hm.", "", []),
        ),
        ("gptoss", "No header.", ("", "No header.", [])),
    ],
)
def test_what_models_write_besides_their_templates_way(name, reply, expected):
    assert parse(chat(name), reply) == expected


def test_options_decide_which_calls_count():
    two = f"{call('qwen3')}\n{call('qwen3')}"
    assert parse(chat("qwen3"), two)[2] == [CALL, CALL]
    assert parse(prompt("qwen3", tools=TOOLS, parallel_tool_calls=False), two) == ("", "", [CALL])
    assert parse(prompt("qwen3", tools=TOOLS, tool_choice="none"), two) == ("", two, [])


@pytest.mark.parametrize("name", THINKERS)
def test_a_continued_answer_goes_on_as_content(name):
    continued = prompt(name, [USER, {"role": "assistant", "content": "It is"}], continue_final_message=True)
    assert parse(continued, " so.") == ("", " so.", [])


def work_of(parser, piece):
    """The functions called, and the text that is kept to be searched again."""
    events = []
    sys.setprofile(lambda *_: events.append(1))
    parser.add(piece)
    sys.setprofile(None)
    return len(events), parser._scanner.buffered


@each_family
@pytest.mark.parametrize("filler", ["word ", "\n", '"\\', "<"])
def test_work_for_each_piece_does_not_grow_with_the_reply(name, filler):
    for opening in ("", thought(name), thought(name) + call(name).split("x y")[0]):
        parser, work = chat(name).parser(), []
        parser.add(opening)
        for _ in range(2):
            for _ in range(300):
                parser.add(filler)
            work.append(min(work_of(parser, filler) for _ in range(3)))  # a collection may add to one
        assert work[0] == work[1]
