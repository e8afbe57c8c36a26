"""Parses the YAML that names API keys, from a file or from the environment.

Any word of it may be a secret in the wrong place, so an error gives a line number and quotes nothing. That is
also why this walks YAML's nodes: they know their lines, and a key such as 0123 or `no` stays text.
"""

import re
from collections.abc import Collection

import yaml

from leadout.api.keys import SECRET_PATTERN, ApiKey, digest_of
from leadout.errors import StartupError

FORMAT_VERSION = 1

_TOP_LEVEL_FIELDS = ("version", "keys")
_KEY_FIELDS = ("name", "key", "priority", "max_concurrent_requests", "cache_group", "learn")
_MAX_NAME_LENGTH = 64
_MAX_PRIORITY = 8  # each level doubles a share, and the scheduler tells no more of them apart


def parse_key_file(content: bytes, origin: str) -> dict[str, ApiKey]:
    """Return the keys by their secrets, or raise a StartupError. `origin` says where `content` is from."""
    try:
        return _parse_document(yaml.compose(content, yaml.BaseLoader))
    except _Mistake as mistake:
        raise StartupError(f"{origin}, line {mistake.line}: {mistake}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = "Use only plain spaces, and put quotes around a key that starts with punctuation."
        raise StartupError(f"{origin}, line {line}: this is not valid YAML. {advice}") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):  # the last two for a bad \U escape
        raise StartupError(f"{origin} is not YAML in UTF-8.") from None


class _Mistake(Exception):
    """Something wrong at one node of the file."""

    def __init__(self, node: yaml.Node | None, problem: str) -> None:
        super().__init__(problem)
        self.line = node.start_mark.line + 1 if node else 1


def _parse_document(document: yaml.Node | None) -> dict[str, ApiKey]:
    fields = _fields(document, _TOP_LEVEL_FIELDS)
    if "version" in fields and _text(fields["version"], "version") != str(FORMAT_VERSION):
        raise _Mistake(fields["version"], f"this release reads only version {FORMAT_VERSION}")
    entries = fields.get("keys")
    # A file that has been emptied by accident must not open the server.
    if not isinstance(entries, yaml.SequenceNode) or not entries.value:
        raise _Mistake(entries or document, "`keys` must be a list of at least one key")

    keys: dict[str, ApiKey] = {}
    names: set[str] = set()
    for entry in entries.value:
        secret, key = _parse_entry(entry)
        if key.name in names:
            raise _Mistake(entry, "an earlier key has the same name")
        if secret in keys:
            raise _Mistake(entry, "an earlier name has the same key")
        names.add(key.name)
        keys[secret] = key

    for entry, key in zip(entries.value, keys.values(), strict=True):
        if key.name in keys:
            raise _Mistake(entry, "this name is also a key, and names are shown in logs and metrics")
    return keys


def _parse_entry(entry: yaml.Node) -> tuple[str, ApiKey]:
    """Return the secret and the key of one item of `keys`."""
    fields = _fields(entry, _KEY_FIELDS)
    for required in "name", "key":
        if required not in fields:
            raise _Mistake(entry, f"`{required}` is missing")

    secret = _text(fields["key"], "key")
    if not SECRET_PATTERN.fullmatch(secret):
        raise _Mistake(fields["key"], "a key must be printable ASCII with no spaces, as it goes in a header")
    name = _name(fields["name"], "name")

    priority = 0
    if "priority" in fields:
        priority = _integer(fields["priority"], "priority", -_MAX_PRIORITY, _MAX_PRIORITY)
    limit = None
    if "max_concurrent_requests" in fields:
        limit = _integer(fields["max_concurrent_requests"], "max_concurrent_requests", 1, 10**9)
    cache_group = None
    if "cache_group" in fields:
        cache_group = _name(fields["cache_group"], "cache_group")
    learn = True
    if "learn" in fields:
        learn = _boolean(fields["learn"], "learn")
    return secret, ApiKey(name, digest_of(secret), priority, limit, cache_group, learn)


def _fields(node: yaml.Node | None, known: Collection[str]) -> dict[str, yaml.Node]:
    """Return the values of a mapping by field, without those that are left empty."""
    choices = ", ".join(f"`{field}`" for field in known)
    if not isinstance(node, yaml.MappingNode):
        raise _Mistake(node, f"expected the fields {choices}")
    fields = {}
    seen = set()
    for field, value in node.value:
        if not isinstance(field, yaml.ScalarNode) or field.value not in known:
            raise _Mistake(field, f"this field is not known. Choose from {choices}")
        if field.value in seen:
            raise _Mistake(field, f"`{field.value}` is repeated")
        seen.add(field.value)
        if not _is_empty(value):
            fields[field.value] = value
    return fields


def _is_empty(node: yaml.Node) -> bool:
    """Whether a value is YAML's null. A template that lacks a variable leaves one, and it is no secret."""
    return isinstance(node, yaml.ScalarNode) and not node.style and node.value in ("", "~", "null")


def _text(node: yaml.Node, field: str) -> str:
    if not isinstance(node, yaml.ScalarNode) or node.tag != yaml.BaseLoader.DEFAULT_SCALAR_TAG:
        raise _Mistake(node, f"`{field}` must be one value. Put it in quotes")
    return node.value.strip()


def _name(node: yaml.Node, field: str) -> str:
    name = _text(node, field)
    if not 1 <= len(name) <= _MAX_NAME_LENGTH or not name.isprintable():
        raise _Mistake(
            node, f"`{field}` must have 1 to {_MAX_NAME_LENGTH} characters, none of them invisible"
        )
    return name


def _boolean(node: yaml.Node, field: str) -> bool:
    value = yaml.SafeLoader.bool_values.get(_text(node, field).lower())
    if value is None:
        raise _Mistake(node, f"`{field}` must be true or false")
    return value


def _integer(node: yaml.Node, field: str, lowest: int, highest: int) -> int:
    text = _text(node, field)
    if not re.fullmatch(r"[+-]?[0-9]{1,12}", text) or not lowest <= int(text) <= highest:
        raise _Mistake(node, f"`{field}` must be a whole number from {lowest:,} to {highest:,}")
    return int(text)
