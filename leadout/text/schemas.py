"""Takes a JSON schema apart, for the formats whose arguments are not JSON."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Schema = Any

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_STEPS, _MOST_KEYS = 1000, 100_000  # references can loop, or fan out without end


def branches(schema: Schema, root: Schema) -> Iterator[Schema]:
    """The alternatives of a schema, with references followed. Each has an `enum`, or else one `type`."""
    pending, copied = [schema], 0
    for _ in range(_MOST_STEPS):
        if not pending:
            return
        if (copied := copied + _size(pending[-1])) > _MOST_KEYS:
            break
        match pending.pop():
            case {"$ref": str(pointer), **rest}:
                pending.append(_both(rest, _follow(pointer, root)))
            case {"allOf": [*parts, last], **rest}:
                pending.append(_both(rest | {"allOf": parts} if parts else rest, last))
            case {"anyOf": list(options), **rest} | {"oneOf": list(options), **rest}:
                if (copied := copied + len(options) * len(rest) + sum(map(_size, options))) > _MOST_KEYS:
                    break
                pending += (_both(rest, option) for option in reversed(options))
            case {"const": value}:
                yield {"enum": [value]}
            case {"enum": values}:
                yield {"enum": values if isinstance(values, list) else []}
            case {"type": str(kind), **rest}:
                yield rest | {"type": kind}
            case {"type": list(kinds), **rest}:
                yield from (rest | {"type": kind} for kind in kinds if isinstance(kind, str))
            case dict(rest):
                yield from (rest | {"type": kind} for kind in _TYPES)
            case True:
                pending.append({})
    raise ValueError("Its references loop, or it has too many alternatives.")


def properties(root: Schema) -> dict[str, Schema]:
    try:
        declared = [branch.get("properties") for branch in branches(root, root)]
    except ValueError:  # a call is still a call
        return {}
    return {key: value for each in declared if isinstance(each, dict) for key, value in each.items()}


def _size(schema: Schema) -> int:
    return 1 + len(schema) if isinstance(schema, dict) else 1


def _follow(pointer: str, root: Schema) -> Schema:
    try:
        for step in unquote(pointer).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError) as error:
        raise ValueError(f"{pointer} is not in the schema.") from error
    return root


def _both(first: Schema, second: Schema) -> Schema:
    if not isinstance(second, dict):
        return second and first
    both = first | second
    for key in first.keys() & second.keys() - {"title", "description", "default", "examples", "$defs"}:
        match key, first[key], second[key]:
            case "required", list(some), list(more):
                both[key] = some + more
            case "properties", dict(some), dict(more):
                both[key] = some | more | {k: {"allOf": [some[k], more[k]]} for k in some if k in more}
            case _, some, more if some != more:
                raise ValueError(f"It combines two values of {key}, which this model's syntax cannot do.")
    return both
