"""The self-test's results on disk: a line of JSON for each item, added as the item ends."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from leadout.engine.selftest.machine import Machine
from leadout.engine.selftest.processes import Ended
from leadout.errors import LeadoutError

FORMAT_VERSION = 1
FILE_NAME = "results.jsonl"


class Results:
    """The results in a folder. Every run adds to them, and an item's latest line is the one that counts."""

    def __init__(self, folder: Path, machine: Machine) -> None:
        """Read what earlier runs left, and raise a LeadoutError now if this one could not add to it."""
        self.folder = folder
        self.path = folder / FILE_NAME
        self.machine = machine
        self._latest: dict[str, dict[str, Any]] = {}  # by item, of this machine
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with self.path.open("a+b") as file:
                file.seek(0)
                content = file.read()
                if content and not content.endswith(b"\n"):
                    file.write(b"\n")  # after a line that was cut off
        except OSError as error:
            raise LeadoutError(f"cannot write {self.path}: {error.strerror}. Change --output.") from error
        for line in content.splitlines():
            self._read_line(line)

    def add(self, ended: Ended) -> None:
        """Append an item's line."""
        outcome = ended.outcome
        record = {
            "format_version": FORMAT_VERSION,
            "item": ended.item.name,
            "part": ended.item.part,
            "status": outcome.status,
            "finding": outcome.finding,
            "seconds": round(ended.seconds, 1),
            "ended_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "machine": self.machine._asdict(),
            "figures": outcome.figures,
            "traceback": outcome.traceback,
        }
        line = json.dumps(record)
        with self.path.open("a") as file:
            print(line, file=file)
        self._read_line(line.encode())

    def figures(self, item_name: str) -> dict[str, Any]:
        """Return the figures of an item's latest run on this machine, which are empty if it has none."""
        return self._latest.get(item_name, {}).get("figures", {})

    def _read_line(self, line: bytes) -> None:
        try:
            record = json.loads(line)
        except ValueError:  # it is blank, or a run was cut off as it wrote
            return
        if not isinstance(record, dict) or record.get("format_version") != FORMAT_VERSION:
            raise LeadoutError(
                f"{self.path} does not hold self-test results of format_version {FORMAT_VERSION}. "
                "Move it, or change --output."
            )
        if record.get("machine") == self.machine._asdict():
            self._latest[record["item"]] = record
