"""Reads YAML, and refuses what it would silently misread."""

from pathlib import Path
from typing import Any

import yaml

from leadout.config.validation import Tree
from leadout.errors import StartupError


def read(path: Path) -> Tree:
    try:
        tree = yaml.load(path.read_bytes(), _Loader)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"{path} is not valid YAML: {_explain(error)}") from error
    if not isinstance(tree, dict):
        raise StartupError(f"{path} must hold keys and values, such as `model: NAME`.")
    return {key: value for key, value in tree.items() if not str(key).startswith("x-")}  # homes for anchors


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Of a repeated key, YAML keeps the last. Merges come later, so a key may still override one."""
        node, seen = super().compose_mapping_node(anchor), []
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value} is repeated", problem_mark=key.start_mark
                )
            seen.append(key.value)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        return super().construct_object(node, deep=True)  # which refuses an anchor that contains itself


def _explain(error: Exception) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return " ".join(str(error).split())
    cause = ", ".join(filter(None, [error.context, error.problem]))
    if r"'\t'" in cause:
        cause = "it has a tab, where YAML takes only spaces"
    elif "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or ""):
        cause += ". The file has a no-break space, which YAML does not take for a space"
    return f"line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1}: {cause}."
