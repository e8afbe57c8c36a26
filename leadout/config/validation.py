"""Checks parsed YAML against a schema at every depth, because Serve silently drops a misspelt key.

`normalize` runs before pydantic because `extra="forbid"` cannot do its job. Serve types blocks such as
`autoscaling_config` as plain dicts, so pydantic never sees their keys. It also reads `port: yes` as 1,
and refuses both `1e9` for an integer and an empty key that should take its default.
"""

import difflib
import math
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, TypeAdapter, ValidationError

from leadout.errors import StartupError

Tree = dict[str, Any]  # a mapping as parsed from YAML or JSON
T = TypeVar("T")

_type_adapter: Any = cache(TypeAdapter)


def normalize(value: Any, schema: Any, path: str, key_schemas: Mapping[str, Any] = {}) -> Any:
    """Return a copy of `value` with quoted numbers parsed and empty keys dropped. Refuse unknown keys.

    Args:
        schema: A type, or a dict of types by key.
        path: The dotted path of `value` in the file, for error messages.
        key_schemas: Schemas that replace the declared type of these keys, at any depth.
    """
    types = _union_members(schema)
    fields = _fields_of_first_block(types)
    if isinstance(value, dict) and fields:
        return _normalize_block(value, fields, path, key_schemas)
    if isinstance(value, dict):
        item_type = _item_type(types, dict)
        return {key: normalize(item, item_type, _join(path, key), key_schemas) for key, item in value.items()}
    if fields and value is not None:
        raise StartupError(f"{path} must hold keys and values, not {value!r}.")
    if isinstance(value, list):
        item_type = _item_type(types, list, tuple)
        return [
            normalize(item, item_type, _join(path, index), key_schemas) for index, item in enumerate(value)
        ]
    if int in types or float in types:
        return _normalize_number(value, path)
    if str in types and not isinstance(value, str | None):
        raise StartupError(f"{path} must be text, and YAML reads it as {value}. Put it in quotes.")
    return value


def validate(schema: type[T], value: Any, path: str) -> T:
    """Build a `schema` from `value` with pydantic. Its first complaint becomes a one-line error."""
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return _type_adapter(schema).validate_python(value)
    except ValidationError as error:
        raise StartupError(_describe_first_error(error, path)) from error
    except (TypeError, AttributeError, ImportError) as error:  # Serve's validators let these escape
        raise StartupError(f"{path or 'config'}: {error}") from error


def refuse_unknown(given: Iterable[Any], known: Collection[str], path: str) -> None:
    """Raise on the first name that is not in `known`, and suggest the nearest one that is."""
    for name in given:
        if name not in known:
            raise StartupError(f"{path or 'config'}: {name} is not known. {_suggestion(name, known)}")


def field_types(schema: Any) -> dict[str, Any]:
    """Return the type of each key of a pydantic model, a dataclass or a dict schema. Others have none."""
    if isinstance(schema, dict):
        return schema
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        return {name: field.annotation for name, field in schema.model_fields.items()}
    if is_dataclass(schema):
        return get_type_hints(schema)
    return {}


def _normalize_block(block: Tree, fields: dict[str, Any], path: str, key_schemas: Mapping[str, Any]) -> Tree:
    refuse_unknown(block, fields, path)
    normalized = {}
    for key, item in block.items():
        # An empty key takes its default. Only `route_prefix: null` has a meaning of its own.
        if item is None and key != "route_prefix":
            continue
        normalized[key] = normalize(item, key_schemas.get(key, fields[key]), _join(path, key), key_schemas)
    return normalized


def _normalize_number(value: Any, path: str) -> Any:
    if isinstance(value, str):  # quoted, or spelt like 1e9, which YAML takes for text
        try:
            value = float(value)
        except ValueError:
            return value  # `validate` decides whether the key also takes words
        if value.is_integer():
            value = int(value)
    if isinstance(value, bool) or (isinstance(value, float) and not math.isfinite(value)):
        raise StartupError(f"{path} must be a finite number, not {str(value).lower()}.")
    return value


def _describe_first_error(error: ValidationError, path: str) -> str:
    first = error.errors()[0]
    if first["type"] == "literal_error":
        expected = first["ctx"]["expected"]  # as in "'a', 'b' or 'c'"
        choices = expected.replace(",", "").replace(" or ", " ").replace("'", "").split()
        cause = f"{first['input']} is not known. {_suggestion(first['input'], choices)}"
    else:
        cause = first["msg"].removeprefix("Value error, ")
    return f"{_join(path, *first['loc']) or 'config'}: {cause}"


def _suggestion(name: Any, known: Collection[str]) -> str:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]}?"
    return f"Choose from {', '.join(known)}."


def _union_members(schema: Any) -> list[Any]:
    """Flatten unions and strip `Annotated`, leaving the plain types that a value may have."""
    if get_origin(schema) is Annotated:
        return _union_members(get_args(schema)[0])
    if get_origin(schema) not in (Union, UnionType):
        return [schema]
    members = []
    for argument in get_args(schema):
        members += _union_members(argument)
    return members


def _fields_of_first_block(types: list[Any]) -> dict[str, Any]:
    """Return the fields of the first of `types` that has named keys."""
    for candidate in types:
        fields = field_types(candidate)
        if fields:
            return fields
    return {}


def _item_type(types: list[Any], *containers: type) -> Any:
    """Return the item type of the first of `types` that is one of `containers`, or else `Any`."""
    for candidate in types:
        if get_origin(candidate) in containers and get_args(candidate):
            return get_args(candidate)[-1]
    return Any


def _join(*parts: Any) -> str:
    return ".".join(str(part) for part in parts if part != "")
