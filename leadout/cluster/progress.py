"""How a command that takes a while tells of it."""

import sys
import time

from rich.console import Console
from rich.status import Status


class Progress:
    """One line for each stage, and a spinner where there is a terminal to show it."""

    def __init__(self) -> None:
        self._console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self.spinner, self._last, self.began = Status("", console=self._console), "", time.monotonic()

    def say(self, line: str) -> None:
        if line != self._last:
            self._console.print(line)
        self._last = line


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)
