"""The output folder: the best drafter so far, and beside it what an interrupted run needs to go on."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from leadout.errors import LeadoutError

VERSION = 1  # of everything under `work`
_REPLACED = ("config.json", "model.safetensors", "model.safetensors.index.json", "medusa_lm_head.pt")


class Folder:
    def __init__(self, path: Path, job: dict[str, Any], began: float) -> None:
        """`job` is what must be the same for a run to resume."""
        self.path, self.work, self._job, self._began = path, path / "unfinished", job, began
        self.state, self._record = self.work / "state.pt", self.work / "job.json"

    @property
    def spent(self) -> float:
        """Seconds, with those of earlier attempts."""
        return time.time() - self._began

    @contextmanager
    def claimed(self, overwrite: bool) -> Iterator[bool]:
        """Yields whether the job is being resumed."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        lock = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LeadoutError(f"Another `leadout train` is writing to {self.path}.") from None
            if resumed := not overwrite and any(self.path.iterdir()):
                self._began -= self._earlier_seconds()
            yield resumed
        finally:
            os.close(lock)

    def begin(self, resumed: bool) -> None:
        """Once the job is known to be sound, so that a mistake costs no earlier drafter."""
        if not resumed:
            shutil.rmtree(self.work, ignore_errors=True)
            for name in _REPLACED:
                (self.path / name).unlink(missing_ok=True)
            self.work.mkdir(0o700)
        self.note_time()

    def note_time(self) -> None:
        record = json.dumps({"version": VERSION, "job": self._job, "seconds": self.spent})
        self.write(self._record, lambda path: path.write_text(record))

    def write(self, path: Path, save: Callable[[Path], object]) -> None:
        """All or nothing, even if the power fails."""
        save(partial := self.work / "partial")
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)

    def _earlier_seconds(self) -> float:
        try:
            record = json.loads(self._record.read_text())
        except (OSError, ValueError):
            raise LeadoutError(
                f"{self.path} is not empty. Choose another --out, or give --overwrite."
            ) from None
        earlier = record["job"] | {"version": record["version"]}
        for name, value in (self._job | {"version": VERSION}).items():
            if earlier.get(name) != value:
                raise LeadoutError(
                    f"{self.path} holds an unfinished run that differs in its {name}. "
                    "Repeat that run's command to resume it, or give --overwrite."
                )
        return record["seconds"]
