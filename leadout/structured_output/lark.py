"""Builds a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping

from leadout.structured_output.grammar import MAX_GRAMMAR_LENGTH
from leadout.text.schemas import Schema

ANY_TEXT = "/(?s:.*)/"

_TAG = re.compile(r"(<[^<>]+>)")
_RULE_OVERHEAD = 20  # characters, for a rule's name
# With free whitespace, a model that is kept from what it wanted to write can pad for ever.
_JSON_OPTIONS = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}


class LarkBuilder:
    """Collects a grammar's rules. Its methods return Lark expressions, and add the rules that those use.

    `added_tokens` gives the ids of the tokenizer's added tokens, which llguidance never matches as text.
    """

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._rules: dict[str, str] = {}
        self._length = 0

    def build(self, start: str) -> str:
        """Return the text of the grammar that begins with the expression `start`."""
        lines = [f"start: {start}"]
        lines += [f"{name}: {body}" for name, body in self._rules.items()]
        return "\n".join(lines)

    def rule(self, body: str) -> str:
        """Add a rule, and return its name."""
        name = f"rule_{len(self._rules)}"
        self.define(name, body)
        return name

    def lexeme(self, body: str) -> str:
        """Add a rule that is matched as one lexeme, which Lark marks by capitals, and return its name."""
        name = f"TEXT_{len(self._rules)}"
        self.define(name, body)
        return name

    def define(self, name: str, body: str) -> None:
        """Set a rule's body. Raise ValueError if the grammar is then too long, as references can make it."""
        self._length += len(body) + _RULE_OVERHEAD
        if self._length > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"Its grammar is longer than {MAX_GRAMMAR_LENGTH} characters.")
        self._rules[name] = body

    @property
    def num_rules(self) -> int:
        return len(self._rules)

    def truncate(self, num_rules: int) -> None:
        """Drop all but the first rules. They still count towards the length, which bounds the work done."""
        while len(self._rules) > num_rules:
            self._rules.popitem()

    def is_token(self, text: str) -> bool:
        return text in self._added_tokens

    def literal(self, text: str) -> str:
        """Match exactly `text`, with each added token in it as that token."""
        parts = []
        for part in _TAG.split(text):
            if self.is_token(part):
                parts.append(f"<[{self._added_tokens[part]}]>")
            elif part:
                parts.append(json.dumps(part))
        return " ".join(parts)

    def text_without(self, marker: str, *conditions: str) -> str:
        """Match any text that does not hold `marker`, and that each of the `conditions` matches too."""
        excluded = f"~({ANY_TEXT} {json.dumps(marker)} {ANY_TEXT})"
        return self.lexeme(" & ".join([ANY_TEXT, excluded, *conditions]))

    def text_through(self, marker: str, *conditions: str) -> str:
        """Match free text, and then `marker`."""
        text = self.text_without(marker.strip(), *conditions)
        if self.is_token(marker):
            return f"{text} {self.literal(marker)}"
        return self.lexeme(f"{text} {json.dumps(marker)}")


def either(options: list[str]) -> str:
    """Match any one of the options. Raise ValueError if there are none."""
    if not options:
        raise ValueError("No value satisfies it.")
    return f"({' | '.join(options)})"


def optional(expression: str) -> str:
    return f"({expression})?"


def json_value(schema: Schema, root: Schema = None) -> str:
    """Match JSON that a schema accepts. If it is part of a larger one, its references point into `root`."""
    schema = schema | {"x-guidance": _JSON_OPTIONS}
    text = json.dumps(schema)
    if root and '"$ref"' in text:
        text = json.dumps(schema | {"$defs": {"root": root}})
        text = text.replace('"$ref": "#', '"$ref": "#/$defs/root')
    return f"%json {text}"
