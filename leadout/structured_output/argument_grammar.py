"""Writes the grammar of a tool call's arguments in the syntaxes that are not JSON: Qwen's and Gemma's."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from leadout.structured_output.lark import ANY_TEXT, LarkBuilder, either, json_value, optional
from leadout.text.formats import GEMMA_QUOTE, PYTHON_CONSTANTS
from leadout.text.schemas import Schema, alternatives

# llguidance enforces these in JSON, but the grammars below do not.
_JSON_ONLY_KEYWORDS = ("prefixItems", "minProperties", "maxProperties", "patternProperties")
_ANCHORED_PATTERN = re.compile(r"(\^?)((?:\\.|.)*?)(\$?)", re.DOTALL)


class ArgumentGrammar(ABC):
    """Writes the grammar of one tool's arguments. Its methods return Lark expressions.

    They raise ValueError for a schema that cannot be enforced. A keyword that only JSON supports is such an
    error if `strict`, and is otherwise ignored.
    """

    _before_key: str
    _after_key: str
    _separator: str  # a Lark expression

    def __init__(self, lark: LarkBuilder, root: Schema, strict: bool) -> None:
        self._lark = lark
        self._root = root
        self._strict = strict
        # By the schema's id: its rule, and the schema itself, so that the id is not reused.
        self._value_rules: dict[int, tuple[str, Schema]] = {}

    def arguments(self) -> str:
        """Match the members of the tool's top-level object."""
        objects = [option for option in alternatives(self._root, self._root) if "enum" not in option]
        return either([self._members(option) for option in objects])

    @abstractmethod
    def _alternative(self, schema: dict[str, Any]) -> str:
        """Match a value of a schema that has either an `enum` or a single `type`."""

    def _order_keys(self, keys: list[str]) -> list[str]:
        """Put an object's keys in the order in which the template showed them to the model."""
        return keys

    def _value(self, schema: Schema) -> str:
        if id(schema) not in self._value_rules:
            name = self._lark.rule("")  # named before it is written, because it may refer to itself
            self._value_rules[id(schema)] = name, schema
            options = [self._alternative(option) for option in alternatives(schema, self._root)]
            self._lark.define(name, either([self._lark.rule(option) for option in options]))
        return self._value_rules[id(schema)][0]

    def _members(self, schema: dict[str, Any]) -> str:
        """Match an object's declared properties or, if it declares none, any."""
        self._check_keywords(schema)
        required = dict.fromkeys(schema.get("required", []))
        others = schema.get("additionalProperties", True)
        declared = schema.get("properties", {})
        declared = declared | {key: others for key in required if key not in declared}
        if declared:
            return self._declared_members(declared, set(required))
        if "patternProperties" in schema:
            return self._free_members(True)
        if others is False or (others is True and "properties" in schema):
            return '""'
        return self._free_members(others)

    def _declared_members(self, declared: dict[str, Schema], required: set[str]) -> str:
        """Match the `declared` properties in a fixed order, of which all but the `required` may be absent."""
        keys = [key for key, schema in declared.items() if schema is not False or key in required]
        # Both match the members from some key on: `first` if none came before, and `later` after a separator.
        first = '""'
        later = '""'
        for key in reversed(self._order_keys(keys)):
            label = self._lark.literal(self._before_key + key + self._after_key)
            member = f"{label} {self._value(declared[key])}"
            if key in required:
                first = self._lark.rule(f"{member} {later}")
                later = self._lark.rule(f"{self._separator} {member} {later}")
            else:
                first = self._lark.rule(f"{member} {later} | {first}")
                later = self._lark.rule(f"({self._separator} {member})? {later}")
        return first

    def _free_members(self, schema: Schema) -> str:
        literal = self._lark.literal
        member = rf"{literal(self._before_key)} /[\w.-]+/ {literal(self._after_key)} {self._value(schema)}"
        return optional(f"{member} ({self._separator} {member})*")

    def _check_keywords(self, schema: dict[str, Any]) -> None:
        for keyword in _JSON_ONLY_KEYWORDS:
            if self._strict and keyword in schema:
                raise ValueError(f"{keyword} is not supported in this model's syntax.")


class QwenXmlArguments(ArgumentGrammar):
    """The grammar of `<parameter=key>value</parameter>`, where a string is bare and other values are JSON."""

    _before_key = "<parameter="
    _after_key = ">\n"
    _separator = ""

    def _alternative(self, schema: dict[str, Any]) -> str:
        end = "\n</parameter>\n"
        if schema.get("type") == "string":
            return self._lark.text_through(end, *_string_conditions(schema))
        if "enum" in schema:
            texts = [_as_xml(value) for value in schema["enum"]] + _python_constants(schema)
            return either([json.dumps(text + end) for text in texts])
        options = [json_value(schema, self._root), *map(json.dumps, _python_constants(schema))]
        return f"{either(options)} {self._lark.literal(end)}"


class GemmaArguments(ArgumentGrammar):
    """The grammar of `key:value,key:value`, which is JSON with bare keys and a token for a quote."""

    _before_key = ""
    _after_key = ":"
    _separator = '","'

    def _order_keys(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower)

    def _alternative(self, schema: dict[str, Any]) -> str:
        match schema.get("type"):
            case "string":
                text = self._lark.text_through(GEMMA_QUOTE, *_string_conditions(schema))
                return f"{self._lark.literal(GEMMA_QUOTE)} {text}"
            case "object":
                return f'"{{" {self._members(schema)} "}}"'
            case "array":
                return f'"[" {self._items(schema)} "]"'
            case None:
                options = [self._lark.literal(_as_gemma(value)) for value in schema["enum"]]
            case _:
                options = [json_value(schema, self._root)]
        if "None" in _python_constants(schema):
            options.append('"None"')
        return either(options)

    def _items(self, schema: dict[str, Any]) -> str:
        self._check_keywords(schema)
        item_schema = True if "prefixItems" in schema else schema.get("items", True)
        if schema.get("maxItems") == 0 or item_schema is False:
            return ""
        item = self._value(item_schema)
        min_items = int(schema.get("minItems", 0))
        max_further = int(schema["maxItems"]) - 1 if "maxItems" in schema else ""
        items = item
        if max_further != 0:
            items += f' ("," {item}){{{max(min_items - 1, 0)},{max_further}}}'
        return items if min_items else optional(items)


def _python_constants(schema: dict[str, Any]) -> list[str]:
    """Return Python's spellings of the constants that a schema allows."""
    by_type: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
    allowed = schema.get("enum") or by_type.get(schema.get("type", ""), [])
    return [
        word for word, constant in PYTHON_CONSTANTS.items() if any(value is constant for value in allowed)
    ]


def _string_conditions(schema: dict[str, Any]) -> list[str]:
    """Return a regex for each of a string's constraints: its length and its pattern."""
    from llguidance import regex_to_lark

    conditions = []
    if "minLength" in schema or "maxLength" in schema:
        min_length = int(schema.get("minLength", 0))
        max_length = int(schema["maxLength"]) if "maxLength" in schema else ""
        conditions.append(f"/(?s:.{{{min_length},{max_length}}})/")
    if schema.get("pattern"):
        parts = _ANCHORED_PATTERN.fullmatch(schema["pattern"])
        assert parts
        # A pattern may match anywhere in the string, unless it is anchored.
        before = "" if parts[1] else ANY_TEXT
        after = "" if parts[3] else ANY_TEXT
        conditions.append(f"({before} /({regex_to_lark(parts[2], 'dw')})/ {after})")
    return conditions


def _as_xml(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


def _as_gemma(value: Any) -> str:
    if isinstance(value, dict):
        members = [f"{key}:{_as_gemma(value[key])}" for key in sorted(value, key=str.lower)]
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_as_gemma, value)) + "]"
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    return json.dumps(value)
