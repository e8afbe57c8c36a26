"""Terminal output for the commands that take a while."""

import sys
import time

from rich.console import Console
from rich.status import Status


class Progress:
    """Prints one line for each stage, and has a spinner that shows only on a terminal."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._last_line = ""
        self._started_at = time.monotonic()
        self.spinner = Status("", console=self._console)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    def report(self, line: str, may_repeat: bool = False) -> None:
        """Print a line. By default it is left out if it repeats the last one."""
        if may_repeat or line != self._last_line:
            self._console.print(line)
        self._last_line = line


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
