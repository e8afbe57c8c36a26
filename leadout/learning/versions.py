"""The versions of a learnt drafter on disk. Each is a folder in its method's published layout.

    <learn.path>/for-<lineage>/v7/    config.json, the weights, and version.json

The highest number is the current version. A version appears and disappears by one rename, so there is no
index that could disagree with the folders.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from leadout.engine.fingerprint import file_digest
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.learning.private_files import PARTIAL_SUFFIX, flush_to_disk, write_private_file

FORMAT_VERSION = 1
LINEAGE_FOLDER = re.compile(r"for-[0-9a-f]{16}")

_MANIFEST = "version.json"
_VERSION_FOLDER = re.compile(r"v([1-9][0-9]*)")


class DamagedVersionError(LeadoutError):
    """A version's files are not as they were written, or were made for another target."""


@dataclass(frozen=True)
class Version:
    """One version, as its version.json describes it."""

    number: int
    folder: Path
    digests: dict[str, str]  # the SHA-256 of each file, by its name
    created: float  # a Unix time
    newest_example: int  # the id of the newest example that existed when it was trained

    def verify(self) -> None:
        """Raise a DamagedVersionError unless every file is as it was written."""
        for name, digest in self.digests.items():
            path = self.folder / name
            if not path.is_file() or file_digest(path) != digest:
                raise DamagedVersionError(f"{path} is damaged or missing.")


@dataclass
class NewVersionFolder:
    """The folder in which a version is being written."""

    path: Path

    def write_atomically(self, path: Path, save: Callable[[Path], object]) -> None:
        write_private_file(path, save)


class VersionStore:
    """The versions of one lineage. Any replica reads them, and only the Trainer writes."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        assert resolved.settings.learn is not None
        self.lineage = lineage_of(resolved)
        self.folder = Path(resolved.settings.learn.path).expanduser() / f"for-{self.lineage}"

    def numbers(self) -> list[int]:
        """The numbers of the versions on disk, oldest first."""
        if not self.folder.exists():
            return []
        matches = (_VERSION_FOLDER.fullmatch(path.name) for path in self.folder.iterdir())
        return sorted(int(match[1]) for match in matches if match)

    def read(self, number: int) -> Version:
        """Read a version's description, or raise a DamagedVersionError. This does not `verify` its files."""
        folder = self.folder / f"v{number}"
        try:
            manifest = json.loads((folder / _MANIFEST).read_bytes())
            if manifest["format_version"] != FORMAT_VERSION:
                raise DamagedVersionError(f"{folder} has the format {manifest['format_version']!r}.")
            if manifest["lineage"] != self.lineage:
                raise DamagedVersionError(f"{folder} was made for other weights.")
            digests = dict(manifest["files"])
            return Version(
                number, folder, digests, float(manifest["created"]), int(manifest["newest_example"])
            )
        except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError) as error:
            raise DamagedVersionError(f"{folder / _MANIFEST} is damaged or missing.") from error

    def write(
        self, number: int, save: Callable[[NewVersionFolder], object], created: float, newest_example: int
    ) -> None:
        """Have `save` write a drafter's files, and then make them visible as a version, all at once."""
        partial = self.folder / f"v{number}{PARTIAL_SUFFIX}"
        partial.mkdir(0o700)
        try:
            save(NewVersionFolder(partial))
            manifest = {
                "format_version": FORMAT_VERSION,
                "lineage": self.lineage,
                "created": created,
                "newest_example": newest_example,
                "files": {path.name: file_digest(path) for path in sorted(partial.iterdir())},
            }
            write_private_file(partial / _MANIFEST, lambda path: path.write_text(json.dumps(manifest)))
            flush_to_disk(partial)
            partial.rename(self.folder / f"v{number}")
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        flush_to_disk(self.folder)

    def remove(self, number: int) -> None:
        """Delete a version. It is renamed first, so that no replica finds half of it."""
        leaving = self.folder / f"v{number}{PARTIAL_SUFFIX}"
        (self.folder / f"v{number}").rename(leaving)
        shutil.rmtree(leaving)

    def remove_partial(self) -> None:
        """Delete whatever a Trainer that died was writing or removing."""
        for path in self.folder.glob(f"v*{PARTIAL_SUFFIX}"):
            shutil.rmtree(path)


def lineage_of(resolved: ResolvedConfig) -> str:
    """A digest of all that a version is made for: the target's weights, and the drafter that it starts from.

    Local files count by their contents, so a model can be moved without losing its versions.
    """
    assert resolved.drafter is not None and resolved.fingerprint is not None
    target = resolved.target.source
    sources = [target, target.base, resolved.drafter.source]
    facts = [
        [(source.name, source.commit, source.gguf_files) for source in sources if source and source.commit],
        sorted(resolved.fingerprint["weights"].values()),
        sorted(resolved.fingerprint["drafter"].values()),
        resolved.method,
        resolved.settings.largest_block,
        resolved.aux_layers,
    ]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
