"""Writes a request's `structured_outputs` as an llguidance grammar.

Nothing is compiled here, because a user's grammar can hang llguidance. `MatcherPool` validates the result.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from leadout.errors import InvalidRequestError
from leadout.structured_output.json_schema import simplify_schema
from leadout.structured_output.params import StructuredOutputsParams
from leadout.structured_output.protocol import summarize_error

MAX_GRAMMAR_LENGTH = 1 << 20  # characters
TOO_LONG = f"it is longer than {MAX_GRAMMAR_LENGTH} characters"

# With free whitespace, a model can go on writing nothing else. Fixed, it is forced, and so drafted for free.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def grammar_from_params(params: StructuredOutputsParams, param: str) -> str:
    """Return the grammar of a constraint. An InvalidRequestError names `param`."""
    from llguidance import LLMatcher

    try:
        if params.regex is not None:
            return LLMatcher.grammar_from_regex(_check_text(params.regex))
        if params.choice is not None:
            return LLMatcher.grammar_from_lark(_choices_as_lark(params.choice))
        if params.grammar is not None:
            # The matcher process converts it, since converting GBNF can take as long as compiling.
            return json.dumps({"grammars": [{"gbnf_or_lark": _check_text(params.grammar)}]})
        schema = {"type": "object"} if params.json is None else params.json
        defaults: Any = _JSON_LAYOUT | {"coerce_one_of": not params.strict}
        return LLMatcher.grammar_from_json_schema(_schema_text(schema, params.strict), defaults=defaults)
    except (ValueError, TypeError, RecursionError) as error:
        raise grammar_error(param, str(error)) from error


def grammar_error(param: str, cause: str) -> InvalidRequestError:
    """Return the error for a request whose constraint `param` cannot be enforced."""
    return InvalidRequestError(
        f"{param} cannot be enforced: {summarize_error(cause)}", param, "cannot_be_enforced"
    )


def _choices_as_lark(choices: Sequence[str]) -> str:
    if len(choices) > MAX_GRAMMAR_LENGTH // len('"" | '):  # without spending seconds to write them out
        raise ValueError(TOO_LONG)
    if isinstance(choices, str) or not choices or not all(isinstance(choice, str) for choice in choices):
        raise ValueError("choice must be a list of one or more strings")
    return _check_text(f"start: {' | '.join(map(json.dumps, choices))}")


def _schema_text(schema: str | Mapping[str, Any], strict: bool) -> str:
    text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    _check_text(text)
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        return text  # llguidance will say what is wrong with it
    return json.dumps(simplify_schema(parsed, strict), allow_nan=False)


def _check_text(text: str) -> str:
    if not isinstance(text, str):
        raise TypeError("it must be a string")
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise ValueError(TOO_LONG)
    text.encode()  # fails on a lone surrogate
    return text
