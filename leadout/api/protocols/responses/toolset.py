"""Translates the tools of a Responses request into the function tools that chat templates know."""

from dataclasses import dataclass
from typing import Any

from leadout.api.body import Json
from leadout.api.protocols.adapter import MAX_TOOLS
from leadout.api.protocols.history import function_tool
from leadout.errors import InvalidRequestError

# A custom tool takes free text. No template has such tools, so the model sees a function of one string.
CUSTOM_TOOL_PARAMETER = "input"
_CUSTOM_TOOL_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_TOOL_PARAMETER: {"type": "string"}},
    "required": [CUSTOM_TOOL_PARAMETER],
}


@dataclass(frozen=True)
class ClientTool:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Toolset:
    """The tools that the model is shown. A hosted tool, which the server would have to run, is left out."""

    def __init__(self) -> None:
        self.functions: list[Json] = []
        self._client_tools: dict[str, ClientTool] = {}  # by the name that the model sees

    def add(self, tools: Any, location: str, namespace: str | None = None) -> None:
        """Add a list of tools. `location` is its dotted path in the body."""
        param = location.partition(".")[0]
        if not isinstance(tools, list):
            raise InvalidRequestError(f"{location} must be a list of tools.", param)
        for index, tool in enumerate(tools):
            match tool:
                case {"type": "function" | "custom", "name": str()}:
                    self._add_one(tool, namespace)
                case {"type": "namespace", "name": str(name)} if namespace is None:
                    self.add(tool.get("tools"), f"{location}.{index}.tools", name)
                case {"type": "function" | "custom" | "namespace"}:
                    raise InvalidRequestError(f"{location}.{index} needs a name beside its type.", param)
                case {"type": str()}:
                    continue
                case _:
                    raise InvalidRequestError(f"{location}.{index} must be an object with a type.", param)
            if len(self.functions) > MAX_TOOLS:
                raise InvalidRequestError(f"There are more than {MAX_TOOLS} tools.", param)

    def client_tool(self, name: str) -> ClientTool:
        """The tool that the model called by this name. A name that it made up is taken for a function's."""
        return self._client_tools.get(name, ClientTool(name))

    def chat_tool_choice(self, choice: str | Json | None) -> str | Json | None:
        """Translate `tool_choice`. Raises InvalidRequestError if only a hosted tool could meet it."""
        match choice:
            case None | "auto" | "none":
                return choice
            case "required" if self.functions:
                return choice
            case dict() if _is_client_tool(choice):
                return _function_reference(choice)
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
                allowed = [_function_reference(tool) for tool in tools if _is_client_tool(tool)]
                if allowed or mode == "auto":
                    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        raise InvalidRequestError(
            "tool_choice must be none or auto, or else ask for function or custom tools that are in tools. "
            "This server cannot run a hosted tool, such as web_search.",
            "tool_choice",
        )

    def _add_one(self, tool: Json, namespace: str | None) -> None:
        name = qualified_name(namespace, tool["name"])
        is_custom = tool["type"] == "custom"
        self._client_tools[name] = ClientTool(tool["name"], namespace, is_custom)
        if is_custom:
            function = function_tool(name, _describe_custom_tool(tool), _CUSTOM_TOOL_SCHEMA, None)
        else:
            function = function_tool(
                name, tool.get("description"), tool.get("parameters"), tool.get("strict")
            )
        self.functions.append(function)


def qualified_name(namespace: object, name: str) -> str:
    """The name under which the model sees a tool."""
    if namespace:
        return f"{namespace}__{name}"
    return name


def _describe_custom_tool(tool: Json) -> str:
    """A custom tool's description, followed by its grammar, which the model is shown but is not held to."""
    description = str(tool.get("description") or "")
    match tool.get("format"):
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            return (
                f"{description}\nThe {CUSTOM_TOOL_PARAMETER} must match this {syntax} grammar:\n{definition}"
            )
    return description


def _is_client_tool(tool: Any) -> bool:
    match tool:
        case {"type": "function" | "custom", "name": str()}:
            return True
    return False


def _function_reference(tool: Json) -> Json:
    return {"type": "function", "function": {"name": qualified_name(tool.get("namespace"), tool["name"])}}
