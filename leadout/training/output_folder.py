"""The output folder: the best drafter so far, and in `unfinished/` what an interrupted run resumes from."""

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
from leadout.training.provenance import first_difference

VERSION = 2  # of everything under `unfinished/`

_DRAFTER_FILES = ("config.json", "model.safetensors", "model.safetensors.index.json", "medusa_lm_head.pt")


class OutputFolder:
    """A run's files, and its clock, which is stored so that a resumed run gets only the time left."""

    def __init__(self, path: Path, identity: dict[str, Any], started_at: float) -> None:
        """Describe the folder at `path`, without touching it.

        `identity` holds all that must be unchanged for a run to resume. `started_at` is a Unix time.
        """
        self.path = path
        self.work_dir = path / "unfinished"
        self.checkpoint_path = self.work_dir / "state.pt"
        self._job_path = self.work_dir / "job.json"
        self._identity = identity
        self._started_at = started_at

    @property
    def elapsed(self) -> float:
        """The seconds that the run has taken, earlier attempts included."""
        return time.time() - self._started_at

    @contextmanager
    def lock(self, overwrite: bool) -> Iterator[bool]:
        """Take the folder for this run, and yield whether an unfinished run in it is being resumed.

        The same run is resumed even with `overwrite`. Anything else in the folder is an error without it.
        """
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise LeadoutError(f"Another `leadout train` is writing to {self.path}.") from None
            obstacle = self._try_resume()
            if obstacle and not overwrite and any(self.path.iterdir()):
                raise LeadoutError(f"{self.path} {obstacle}, or give --overwrite.")
            yield obstacle is None
        finally:
            os.close(descriptor)

    def start_run(self, resumed: bool) -> None:
        """Set up the work directory. This drops any other run, so check the inputs first."""
        if not resumed:
            shutil.rmtree(self.work_dir, ignore_errors=True)
            self.work_dir.mkdir(0o700)
        self.save_elapsed()

    def save_elapsed(self) -> None:
        """Write the run's identity and the time that it has taken to job.json."""
        job = json.dumps({"version": VERSION, "job": self._identity, "seconds": self.elapsed})
        self.write_atomically(self._job_path, lambda path: path.write_text(job))

    def remove_drafter(self) -> None:
        """Delete the config and weights of any drafter in the folder. Other files stay."""
        for name in _DRAFTER_FILES:
            (self.path / name).unlink(missing_ok=True)

    def write_atomically(self, path: Path, save: Callable[[Path], object]) -> None:
        """Have `save` write a temporary file, and rename it to `path` once it is safely on disk."""
        temporary = self.work_dir / "partial"
        save(temporary)
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)

    def _try_resume(self) -> str | None:
        """Take over the clock of the unfinished run in the folder, or return why it cannot be resumed."""
        try:
            job = json.loads(self._job_path.read_text())
        except (OSError, ValueError):
            return "is not empty. Choose another --out"
        stored = job["job"] | {"version": job["version"]}
        current = {"version": VERSION} | self._identity
        key = first_difference(stored, current)
        if key:
            return (
                f"holds an unfinished run that differs in its {key}. Repeat that run's command to resume it"
            )
        self._started_at -= job["seconds"]
        return None
