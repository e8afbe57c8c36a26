"""A rich body with any one value replaced or removed gets a reply or a 4xx, and never a server error.

Schemathesis seldom gets this deep, since messages and tools are plain objects in the OpenAPI document.
"""

import copy

import pytest

SCHEMA = {"type": "object"}
TEXT = {"type": "text", "text": "a"}
FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": SCHEMA, "strict": False}
RESPONSES_BODY = {
    "input": [
        {"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}]},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "c", "input": "a"},
        {"type": "function_call_output", "call_id": "1", "output": "a"},
    ],
    "tools": [
        {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "c"}]},
    "text": {"format": {"type": "text"}},
    "prediction": {"type": "content", "content": [TEXT]},
    "logit_bias": [[1, 2]],
}
MESSAGES_BODY = {
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": "a"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "a"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [TEXT]}]},
        {"role": "assistant", "content": "a"},
    ],
    "tools": [{"type": "custom", "name": "f", "description": "d", "input_schema": SCHEMA, "strict": False}],
    "tool_choice": {"type": "auto", "name": "f"},
    "thinking": {"type": "enabled"},
    "stop_sequences": ["a"],
}
REMOVED = object()
REPLACEMENTS = [REMOVED, None, 1.5, "", [[]], {"type": {}}, float("nan")]


def paths_in(value, path=()):
    """The path to every value inside a JSON value."""
    if isinstance(value, dict):
        keys = list(value)
    elif isinstance(value, list):
        keys = range(len(value))
    else:
        return
    for key in keys:
        yield (*path, key)
        yield from paths_in(value[key], (*path, key))


def mangled(body, path, replacement):
    body = copy.deepcopy(body)
    parent = body
    for key in path[:-1]:
        parent = parent[key]
    if replacement is REMOVED:
        del parent[path[-1]]
    else:
        parent[path[-1]] = replacement
    return body


@pytest.mark.parametrize(
    ("route", "body"), [("/v1/responses", RESPONSES_BODY), ("/v1/messages", MESSAGES_BODY)]
)
def test_no_mangled_body_is_a_server_error(scripted, route, body):
    assert scripted.call(route, body)[0] == 200
    failures = []
    for path in paths_in(body):
        for replacement in REPLACEMENTS:
            status, text = scripted.call(route, mangled(body, path, replacement))
            if status not in (200, 400) or ":NaN" in text:
                failures.append((path, replacement, status))
    assert failures == []
