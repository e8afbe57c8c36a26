"""Reads a tool call's arguments, which a model may have left broken."""

import json
from typing import Any

INVALID_JSON_KEY = "INVALID_JSON"
_MAX_DEPTH = 100  # chat templates print arguments by recursion
_DECODER = json.JSONDecoder(strict=False)  # models leave raw line breaks in strings


def parse_arguments(text: str) -> dict[str, Any]:
    """Return the JSON object in `text`. Anything else is returned as `{"INVALID_JSON": text}`.

    A call that was cut short is not completed, because a tool must not run on half of its input.
    """
    if not text.strip():
        return {}
    try:
        arguments = load_json(text)
    except ValueError:
        return {INVALID_JSON_KEY: text}
    if not isinstance(arguments, dict):
        return {INVALID_JSON_KEY: text}
    return arguments


def load_json(text: str) -> Any:
    """Parse JSON that a model wrote. Raise ValueError unless the result can be written out again."""
    try:
        value = _DECODER.decode(text)
    except RecursionError as error:
        raise ValueError("The JSON is too deeply nested.") from error
    if _is_too_deep(value):
        raise ValueError("The JSON is too deeply nested.")
    dump_json(value).encode()  # fails on NaN, and on an escape that spells a lone surrogate
    return value


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def escape_json(text: str) -> str:
    """Escape text for use inside a JSON string, without adding the quotes."""
    return dump_json(text)[1:-1]


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(_MAX_DEPTH):
        children: list[Any] = []
        for item in level:
            if isinstance(item, dict):
                children.extend(item.values())
            elif isinstance(item, list):
                children.extend(item)
        if not children:
            return False
        level = children
    return True
