"""Validates a request's `tools`, and applies its `tool_choice` to them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from leadout.errors import InvalidRequestError

Function = dict[
    str, Any
]  # the `function` of a tool: its name, and perhaps description, parameters and strict

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class ToolSelection:
    """Which of a request's tools the prompt shows, and which the reply may call."""

    shown: list[Function]
    allowed: list[Function]
    must_call: bool = False
    single_call: bool = False


def select_tools(
    tools: Sequence[Mapping[str, Any]] | None, tool_choice: str | Mapping[str, Any] | None
) -> ToolSelection:
    """Apply `tool_choice` to `tools`. Raise InvalidRequestError if either is malformed."""
    by_name = _validate_tools(tools or [])
    functions = list(by_name.values())
    match tool_choice:
        case "none":
            return ToolSelection(functions, [])
        case None | "auto":
            return ToolSelection(functions, functions)
        case "required" if functions:
            return ToolSelection(functions, functions, must_call=True)
        case {"type": "function", "function": {"name": str(name)}} if name in by_name:
            return ToolSelection(functions, [by_name[name]], must_call=True, single_call=True)
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*some]},
        }:
            names = {_function_name(tool) for tool in some}
            allowed = [function for function in functions if function["name"] in names]
            if len(allowed) == len(names) and (allowed or mode == "auto"):
                return ToolSelection(allowed, allowed, must_call=mode == "required")
    message = "tool_choice must be none or auto, or else ask for functions that are in tools."
    raise InvalidRequestError(message, "tool_choice")


def _validate_tools(tools: Sequence[Mapping[str, Any]]) -> dict[str, Function]:
    """Check each tool's name and parameters, and return the functions by name, without their null keys."""
    by_name: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        name = _function_name(tool)
        if not name or not _NAME.fullmatch(name) or name in by_name:
            raise InvalidRequestError(
                f"tools.{index} must have the type function, and a name of its own: up to 128 letters, "
                "digits and _-.:/",
                "tools",
            )
        function = {key: value for key, value in tool["function"].items() if value is not None}
        schema = function.get("parameters", {})
        if not isinstance(schema, dict) or schema.get("type", "object") != "object":
            raise InvalidRequestError(f"The parameters of {name} must be the schema of an object.", "tools")
        by_name[name] = function
    return by_name


def _function_name(tool: Any) -> str | None:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return None
