"""Checks of command-line arguments that several tools take."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from leadout.errors import LeadoutError

Number = TypeVar("Number", int, float)


def parse_numbers(
    flag: str, text: str | None, number_type: Callable[[str], Number], allow_zero: bool = False
) -> list[Number]:
    """Parse a flag's comma-separated positive numbers. A flag that was not given has none."""
    if text is None:
        return []
    kind = "whole numbers" if number_type is int else "numbers"
    bound = "from 0" if allow_zero else "above 0"
    error = LeadoutError(f"{flag} takes {kind} {bound}, separated by commas, not {text!r}")
    try:
        values = [number_type(part) for part in text.split(",")]
    except ValueError:
        raise error from None
    if not all(0 < value < math.inf or (allow_zero and value == 0) for value in values):
        raise error
    return values


def check_output_paths(outputs: list[Path], *inputs: Path | None) -> None:
    """Refuse an output that cannot be written or would replace another file, before it costs a whole run."""
    taken = {path.resolve() for path in inputs if path}
    for path in outputs:
        if path.resolve() in taken:
            raise LeadoutError(f"{path} is given twice; each input and output needs its own file")
        taken.add(path.resolve())
        if not path.parent.is_dir():
            raise LeadoutError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise LeadoutError(f"cannot write {path}: it is a folder, or permission is denied")
