"""The feature cache: training examples and the target's hidden states for them, in one SQLite file.

Hidden states are stored by the page, under a hash of all the tokens up to the page's end, so a shared prefix
is stored once. Examples are read on demand, so memory does not grow with the file.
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
from leadout.training.provenance import first_difference

VERSION = 2
DTYPE = torch.bfloat16  # a residual stream can overflow float16

_HOLD_OUT_ONE_IN = 16

# These names are part of the format. `about.facts` is JSON with the keys "version", "source" and "taps" (the
# layer ids). `features` are hidden states, `place` is a location in the prompt file, and `whole` is 0 for a
# reply that was cut short. `other_replies` are further answers to training prompts, under other seeds. They
# have the ids from -1 downwards, and are never held out.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS about (facts TEXT);
CREATE TABLE IF NOT EXISTS pages (digest BLOB PRIMARY KEY, features BLOB);
CREATE TABLE IF NOT EXISTS examples (
    number INTEGER PRIMARY KEY, prompt BLOB UNIQUE, place TEXT,
    tokens TEXT, prompt_length INTEGER, sampling TEXT, whole INTEGER
);
CREATE TABLE IF NOT EXISTS other_replies (
    number INTEGER PRIMARY KEY, tokens TEXT, prompt_length INTEGER, sampling TEXT
);
"""


class Example(NamedTuple):
    """A prompt and the target's reply to it."""

    tokens: list[int]  # of both
    prompt_length: int
    sampling: Sampling
    hidden_states: Tensor  # [tokens - 1, layers, hidden size]; the last layer is the final hidden state
    num_omitted: int = 0  # tokens of the prompt that came before `tokens`

    @property
    def anchors(self) -> range:
        """The positions that a block of draft tokens can follow: every reply token but the last."""
        return range(self.prompt_length, len(self.tokens) - 1)


class FeatureCache:
    """A SQLite file of training examples, with the target's hidden states for their tokens."""

    def __init__(
        self, path: Path, source: dict[str, Any], layer_ids: Sequence[int], hidden_size: int
    ) -> None:
        """Open or create the file at `path`. One that was made from another `source` is refused.

        `source` identifies the target and the prompts. Examples are returned with the hidden states of
        `layer_ids`, in that order. An existing file may hold further layers.
        """
        self.path = path
        self._hidden_size = hidden_size
        try:
            path.touch(0o600)
            # Ray Train unpickles the cache in one thread and uses it in another.
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.executescript(_SCHEMA)
            header = self._read_or_write_header(source, layer_ids)
        except (OSError, sqlite3.Error) as error:
            raise LeadoutError(f"{path} cannot be used as the feature cache: {error}") from error
        if header["version"] != VERSION:
            raise LeadoutError(f"{path} is a cache of version {header['version']}, not {VERSION}. Remove it.")
        if first_difference(header["source"], source) or not set(layer_ids) <= set(header["taps"]):
            raise LeadoutError(
                f"{path} holds the hidden states of other prompts, layers or weights. Remove it."
            )
        path.chmod(0o600)  # it holds users' text, and may have existed with a wider mode

        self.layer_ids: list[int] = header["taps"]  # all that the file holds
        self.bytes_per_token = len(self.layer_ids) * hidden_size * DTYPE.itemsize
        self._selected_layers = [self.layer_ids.index(layer_id) for layer_id in layer_ids]
        # With the stored source, a worker can reopen the cache without access to the prompt file.
        self._reopen_arguments = (path, header["source"], layer_ids, hidden_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureCache, self._reopen_arguments

    def __getitem__(self, example_id: int) -> Example:
        table = "examples" if example_id > 0 else "other_replies"
        query = f"SELECT tokens, prompt_length, sampling FROM {table} WHERE number = ?"
        tokens_json, prompt_length, sampling_json = self._db.execute(query, [abs(example_id)]).fetchone()
        tokens = json.loads(tokens_json)
        sampling = Sampling(*json.loads(sampling_json))
        hidden_states = self._read_hidden_states(tokens[:-1])
        return Example(tokens, prompt_length, sampling, hidden_states[:, self._selected_layers])

    def claim_prompt(self, prompt: Sequence[int], location: str) -> Literal["new", "finished", "duplicate"]:
        """Reserve an example for a prompt, and say whether its reply has yet to be generated.

        A prompt belongs to the first location in the prompt file that has it, and is a duplicate elsewhere.
        """
        key = hash_tokens(prompt)
        self._db.execute("INSERT OR IGNORE INTO examples (prompt, place) VALUES (?, ?)", [key, location])
        query = "SELECT place, whole FROM examples WHERE prompt = ?"
        first_location, finished = self._db.execute(query, [key]).fetchone()
        if first_location != location:
            return "duplicate"
        return "finished" if finished else "new"

    def is_held_out(self, prompt: Sequence[int]) -> bool:
        """Whether a claimed prompt is one of those that are never trained on."""
        query = "SELECT number FROM examples WHERE prompt = ?"
        (example_id,) = self._db.execute(query, [hash_tokens(prompt)]).fetchone()
        return _is_held_out(example_id)

    def add_page(self, tokens: Sequence[int], hidden_states: Tensor) -> None:
        """Store the hidden states, [rows, layers * hidden size], of the last page of `tokens`."""
        data = hidden_states.to("cpu", DTYPE).contiguous().view(torch.uint8).numpy()
        self._db.execute("INSERT OR IGNORE INTO pages VALUES (?, ?)", [hash_tokens(tokens), data.data])

    def add_example(self, tokens: list[int], prompt_length: int, sampling: Sampling, finished: bool) -> None:
        """Store a claimed prompt's reply, and commit it together with the pages added before it.

        A later run generates the reply again unless it is `finished`.
        """
        key = hash_tokens(tokens[:prompt_length])
        self._db.execute(
            "UPDATE examples SET tokens = ?, prompt_length = ?, sampling = ?, whole = ? WHERE prompt = ?",
            [json.dumps(tokens), prompt_length, json.dumps(sampling), finished, key],
        )
        self._db.commit()

    def add_other_reply(self, tokens: list[int], prompt_length: int, sampling: Sampling) -> None:
        """Store a further reply to a training prompt, and commit it with the pages added before it."""
        self._db.execute(
            "INSERT INTO other_replies (tokens, prompt_length, sampling) VALUES (?, ?, ?)",
            [json.dumps(tokens), prompt_length, json.dumps(sampling)],
        )
        self._db.commit()

    def commit(self) -> None:
        self._db.commit()

    def example_ids(self, held_out: bool) -> "array[int]":
        """The ids of the held-out examples, or of the training ones. Those with no anchor are left out."""
        has_anchor = "json_array_length(tokens) > prompt_length + 1"
        query = (
            f"SELECT number FROM examples WHERE {has_anchor} "
            f"UNION ALL SELECT -number FROM other_replies WHERE {has_anchor}"
        )
        usable = (example_id for (example_id,) in self._db.execute(query))
        return array("q", (example_id for example_id in usable if _is_held_out(example_id) == held_out))

    def training_replies(self) -> Iterator[list[int]]:
        """Yield the reply tokens of each example that is not held out."""
        query = "SELECT number, tokens, prompt_length FROM examples WHERE tokens NOTNULL"
        for example_id, tokens_json, prompt_length in self._db.execute(query):
            if not _is_held_out(example_id):
                yield json.loads(tokens_json)[prompt_length:]

    def _read_or_write_header(self, source: dict[str, Any], layer_ids: Sequence[int]) -> dict[str, Any]:
        """Return what the file says about itself. A new file is first given a header from the arguments."""
        row = self._db.execute("SELECT facts FROM about").fetchone()
        if row is None:
            row = [json.dumps({"version": VERSION, "source": source, "taps": sorted(set(layer_ids))})]
            self._db.execute("INSERT INTO about VALUES (?)", row)
            self._db.commit()
        return json.loads(row[0])

    def _read_hidden_states(self, tokens: list[int]) -> Tensor:
        """Join the pages of `tokens` into [tokens, stored layers, hidden size]."""
        data = bytearray()
        prefix_hash = hashlib.sha256()
        for start in range(0, len(tokens), PAGE_SIZE):
            prefix_hash.update(array("q", tokens[start : start + PAGE_SIZE]))
            page = self._db.execute("SELECT features FROM pages WHERE digest = ?", [prefix_hash.digest()])
            data += page.fetchone()[0]
        return torch.frombuffer(data, dtype=DTYPE).view(-1, len(self.layer_ids), self._hidden_size)


def hash_tokens(tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(array("q", tokens)).digest()


def _is_held_out(example_id: int) -> bool:
    """Whether this is the one example that is held out from its group of consecutive ones.

    The choice is random, because at a fixed index a file that alternates between kinds of prompt would have
    only one kind held out.
    """
    group, index = divmod(example_id - 1, _HOLD_OUT_ONE_IN)
    return example_id > 0 and index == int(random.Random(group).random() * _HOLD_OUT_ONE_IN)
