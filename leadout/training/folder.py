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
from leadout.training.provenance import difference

VERSION = 2  # of everything under `work`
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
        """Yields whether the job is being resumed, as it is even with `overwrite` if it is the same job."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        lock = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LeadoutError(f"Another `leadout train` is writing to {self.path}.") from None
            if (obstacle := self._resume()) and not overwrite and any(self.path.iterdir()):
                raise LeadoutError(f"{self.path} {obstacle}, or give --overwrite.")
            yield not obstacle
        finally:
            os.close(lock)

    def begin(self, resumed: bool) -> None:
        """Once the job is known to be sound, so that a mistake costs no earlier run."""
        if not resumed:
            shutil.rmtree(self.work, ignore_errors=True)
            self.work.mkdir(0o700)
        self.note_time()

    def remove_drafter(self) -> None:
        for name in _REPLACED:
            (self.path / name).unlink(missing_ok=True)

    def note_time(self) -> None:
        record = json.dumps({"version": VERSION, "job": self._job, "seconds": self.spent})
        self.write(self._record, lambda path: path.write_text(record))

    def write(self, path: Path, save: Callable[[Path], object]) -> None:
        """All or nothing, even if the power fails."""
        save(partial := self.work / "partial")
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)

    def _resume(self) -> str | None:
        """Takes over the clock of the run that is here, or else says why that cannot be."""
        try:
            record = json.loads(self._record.read_text())
        except (OSError, ValueError):
            return "is not empty. Choose another --out"
        if name := difference(
            record["job"] | {"version": record["version"]}, {"version": VERSION} | self._job
        ):
            return (
                f"holds an unfinished run that differs in its {name}. Repeat that run's command to resume it"
            )
        self._began -= record["seconds"]
        return None
