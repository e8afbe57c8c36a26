"""Reduces a JSON schema to the keywords that a grammar can enforce.

Schemas that libraries generate are full of keywords that llguidance refuses. Most of them constrain nothing.
"""

import re
from contextlib import suppress
from typing import Any

from leadout.text.schemas import Schema, follow_reference

# llguidance enforces these. To JSON Schema, any other format is only an annotation.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "$comment"})
# The keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
_SCHEMA_KEYWORDS = frozenset(
    {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
)
_SCHEMA_MAP_KEYWORDS = frozenset({"properties", "patternProperties", "$defs", "definitions"})
_UNSUPPORTED = frozenset(
    {
        *("not", "if", "then", "else"),
        *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
        *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
        *("$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor"),
    }
)
_ESCAPE_OR_LOOK_AROUND = re.compile(r"\\.|\(\?<?[=!]", re.DOTALL)
_UNSUPPORTED_ESCAPES = "bBk123456789"  # word boundaries and backreferences


def simplify_schema(schema: Schema, strict: bool) -> Schema:
    """Return a copy of a schema without the keywords that constrain nothing or cannot be enforced.

    If `strict`, a keyword that cannot be enforced raises a ValueError that names it.
    """
    unions: list[dict[str, Any]] = []
    simplified = _simplify(schema, strict, unions)
    for union in unions:
        _require_tag(union, simplified)
        del union["discriminator"]  # llguidance cannot follow a recursive reference beside any other keyword
    return simplified


def _simplify(schema: Schema, strict: bool, unions: list[dict[str, Any]]) -> Schema:
    """Simplify a schema or a list of them, and add each tagged union in the result to `unions`."""
    if isinstance(schema, list):
        return [_simplify(item, strict, unions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {}
    for keyword, value in schema.items():
        if _constrains_nothing(keyword, schema):
            continue
        if not _can_enforce(keyword, schema):
            if strict:
                raise ValueError(_explain(keyword))
            continue
        if keyword in _SCHEMA_KEYWORDS:
            value = _simplify(value, strict, unions)
        elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            value = {name: _simplify(item, strict, unions) for name, item in value.items()}
        result[keyword] = value
    if "discriminator" in result:
        unions.append(result)
    return result


def _constrains_nothing(keyword: str, schema: dict[str, Any]) -> bool:
    """Whether `keyword` can be dropped from `schema`: it has no effect there, or is an unknown format."""
    value = schema[keyword]
    match keyword:
        case "format":
            return value not in _FORMATS
        case "uniqueItems" | "not":
            return value is False
        case "minProperties":
            return value == 0
        case "propertyNames":  # a name is always a string
            return _allows_anything(value) or _without_annotations(value) == {"type": "string"}
        case "unevaluatedItems" | "unevaluatedProperties":
            return _allows_anything(value)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return value == {}
        case "if":
            return "then" not in schema and "else" not in schema
        case "then" | "else":
            return "if" not in schema
        case "minContains" | "maxContains":
            return "contains" not in schema
        case "$dynamicAnchor" | "$recursiveAnchor":
            return True
    return False


def _can_enforce(keyword: str, schema: dict[str, Any]) -> bool:
    value = schema[keyword]
    if keyword == "pattern" and isinstance(value, str):
        for syntax in _ESCAPE_OR_LOOK_AROUND.findall(value):
            if syntax[0] == "(" or syntax[1] in _UNSUPPORTED_ESCAPES:
                return False
    if keyword in ("minProperties", "maxProperties"):
        # llguidance cannot count optional properties.
        required = set(schema.get("required", []))
        return required.issuperset(schema.get("properties", {}))
    return keyword not in _UNSUPPORTED


def _explain(keyword: str) -> str:
    if keyword == "pattern":
        return "pattern is not supported with look-around, word boundaries or backreferences."
    if keyword in ("minProperties", "maxProperties"):
        return f"{keyword} is not supported beside optional properties."
    return f"{keyword} is not supported."


def _allows_anything(schema: Schema) -> bool:
    return schema is True or _without_annotations(schema) == {}


def _without_annotations(schema: Schema) -> Schema:
    if not isinstance(schema, dict):
        return schema
    return {keyword: value for keyword, value in schema.items() if keyword not in _ANNOTATIONS}


def _require_tag(union: dict[str, Any], root: Schema) -> None:
    """Make a tagged union's tag required in each of its branches, and the union an `anyOf`.

    pydantic leaves a tag that has a default out of `required`, although it cannot read the union without it.
    The tag is also what keeps the branches from overlapping, which llguidance must know to enforce `oneOf`.
    """
    match union:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(branches)} if "anyOf" not in union:
            union["anyOf"] = union.pop("oneOf")
        case {"discriminator": {"propertyName": str(tag)}, "anyOf": list(branches)}:
            pass
        case _:
            return
    for branch in branches:
        if isinstance(branch, dict) and isinstance(branch.get("$ref"), str):
            with suppress(ValueError):  # compiling the grammar will report it
                branch = follow_reference(branch["$ref"], root)
        if isinstance(branch, dict) and tag in branch.get("properties", {}):
            required = branch.get("required", [])
            if tag not in required:
                branch["required"] = [*required, tag]
