"""Structured output: writes a constraint as a grammar, and vets it in a process of its own."""

import json
from typing import Any

from leadout.errors import InvalidRequestError
from leadout.structured_output.params import StructuredOutputsParams
from leadout.structured_output.protocol import summarize_error

LONGEST_GRAMMAR = 1 << 20  # characters
_TOO_LONG = f"it is longer than {LONGEST_GRAMMAR} characters"
# With free whitespace, a model can go on writing nothing else. Fixed, it is forced, and so guessed for free.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_from_params(wanted: StructuredOutputsParams, param: str) -> str:
    from llguidance import LLMatcher

    try:
        if wanted.regex is not None:
            return LLMatcher.grammar_from_regex(_bounded(wanted.regex))
        if (choices := wanted.choice) is not None:
            if len(choices) > LONGEST_GRAMMAR // len('"" | '):  # without spending seconds to write them out
                raise ValueError(_TOO_LONG)
            if isinstance(choices, str) or not choices or not all(isinstance(each, str) for each in choices):
                raise ValueError("choice must be a list of one or more strings")
            return LLMatcher.grammar_from_lark(_bounded(f"start: {' | '.join(map(json.dumps, choices))}"))
        schema = {"type": "object"} if wanted.json is None else wanted.json
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        return LLMatcher.grammar_from_json_schema(_bounded(text), defaults=_LAYOUT)
    except (ValueError, TypeError, RecursionError) as error:
        raise _refusal(param, str(error)) from error


def _bounded(text: str) -> str:
    if len(text) > LONGEST_GRAMMAR:
        raise ValueError(_TOO_LONG)
    return text


def _refusal(param: str, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} cannot be enforced: {summarize_error(cause)}", param)
