"""The examples and the target's features for them, in one SQLite file.

Features are kept by the page, under a digest of all the tokens up to its end, so a shared prefix is stored
once. Nothing is mapped or held, so memory does not grow with the file.
"""

import hashlib
import json
import random
import sqlite3
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from leadout.engine.request import Sampling
from leadout.errors import LeadoutError
from leadout.kernels.constants import PAGE_SIZE
from leadout.training.provenance import difference

VERSION = 2
DTYPE = torch.bfloat16  # a residual stream can overflow float16
_HELD_OUT_EVERY = 16
_TABLES = """
CREATE TABLE IF NOT EXISTS about (facts TEXT);
CREATE TABLE IF NOT EXISTS pages (digest BLOB PRIMARY KEY, features BLOB);
CREATE TABLE IF NOT EXISTS examples (
    number INTEGER PRIMARY KEY, prompt BLOB UNIQUE, place TEXT,
    tokens TEXT, prompt_length INTEGER, sampling TEXT, whole INTEGER
);
"""


class Example(NamedTuple):
    tokens: list[int]
    prompt_length: int
    sampling: Sampling
    features: Tensor  # [tokens - 1, taps, width]

    @property
    def anchors(self) -> range:
        """The positions that a block can follow."""
        return range(self.prompt_length, len(self.tokens) - 1)


class FeatureCache:
    def __init__(self, path: Path, source: dict[str, Any], taps: Sequence[int], width: int) -> None:
        """`source` names the model and the prompts. A file that has more taps than these serves too."""
        self.path, self._width = path, width
        facts = {"version": VERSION, "source": source, "taps": sorted(set(taps))}
        try:
            path.touch(0o600)
            self._file = sqlite3.connect(path, check_same_thread=False)  # Ray Train hands it to another
            self._file.executescript(_TABLES)
            if not (stored := self._file.execute("SELECT facts FROM about").fetchone()):
                self._file.execute("INSERT INTO about VALUES (?)", stored := [json.dumps(facts)])
                self._file.commit()
        except (OSError, sqlite3.Error) as error:
            raise LeadoutError(f"{path} cannot be used as the feature cache: {error}") from error
        found = json.loads(stored[0])
        if found["version"] != VERSION:
            raise LeadoutError(f"{path} is a cache of version {found['version']}, not {VERSION}. Remove it.")
        if difference(found["source"], source) or not {*taps} <= {*found["taps"]}:
            raise LeadoutError(f"{path} holds the features of other prompts, layers or weights. Remove it.")
        path.chmod(0o600)  # it holds users' text, and may have been there before
        self._arguments = path, found["source"], taps, width  # so that a worker need not see the prompts
        self.taps: list[int] = found["taps"]
        self._wanted, self.token_bytes = (
            [*map(self.taps.index, taps)],
            len(self.taps) * width * DTYPE.itemsize,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureCache, self._arguments

    def claim(self, prompt: Sequence[int], place: str) -> Literal["new", "answered", "duplicate"]:
        """A prompt belongs to the first place in the file that has it."""
        key = digest(prompt)
        self._file.execute("INSERT OR IGNORE INTO examples (prompt, place) VALUES (?, ?)", [key, place])
        owner, whole = self._file.execute(
            "SELECT place, whole FROM examples WHERE prompt = ?", [key]
        ).fetchone()
        return "duplicate" if owner != place else "answered" if whole else "new"

    def add_page(self, tokens: Sequence[int], features: Tensor) -> None:
        """The last page of `tokens`, which need not be full."""
        data = features.to("cpu", DTYPE).contiguous().view(torch.uint8).numpy()
        self._file.execute("INSERT OR IGNORE INTO pages VALUES (?, ?)", [digest(tokens), data.data])

    def add(self, tokens: list[int], prompt_length: int, sampling: Sampling, whole: bool) -> None:
        """After its claim and its pages, all or nothing. A later run answers again unless it is `whole`."""
        row = json.dumps(tokens), prompt_length, json.dumps(sampling), whole, digest(tokens[:prompt_length])
        self._file.execute(
            "UPDATE examples SET tokens = ?, prompt_length = ?, sampling = ?, whole = ? WHERE prompt = ?", row
        )
        self._file.commit()

    def commit(self) -> None:
        self._file.commit()

    def numbers(self, held_out: bool) -> Sequence[int]:
        """Of the examples that have anything to guess. No prompt is in both parts, as none is there twice."""
        usable = "SELECT number FROM examples WHERE json_array_length(tokens) > prompt_length + 1"
        return array("q", (each for (each,) in self._file.execute(usable) if _is_held_out(each) == held_out))

    def replies(self) -> Iterator[list[int]]:
        """Those that are not held out."""
        rows = self._file.execute("SELECT number, tokens, prompt_length FROM examples WHERE tokens NOTNULL")
        return (json.loads(tokens)[start:] for number, tokens, start in rows if not _is_held_out(number))

    def __getitem__(self, number: int) -> Example:
        query = "SELECT tokens, prompt_length, sampling FROM examples WHERE number = ?"
        listed, prompt_length, sampling = self._file.execute(query, [number]).fetchone()
        tokens, data, so_far = json.loads(listed), bytearray(), hashlib.sha256()
        for start in range(0, len(tokens) - 1, PAGE_SIZE):
            so_far.update(array("q", tokens[start : min(start + PAGE_SIZE, len(tokens) - 1)]))
            page = self._file.execute("SELECT features FROM pages WHERE digest = ?", [so_far.digest()])
            data += page.fetchone()[0]
        features = torch.frombuffer(data, dtype=DTYPE).view(-1, len(self.taps), self._width)
        return Example(tokens, prompt_length, Sampling(*json.loads(sampling)), features[:, self._wanted])


def _is_held_out(number: int) -> bool:
    """One of each run, by lot: at a fixed place, a file whose kinds take turns would give only one kind."""
    run, place = divmod(number - 1, _HELD_OUT_EVERY)
    return place == int(random.Random(run).random() * _HELD_OUT_EVERY)


def digest(tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(array("q", tokens)).digest()
