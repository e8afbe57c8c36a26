"""Schemas as pydantic and other libraries write them."""

import json
from decimal import Decimal
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import UUID4, BaseModel, Field

from leadout.errors import InvalidRequestError
from leadout.structured_output.json_schema import simplify_schema
from leadout.structured_output.params import StructuredOutputsParams
from leadout.structured_output.resolve import resolve_grammar
from tests.text.families import FAMILIES, accepts, matcher_pool, prompt, prompt_text, tool, written

SYNTAXES = ["llama3_1", "qwen3", "qwen3_5_think", "gemma4", "gptoss"]


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"


class Branch(BaseModel):
    children: list[Annotated["Leaf | Branch", Field(discriminator="kind")]] = []
    kind: Literal["branch"] = "branch"


class Level(IntEnum):
    LOW = 1
    HIGH = 2


class Enforceable(BaseModel):
    counts: dict[str, int] = Field(json_schema_extra={"propertyNames": {"type": "string"}})
    id: UUID4
    level: Level = Level.LOW
    path: Path
    tree: Annotated[Leaf | Branch, Field(discriminator="kind")]


class Loose(Enforceable):
    unique: set[str]
    value: Decimal = Field(json_schema_extra={"pattern": r"^(?!0)\d+$"})


ENFORCEABLE = {
    "counts": {"a": 1},
    "id": "8c2f1d7e-5b1a-4c3e-9f00-0123456789ab",
    "level": 2,
    "path": "a/b",
    "tree": {"children": [{"kind": "leaf"}], "kind": "branch"},
}
LOOSE = ENFORCEABLE | {"unique": ["a"], "value": "12"}


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    return {name: matcher_pool(name, tmp_path_factory.mktemp(name)) for name in SYNTAXES}


def tools_grammar(pools, name, tools):
    return resolve_grammar(pools[name], None, prompt(name, tools=tools, tool_choice="required"))


def allows_call(name, grammar, arguments, called="f"):
    text = FAMILIES[name].thought.format("Hm.") + written(name, [tool(called)], [(called, arguments)])
    return accepts(name, grammar, text)


@pytest.mark.parametrize(
    ("model", "value", "strict"), [(Enforceable, ENFORCEABLE, True), (Loose, LOOSE, False)]
)
def test_a_reply_is_held_to_a_generated_schema(pools, model, value, strict):
    model.model_validate(value)
    params = StructuredOutputsParams(json=model.model_json_schema(), strict=strict)
    grammar = resolve_grammar(pools["qwen3"], params)
    assert accepts("qwen3", grammar, json.dumps(value))
    for fault in {"level": 3}, {"tree": {}}, {"path": 1}:
        assert not accepts("qwen3", grammar, json.dumps(value | fault))


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    ("model", "value", "strict"), [(Enforceable, ENFORCEABLE, True), (Loose, LOOSE, False)]
)
def test_a_call_is_held_to_a_generated_schema(pools, name, model, value, strict):
    grammar = tools_grammar(pools, name, [tool("f", model.model_json_schema(), strict=strict)])
    assert allows_call(name, grammar, value)
    for fault in {"level": 3}, {"tree": {}}:
        assert not allows_call(name, grammar, value | fault)


@pytest.mark.parametrize("name", SYNTAXES)
@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "^(?=a).+$"}, "pattern"),
        ({"type": "object", "propertyNames": {"maxLength": 2}}, "propertyNames"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "Unsatisfiable"),  # which only compiling finds
    ],
)
def test_only_a_strict_tool_is_refused_and_the_error_names_it(pools, name, schema, keyword):
    sound = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
    faulty = {"properties": {"a": schema}, "required": ["a"]}
    tools = [tool("f", sound, strict=True), tool("g", faulty, strict=True), tool("h", sound)]
    with pytest.raises(InvalidRequestError, match=f"strict tool g .*{keyword}") as refusal:
        tools_grammar(pools, name, tools)
    assert refusal.value.param == "tools"
    assert not any(internal in str(refusal.value) for internal in ("%json", "rule_", "start:", "^"))

    tools[1]["function"]["strict"] = False
    grammar = tools_grammar(pools, name, tools)
    value = {"array": [1, 1], "string": "b", "object": {"long": 1}, "integer": 3}[schema["type"]]
    assert allows_call(name, grammar, {"a": value}, "g")
    for called in "f", "h":
        assert allows_call(name, grammar, {"a": 1}, called)
        assert not allows_call(name, grammar, {"a": "one"}, called)


def test_many_loose_tools_that_do_not_compile_leave_a_strict_one_enforced(pools):
    faulty = {"properties": {"a": {"type": "string", "pattern": "("}}}
    tools = [tool(f"g{number}", faulty) for number in range(8)] + [tool("f", strict=True)]
    grammar = tools_grammar(pools, "qwen3", tools)
    assert allows_call("qwen3", grammar, {"a": "x"}, "g7") and allows_call("qwen3", grammar, {})
    assert not allows_call("qwen3", grammar, {"a": "x"})


def test_data_that_looks_like_a_keyword_is_kept_and_the_callers_schema_is_not_changed():
    schema = {"properties": {"format": {"const": {"not": 1}}, "if": {"enum": [{"format": "x"}]}}}
    assert simplify_schema(schema, strict=True) == schema
    generated = Enforceable.model_json_schema()
    simplify_schema(generated, strict=True)
    assert generated == Enforceable.model_json_schema()


def test_gpt_oss_is_shown_an_integer_enum_with_a_default():
    tools = [tool("f", {"properties": {"level": {"type": "integer", "enum": [1, 2], "default": 2}}})]
    assert "// default: 2" in prompt_text("gptoss", tools=tools)
