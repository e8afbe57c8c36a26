"""Digests of a model's files, by which a replica knows that it loads what the others have loaded.

A hub model needs none, since its commit pins every file. This module needs no torch.
"""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from leadout.engine.config import EngineSettings
from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.machine import cache_home

# "metadata" is the target's config, tokenizer and chat template, and "drafter" is all of the drafter's files.
Part = Literal["metadata", "weights", "drafter"]
Fingerprint = dict[Part, dict[str, str]]  # for each part, the SHA-256 of each file by its path
ALL_PARTS: tuple[Part, ...] = get_args(Part)

# Listed by name, so that a README or a trainer's log may come and go.
_METADATA_PATTERNS = (
    "config.json",
    "*_config.json",
    "*.index.json",
    "tokenizer*",
    "tokenization_*.py",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
_HASHING_THREADS = 8
_SMALLEST_CACHED_BYTES = 16 << 20  # a smaller file is hashed about as quickly as its digest is looked up
_TIMESTAMP_RESOLUTION_NS = 2 * 10**9  # of the coarsest file systems


def local_files(source: Source, with_metadata: bool, with_weights: bool) -> list[Path]:
    """List the files that decide a model's text, apart from those that a hub commit pins."""
    paths: set[Path] = set()
    if source.base:
        paths.update(local_files(source.base, with_metadata, with_weights))
    if source.commit:
        return sorted(paths)
    if source.gguf_files:  # its first part holds the metadata
        return source.weight_files() if with_weights else source.weight_files()[:1]
    if with_metadata:
        for pattern in _METADATA_PATTERNS:
            paths.update(path for path in source.own_folder().glob(pattern) if path.is_file())
    if with_weights:
        paths.update([source.adapter_file()] if source.base else source.weight_files())
    return sorted(paths)


@dataclass(frozen=True)
class ModelFiles:
    """The files on disk that one engine config reads."""

    target: Source | None
    drafter: Source | None
    chat_template: str | None  # the setting, which may be a path
    reads_weights: bool = True  # which `load_format: dummy` does not

    @classmethod
    def from_settings(cls, settings: EngineSettings) -> "ModelFiles":
        """Find the files that the settings name now. The hub is asked only about an adapter or its base."""
        speculative = settings.speculative_config
        drafter = None
        if speculative and speculative.model and speculative.num_speculative_tokens:
            drafter = _local_source(speculative.model)
        return cls(
            _local_source(settings.model, settings.base_model),
            drafter,
            settings.chat_template,
            not settings.has_dummy_weights,
        )

    def fingerprint(self, parts: Sequence[Part] = ALL_PARTS) -> Fingerprint:
        """Hash the files. A large one is read once on each machine, until it changes."""
        fingerprint = {}
        with ThreadPoolExecutor(_HASHING_THREADS) as threads:
            for part in parts:
                paths = self._paths(part)
                fingerprint[part] = dict(zip(map(str, paths), threads.map(file_digest, paths), strict=True))
        return fingerprint

    def require(self, expected: Fingerprint, parts: Sequence[Part]) -> None:
        """Raise a StartupError that names a file, unless these parts are as they were in `expected`."""
        expected = {part: expected[part] for part in parts}
        changed = changed_files(expected, self.fingerprint(parts))
        if changed:
            raise StartupError(
                f"{changed[0]} has changed since the model was deployed, so this replica would not match the "
                "others. Put the file back, or run `leadout apply` to move every replica to the new files."
            )

    @contextmanager
    def unchanged(self, expected: Fingerprint, parts: Sequence[Part]) -> Iterator[None]:
        """Raise a StartupError unless these parts are as in `expected` for the whole of the block."""
        stamps = self._stamps(parts)
        self.require(expected, parts)
        yield
        # By stamps, because digests would miss a file that was changed and then changed back.
        later_stamps = self._stamps(parts)
        for path in stamps.keys() | later_stamps.keys():
            if stamps.get(path) != later_stamps.get(path):
                raise StartupError(f"{path} changed while it was being loaded.")

    def _stamps(self, parts: Sequence[Part]) -> dict[Path, "_Stamp"]:
        return {path: _Stamp.of(path) for part in parts for path in self._paths(part)}

    def _paths(self, part: Part) -> list[Path]:
        if part == "drafter":
            if self.drafter is None or self.drafter == self.target:
                return []
            return local_files(self.drafter, with_metadata=True, with_weights=self.reads_weights)

        paths = []
        if self.target is not None:
            with_weights = part == "weights" and self.reads_weights
            paths = local_files(self.target, with_metadata=part == "metadata", with_weights=with_weights)
        template = self.chat_template
        if part == "metadata" and template and "{{" not in template and "{%" not in template:
            paths.append(Path(template).expanduser().absolute())
        return paths


def changed_files(old: Fingerprint, new: Fingerprint) -> list[str]:
    """Return the paths of the files that differ between two fingerprints, or that only one of them has."""
    changed: set[str] = set()
    for part in old.keys() | new.keys():
        differences = old.get(part, {}).items() ^ new.get(part, {}).items()
        changed.update(path for path, _ in differences)
    return sorted(changed)


def summary_digest(fingerprint: Fingerprint, parts: Sequence[Part] = ALL_PARTS) -> str:
    """Reduce these parts of a fingerprint to one short digest."""
    text = json.dumps([fingerprint.get(part) for part in parts], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class _Stamp(NamedTuple):
    """What the file system says of a file. Any write changes `changed_ns`, which no program can set."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> "_Stamp":
        try:
            status = path.stat()
        except OSError as error:
            raise _unreadable(path, error) from error
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_digest(path: Path) -> str:
    """Return a file's SHA-256, from this machine's cache of digests if the file's stamp is unchanged."""
    stamp = _Stamp.of(path)
    # A file that was written just now could be written again with no change to its stamp.
    is_settled = time.time_ns() - stamp.changed_ns > _TIMESTAMP_RESOLUTION_NS
    if stamp.size < _SMALLEST_CACHED_BYTES or not is_settled:
        return _hash_file(path)

    entry_name = hashlib.sha256(bytes(path.resolve())).hexdigest()
    entry = cache_home() / "leadout" / "digests" / entry_name
    with suppress(OSError, ValueError):
        cached_stamp, digest = json.loads(entry.read_text())
        if cached_stamp == list(stamp):
            return digest

    digest = _hash_file(path)
    with suppress(OSError):  # the cache may be read-only
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps([stamp, digest]))
    return digest


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise _unreadable(path, error) from error


def _local_source(name: str, base_model: str | None = None) -> Source | None:
    """Resolve a model, unless it and any base that is named for it are on the hub."""
    locations = [name, name.rpartition(":")[0], base_model]  # a folder may be followed by a GGUF type
    if not any(Path(location).expanduser().exists() for location in locations if location):
        return None
    return Source.resolve(name, None, base_model)


def _unreadable(path: Path, error: OSError) -> StartupError:
    return StartupError(f"{path} cannot be read: {error.strerror}.")
