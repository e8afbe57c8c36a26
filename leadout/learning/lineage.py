"""All that the Trainer keeps on disk for one target and one starting drafter, and for how long."""

import fcntl
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.learning.collector import ServedReply
from leadout.learning.example_store import ExampleStore
from leadout.learning.journal import Journal
from leadout.learning.private_files import make_private_folder
from leadout.learning.versions import (
    LINEAGE_FOLDER,
    DamagedVersionError,
    NewVersionFolder,
    Version,
    VersionStore,
)

NUM_VERSIONS_KEPT = 3  # beside any that is pinned

_EXAMPLES = "examples"
_JOURNAL = "journal.json"
_LOCK = "trainer.lock"  # it is empty unless a Trainer is running, or has died


class Lineage:
    """The Trainer's folder, which it has to itself. Any thread may call it."""

    def __init__(self, resolved: ResolvedConfig, journal: Journal, clock: Callable[[], float]) -> None:
        """Take the folder, waiting for any other Trainer to leave it, and clear up after one that died."""
        settings = resolved.settings.learn
        assert settings is not None
        self.versions = VersionStore(resolved)
        self.journal = journal
        self.pin: int | None = None
        self.version_numbers: list[int] = []  # as `maintain` last found them
        self._clock = clock
        self._retention_hours = settings.retention_hours
        self._changing = threading.RLock()
        self._verified: dict[int, list[int]] = {}  # when each file of a version had last changed

        folder = self.versions.folder
        make_private_folder(folder)
        self._lock_file = open(folder / _LOCK, "a+", opener=_open_private)  # noqa: SIM115
        fcntl.flock(self._lock_file, fcntl.LOCK_EX)
        self.versions.remove_partial()
        self.examples = ExampleStore(
            folder / _EXAMPLES,
            settings.max_examples_gb * 1e9,
            resolved.target.config.hidden_size,
            reads_only_tokens=resolved.draft_network is None,
        )
        journal.load(folder / _JOURNAL)
        if os.fstat(self._lock_file.fileno()).st_size:
            journal.note_fault("training", "The last Trainer died. This one goes on from its newest version.")
        else:
            with suppress(OSError):  # on a full disk, what has expired must still be deleted
                os.write(self._lock_file.fileno(), b"running\n")

    @property
    def is_intact(self) -> bool:
        """Whether the folder is still the one that was taken. An operator may delete it, to forget all."""
        if self._lock_file.closed:
            return False
        try:
            return os.path.samestat(os.fstat(self._lock_file.fileno()), (self.versions.folder / _LOCK).stat())
        except FileNotFoundError:
            return False

    def close(self) -> None:
        """Give the folder up in good order."""
        with suppress(OSError):
            self.journal.save(self.versions.folder / _JOURNAL)
        self.examples.close()
        self._lock_file.truncate(0)
        self._lock_file.close()

    def current_number(self) -> int:
        """The number of the newest version, or 0 if there is none."""
        return max(self.versions.numbers(), default=0)

    def current(self) -> Version | None:
        number = self.current_number()
        return self.versions.read(number) if number else None

    def add_example(self, reply: ServedReply, is_repeat: bool = False) -> None:
        """Store a reply. If the disk fails, that is reported, and the reply is dropped."""
        try:
            self.examples.add(reply, self._clock(), is_repeat)
        except (OSError, LeadoutError) as error:
            self.journal.note_fault("examples", describe_error(error))
        else:
            self.journal.clear_fault("examples")

    def promote(self, save: Callable[[NewVersionFolder], object], reason: str) -> None:
        """Have `save` write the next version, which every replica will then take."""
        if not self.is_intact:  # what it learnt from was meant to be forgotten
            return
        number = max(self.current_number(), self.journal.highest_version) + 1
        self.versions.write(number, save, self._clock(), self.examples.newest_id)
        self.journal.note_change("promoted", number, reason)
        with self._changing:
            for old_number in self.versions.numbers()[:-NUM_VERSIONS_KEPT]:
                if old_number != self.pin:
                    self.versions.remove(old_number)

    def roll_back(self, to_number: int, reason: str) -> None:
        """Delete every version after this one."""
        with self._changing:
            for number in reversed(self.versions.numbers()):
                if number > to_number and number != self.pin:
                    self.versions.remove(number)
                    self.journal.note_change("rolled back", number, reason)

    def maintain(self) -> None:
        """Delete what has expired or is damaged, here and in abandoned lineages, and save the journal."""
        expired_before = self._clock() - 3600 * self._retention_hours
        self.examples.expire(expired_before)
        with self._changing:
            for number in self.versions.numbers():
                reason = self._reason_to_remove(number, expired_before)
                if reason:
                    self.versions.remove(number)
                    self.journal.note_change("removed", number, reason)
            self.version_numbers = self.versions.numbers()
            if self.pin and self.pin not in self.version_numbers:
                self.journal.note_fault(
                    "pin", f"There is no version {self.pin} to pin, so the newest serves."
                )
            else:
                self.journal.clear_fault("pin")
        for folder in self.versions.folder.parent.iterdir():
            if LINEAGE_FOLDER.fullmatch(folder.name) and folder != self.versions.folder:
                with suppress(OSError):  # another Trainer has it, or it is another user's
                    _expire_abandoned(folder, expired_before)
        self.journal.save(self.versions.folder / _JOURNAL)

    def _reason_to_remove(self, number: int, expired_before: float) -> str | None:
        try:
            version = self.versions.read(number)
            self._verify_if_changed(version)
        except DamagedVersionError as error:
            return str(error).removesuffix(".")
        if version.created < expired_before and number != self.pin:
            return f"it is older than retention_hours, {self._retention_hours:g}"
        return None

    def _verify_if_changed(self, version: Version) -> None:
        """Verify a version, but read its files only once, since this also runs beside serving."""
        changed_ns = sorted(path.stat().st_ctime_ns for path in version.folder.iterdir())
        if self._verified.get(version.number) != changed_ns:
            version.verify()
            self._verified[version.number] = changed_ns


def describe_error(error: Exception) -> str:
    """An error as a sentence for the operator. A file's name is left out, so that a repeat reads the same."""
    if isinstance(error, OSError) and error.strerror:
        return f"learn.path cannot be used: {error.strerror}."
    if isinstance(error, LeadoutError):
        return str(error)
    return f"{type(error).__name__}: {str(error).partition('. ')[0]}"


def _expire_abandoned(folder: Path, expired_before: float) -> None:
    """Delete the old examples and versions of a lineage that no Trainer holds."""
    with open(folder / _LOCK, "a", opener=_open_private) as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        for example in folder.glob(f"{_EXAMPLES}/*"):
            if example.stat().st_mtime < expired_before:
                example.unlink()
        for version in folder.glob("v*"):
            if version.stat().st_mtime < expired_before:
                shutil.rmtree(version)


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
