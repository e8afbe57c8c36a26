"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from leadout.errors import StartupError


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content
