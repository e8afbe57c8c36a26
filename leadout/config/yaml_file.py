"""Reads a YAML config file, and refuses what a plain YAML loader would silently misread."""

from pathlib import Path
from typing import Any

import yaml

from leadout.config.validation import Tree
from leadout.errors import StartupError


def read_yaml(path: Path) -> Tree:
    """Parse a config file. Top-level keys that start with `x-` only hold anchors, and are dropped."""
    try:
        tree = yaml.load(path.read_bytes(), _StrictLoader)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"{path} is not valid YAML: {_describe_error(error)}") from error
    if not isinstance(tree, dict):
        raise StartupError(f"{path} must hold keys and values, such as `model: NAME`.")
    return {key: value for key, value in tree.items() if not str(key).startswith("x-")}


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys and recursive anchors."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Merges (`<<`) are expanded later, so a key may still override a merged one.
        node = super().compose_mapping_node(anchor)
        seen_keys = []
        for key, _ in node.value:
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value} is repeated", problem_mark=key.start_mark
                )
            seen_keys.append(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # Deep construction fails on an anchor that contains itself.
        return super().construct_object(node, deep=True)


def _describe_error(error: Exception) -> str:
    """Put a parser's error on one line, and name the invisible character that caused it, if any."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return " ".join(str(error).split())
    mark = error.problem_mark
    cause = ", ".join(part for part in (error.context, error.problem) if part)
    if r"'\t'" in cause:
        cause = "it has a tab, where YAML takes only spaces"
    elif "\N{NO-BREAK SPACE}" in (mark.buffer or ""):
        cause += ". The file has a no-break space, which YAML does not take for a space"
    return f"line {mark.line + 1}, column {mark.column + 1}: {cause}."
