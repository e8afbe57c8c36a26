"""Holds a tree against a schema at every depth, because Serve drops a misspelt key without a word."""

import difflib
import math
import warnings
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, TypeAdapter, ValidationError

from leadout.errors import StartupError

Tree = dict[str, Any]
T = TypeVar("T")
_adapter: Any = cache(TypeAdapter)


def conform(value: Any, kind: Any, where: str, blocks: Mapping[str, Any] = {}) -> Any:
    """A copy with quoted numbers read and empty keys dropped. Unknown keys are refused.

    `kind` is a type, or a dict of types by key. `blocks` has the kinds of keys that a schema leaves open.
    """
    kinds = _alternatives(kind)
    if isinstance(value, dict):
        if known := next(filter(None, map(keys_of, kinds)), None):
            refuse_unknown(value, known, where)
            return {
                key: conform(item, blocks.get(key, known[key]), _join(where, key), blocks)
                for key, item in value.items()
                if item is not None or key == "route_prefix"  # the one key whose null is not its default
            }
        item_kind = _item_kind(kinds, dict)
        return {key: conform(item, item_kind, _join(where, key), blocks) for key, item in value.items()}
    if value is not None and any(map(keys_of, kinds)):
        raise StartupError(f"{where} must hold keys and values, not {value!r}.")
    if isinstance(value, list):
        item_kind = _item_kind(kinds, list, tuple)
        return [conform(item, item_kind, _join(where, index), blocks) for index, item in enumerate(value)]
    if int in kinds or float in kinds:
        return _number(value, where)
    if str in kinds and not isinstance(value, str | None):
        raise StartupError(f"{where} must be text, and YAML reads it as {value}. Put it in quotes.")
    return value


def validate(kind: type[T], value: Any, where: str) -> T:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return _adapter(kind).validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        key, cause = _join(where, *first["loc"]), first["msg"].removeprefix("Value error, ")
        if first["type"] == "literal_error":
            choices = first["ctx"]["expected"].replace(",", "").replace(" or ", " ").replace("'", "").split()
            cause = f"{first['input']} is not known. {_hint(first['input'], choices)}"
        raise StartupError(f"{key or 'config'}: {cause}") from error
    except (TypeError, AttributeError, ImportError) as error:  # Serve's validators let these escape
        raise StartupError(f"{where or 'config'}: {error}") from error


def refuse_unknown(given: Iterable[Any], known: Collection[str], where: str) -> None:
    for key in given:
        if key not in known:
            raise StartupError(f"{where or 'config'}: {key} is not known. {_hint(key, known)}")


def keys_of(kind: Any) -> dict[str, Any]:
    """The type of each key of a block. Empty for any other kind."""
    if isinstance(kind, dict):
        return kind
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    return get_type_hints(kind) if is_dataclass(kind) else {}


def _hint(word: Any, known: Collection[str]) -> str:
    nearest = difflib.get_close_matches(str(word).lower(), lowered := {k.lower(): k for k in known}, n=1)
    return f"Did you mean {lowered[nearest[0]]}?" if nearest else f"Choose from {', '.join(known)}."


def _alternatives(kind: Any) -> list[Any]:
    if get_origin(kind) is Annotated:
        return _alternatives(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [each for part in get_args(kind) for each in _alternatives(part)]
    return [kind]


def _item_kind(kinds: list[Any], *containers: type) -> Any:
    return next(
        (get_args(each)[-1] for each in kinds if get_origin(each) in containers and get_args(each)), Any
    )


def _number(value: Any, where: str) -> Any:
    if isinstance(value, str):  # quoted, or spelt like 1e9, which YAML takes for text
        with suppress(ValueError):
            value = int(number) if (number := float(value)).is_integer() else number
    if isinstance(value, bool) or (isinstance(value, float) and not math.isfinite(value)):
        raise StartupError(f"{where} must be a finite number, not {str(value).lower()}.")
    return value


def _join(*parts: Any) -> str:
    return ".".join(str(part) for part in parts if part != "")
