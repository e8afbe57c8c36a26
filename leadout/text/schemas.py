"""Takes a JSON schema apart, for the tool call formats whose arguments are not JSON."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = Any  # whatever a client sent as one

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_ANNOTATIONS = frozenset({"title", "description", "default", "examples", "$defs"})
# References can loop, or fan out without end, so the work on one schema is bounded.
_MAX_STEPS = 1000
_MAX_COPIED_KEYS = 100_000
_TOO_LARGE = "Its references loop, or it has too many alternatives."


def alternatives(schema: Schema, root: Schema) -> Iterator[Schema]:
    """Yield the alternatives that a schema allows, each with either an `enum` or a single `type`.

    References into `root` are followed, and `allOf` is merged. It raises ValueError if that fails.
    """
    pending = [schema]
    copied_keys = 0
    for _ in range(_MAX_STEPS):
        if not pending:
            return
        current = pending.pop()
        copied_keys += _size(current)
        if copied_keys > _MAX_COPIED_KEYS:
            raise ValueError(_TOO_LARGE)
        match current:
            case {"$ref": str(pointer), **rest}:
                pending.append(_intersect(rest, follow_reference(pointer, root)))
            case {"allOf": [*others, last], **rest}:
                if others:
                    rest["allOf"] = others
                pending.append(_intersect(rest, last))
            case {"anyOf": list(options), **rest} | {"oneOf": list(options), **rest}:
                copied_keys += len(options) * len(rest) + sum(map(_size, options))
                if copied_keys > _MAX_COPIED_KEYS:
                    raise ValueError(_TOO_LARGE)
                pending.extend(_intersect(rest, option) for option in reversed(options))
            case {"const": value}:
                yield {"enum": [value]}
            case {"enum": values}:
                yield {"enum": values if isinstance(values, list) else []}
            case {"type": str()}:
                yield current
            case {"type": list(names)}:
                yield from (current | {"type": name} for name in names if isinstance(name, str))
            case dict():
                yield from (current | {"type": name} for name in _TYPES)
            case True:
                pending.append({})
    raise ValueError(_TOO_LARGE)


def declared_properties(root: Schema) -> dict[str, Schema]:
    """Return the properties that any alternative of a schema declares, or none if it cannot be read."""
    properties: dict[str, Schema] = {}
    try:
        for option in alternatives(root, root):
            if isinstance(option.get("properties"), dict):
                properties.update(option["properties"])
    except ValueError:
        return {}
    return properties


def follow_reference(pointer: str, root: Schema) -> Schema:
    """Return the part of `root` that a `$ref` points to. Raise ValueError if there is none."""
    target = root
    try:
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)]
            else:
                target = target[step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError) as error:
        raise ValueError(f"{pointer} is not in the schema.") from error
    return target


def _size(schema: Schema) -> int:
    if isinstance(schema, dict):
        return 1 + len(schema)
    return 1


def _intersect(first: Schema, second: Schema) -> Schema:
    """Return a schema that allows only what both of two schemas allow."""
    if not isinstance(second, dict):
        return first if second else False
    merged = first | second
    for keyword in (first.keys() & second.keys()) - _ANNOTATIONS:
        left = first[keyword]
        right = second[keyword]
        if keyword == "required" and isinstance(left, list) and isinstance(right, list):
            merged[keyword] = left + right
        elif keyword == "properties" and isinstance(left, dict) and isinstance(right, dict):
            shared = {name: {"allOf": [left[name], right[name]]} for name in left if name in right}
            merged[keyword] = left | right | shared
        elif left != right:
            raise ValueError(f"It combines two values of {keyword}, which this model's syntax cannot do.")
    return merged
