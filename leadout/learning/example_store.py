"""The Trainer's examples: a bounded sample of recent replies, each in a private file of its own."""

import json
import random
import shutil
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from leadout.engine.drafter_design import LEARNING_CONTEXT
from leadout.engine.request import Sampling
from leadout.errors import LeadoutError
from leadout.learning.collector import ServedReply
from leadout.learning.private_files import make_private_folder, write_private_file
from leadout.training.feature_cache import Example, hash_tokens

FORMAT_VERSION = 1
MAX_REPLIES_PER_PROMPT = 4

_MAX_EXAMPLES = 8192
_MIN_FREE_BYTES = 1 << 30  # that examples leave on the disk, for the versions and for everybody else
# The newest prompt is twice as likely to be trained on as the one so many before it.
_RECENCY_SCALE = 50
_DRAWS_PER_LISTING = 50
_UNREADABLE = (OSError, SafetensorError, ValueError, LookupError, TypeError)


class Entry(NamedTuple):
    """What the store keeps in memory of one example."""

    id: int  # counts up from 1
    first_id: int  # of the first example with the same prompt
    served_at: float  # the Unix time of that one, from which both expire
    prompt_hash: bytes
    tokens_hash: bytes
    prompt_length: int
    has_grammar: bool
    num_bytes: int


class ExampleStore:
    """Keeps replies within a size and an age, dropping the oldest first. Any thread may call it.

    With `reads_only_tokens`, examples are for a drafter that needs no hidden states of its prompt.
    """

    def __init__(
        self, folder: Path, max_bytes: float, hidden_size: int, reads_only_tokens: bool = False
    ) -> None:
        """Open or create the store. Files that are damaged, or of another format, are deleted."""
        make_private_folder(folder)
        self._folder = folder
        self._max_bytes = max_bytes
        self._hidden_size = hidden_size
        self._reads_only_tokens = reads_only_tokens
        self._lock = threading.RLock()
        entries = []
        for path in folder.iterdir():
            try:
                entries.append(_read_entry(path))
            except _UNREADABLE:
                path.unlink()
        self._by_prompt: dict[bytes, list[Entry]] = {}  # the prompt that came first, first
        for entry in sorted(entries):
            self._by_prompt.setdefault(entry.prompt_hash, []).append(entry)
        self.newest_id = max((entry.id for entry in entries), default=0)
        self.is_full = False  # once an example has gone for lack of room, and until any expires

    def by_prompt(self) -> list[list[Entry]]:
        """The examples of each prompt, the oldest prompt first."""
        with self._lock:
            return [list(entries) for entries in self._by_prompt.values()]

    def __len__(self) -> int:
        return sum(map(len, self.by_prompt()))

    def close(self) -> None:
        """Forget the files, so that nothing more is read from the folder or deleted in it."""
        with self._lock:
            self._by_prompt.clear()

    def add(self, reply: ServedReply, now: float, is_repeat: bool = False) -> bool:
        """Store a reply unless it adds nothing, and return whether it was stored.

        One that `is_repeat` was asked for by the Trainer, and must not outlive its prompt's first reply,
        or push out a served one.
        """
        if shutil.disk_usage(self._folder).free < _MIN_FREE_BYTES:
            raise LeadoutError(f"The disk of {self._folder} is nearly full, so no more examples are kept.")
        prompt_hash = hash_tokens(reply.tokens[: reply.prompt_length])
        with self._lock:
            earlier = self._by_prompt.get(prompt_hash, [])
            is_known = hash_tokens(reply.tokens) in [entry.tokens_hash for entry in earlier]
            if is_known or len(earlier) >= MAX_REPLIES_PER_PROMPT or (is_repeat and not earlier):
                return False
            example_id = self.newest_id + 1
            first_id = example_id
            if earlier:
                first = self.read_reply(earlier[0])
                if first is None:
                    return False
                reply = _with_prompt_states_of(first, reply)
                first_id = earlier[0].first_id
                now = earlier[0].served_at
            path = self._path(example_id)
            data = _serialize(reply, first_id, now)
            if is_repeat and not self._has_room_for(len(data)):
                self.is_full = True
                return False
            write_private_file(path, lambda temporary: temporary.write_bytes(data))
            self._by_prompt.setdefault(prompt_hash, []).append(_read_entry(path))
            self.newest_id = example_id
            self._shrink()
        return True

    def expire(self, served_before: float) -> None:
        """Delete the examples of every prompt that was served before a Unix time."""
        for entries in self.by_prompt():
            if entries[0].served_at < served_before:
                self._remove(entries[0].prompt_hash)
                self.is_full = False

    def read_reply(self, entry: Entry) -> ServedReply | None:
        """Read an example as it was added. If it is gone or damaged, forget its prompt and return None."""
        try:
            with safe_open(self._path(entry.id), "numpy") as file:
                facts = json.loads(file.metadata()["leadout"])
                tokens = file.get_tensor("tokens").tolist()
                hidden_states = file.get_tensor("hidden_states")
            sampling = Sampling(*facts["sampling"])
            start = len(tokens) - 1 - len(hidden_states)
            return ServedReply(
                tokens,
                entry.prompt_length,
                sampling,
                facts["end_tokens"],
                entry.has_grammar,
                start,
                [hidden_states],
            )
        except _UNREADABLE:
            self._remove(entry.prompt_hash)
            return None

    def read(self, entries: Sequence[Entry]) -> Iterator[Example]:
        """Yield those of some examples that are still there, for training."""
        for entry in entries:
            reply = self.read_reply(entry)
            if reply:
                yield self._as_example(reply)

    def sample(self, last_prompt_id: int, rng: random.Random) -> Iterator[Example]:
        """Yield random examples for ever, the recent ones most often, of the prompts up to a `first_id`."""
        while True:
            prompts = [entries for entries in self.by_prompt() if entries[0].first_id <= last_prompt_id]
            if not prompts:
                raise NoExamplesError
            entries = []
            weights = []
            for age, replies in enumerate(reversed(prompts)):
                entries += replies
                weights += [1 / (_RECENCY_SCALE + age) / len(replies)] * len(replies)
            yield from self.read(rng.choices(entries, weights, k=_DRAWS_PER_LISTING))

    def _as_example(self, reply: ServedReply) -> Example:
        (rows,) = reply.hidden_states
        start = reply.start
        if self._reads_only_tokens:
            start = max(reply.prompt_length - LEARNING_CONTEXT, 0)
            rows = np.pad(rows, [(reply.start - start, 0), (0, 0)])
        hidden_states = torch.from_numpy(rows).view(torch.bfloat16).unflatten(1, (-1, self._hidden_size))
        return Example(
            reply.tokens[start:], reply.prompt_length - start, reply.sampling, hidden_states, start
        )

    def _has_room_for(self, num_bytes: int) -> bool:
        sizes = [entry.num_bytes for entries in self.by_prompt() for entry in entries]
        return len(sizes) < _MAX_EXAMPLES and sum(sizes) + num_bytes <= self._max_bytes

    def _shrink(self) -> None:
        """Delete the oldest prompts' examples until the rest are within the limits."""
        prompts = self.by_prompt()
        num_bytes = sum(entry.num_bytes for entries in prompts for entry in entries)
        num_examples = sum(map(len, prompts))
        for entries in prompts:
            if num_bytes <= self._max_bytes and num_examples <= _MAX_EXAMPLES:
                return
            self.is_full = True
            self._remove(entries[0].prompt_hash)
            num_bytes -= sum(entry.num_bytes for entry in entries)
            num_examples -= len(entries)

    def _remove(self, prompt_hash: bytes) -> None:
        with self._lock:
            for entry in self._by_prompt.pop(prompt_hash, []):
                self._path(entry.id).unlink(missing_ok=True)

    def _path(self, example_id: int) -> Path:
        return self._folder / f"{example_id}.safetensors"


class NoExamplesError(Exception):
    """All the examples that were being trained on have been dropped."""


def _serialize(reply: ServedReply, first_id: int, served_at: float) -> bytes:
    facts = {
        "format_version": FORMAT_VERSION,
        "first_id": first_id,
        "served_at": served_at,
        "prompt_length": reply.prompt_length,
        "sampling": reply.sampling,
        "end_tokens": reply.end_tokens,
        "has_grammar": reply.has_grammar,
    }
    tensors = {
        "tokens": np.array(reply.tokens, np.int32),
        "hidden_states": np.concatenate(reply.hidden_states),
    }
    return save(tensors, {"leadout": json.dumps(facts)})


def _read_entry(path: Path) -> Entry:
    with safe_open(path, "numpy") as file:
        facts = json.loads(file.metadata()["leadout"])
        tokens = file.get_tensor("tokens").tolist()
    if facts["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{path} has another format")
    return Entry(
        id=int(path.name.removesuffix(".safetensors")),
        first_id=facts["first_id"],
        served_at=facts["served_at"],
        prompt_hash=hash_tokens(tokens[: facts["prompt_length"]]),
        tokens_hash=hash_tokens(tokens),
        prompt_length=facts["prompt_length"],
        has_grammar=facts["has_grammar"],
        num_bytes=path.stat().st_size,
    )


def _with_prompt_states_of(first: ServedReply, later: ServedReply) -> ServedReply:
    """Give a later reply to a prompt the first one's hidden states of that prompt.

    Its own pass is likely to have found nearly all of the prompt in the prefix cache.
    """
    last_position = first.prompt_length - 1  # which every request computes, to sample its first token
    prompt_rows = np.concatenate(first.hidden_states)[: last_position - first.start]
    reply_rows = np.concatenate(later.hidden_states)[last_position - later.start :]
    return later._replace(start=first.start, hidden_states=[prompt_rows, reply_rows])
