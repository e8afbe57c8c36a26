"""Structured output: writes a constraint as a grammar, and vets it in a process of its own."""

import hashlib
import json
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from llguidance import LLMatcher

from leadout.errors import InvalidRequestError
from leadout.structured_output import matcher
from leadout.structured_output.params import StructuredOutputsParams

LONGEST_GRAMMAR = 1 << 20  # characters
_VETTING_S = 0.7  # of CPU time, so that load does not change who is refused
_TOO_COMPLEX = "it is too complex or too deeply nested"
_TOO_LONG = f"it is longer than {LONGEST_GRAMMAR} characters"
_LONGEST_COMPLAINT = 400
# With free whitespace, a model can go on writing nothing else. Fixed, it is forced, and so guessed for free.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

Question = tuple[list[int], list[int], int]  # the arguments of `Matcher.answer`


def grammar_of(wanted: StructuredOutputsParams, param: str) -> str:
    try:
        if wanted.regex is not None:
            return LLMatcher.grammar_from_regex(_bounded(wanted.regex))
        if (choices := wanted.choice) is not None:
            if len(choices) > LONGEST_GRAMMAR // len('"" | '):  # without spending seconds to write them out
                raise ValueError(_TOO_LONG)
            if isinstance(choices, str) or not choices or not all(isinstance(each, str) for each in choices):
                raise ValueError("choice must be a list of one or more strings")
            return LLMatcher.grammar_from_lark(_bounded(f"start: {' | '.join(map(json.dumps, choices))}"))
        schema = {"type": "object"} if wanted.json is None else wanted.json
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        return LLMatcher.grammar_from_json_schema(_bounded(text), defaults=_LAYOUT)
    except (ValueError, TypeError, RecursionError) as error:
        raise _refusal(param, str(error)) from error


class Matchers:
    """Starts the process in which a grammar runs. Any thread may use it."""

    def __init__(self, folder: Path, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._model = str(folder / "tokenizer.json"), vocab_size, sorted(end_tokens)
        self._lock = threading.Lock()
        self._parent: subprocess.Popen[bytes] | None = None
        self._vetted: deque[bytes] = deque(maxlen=256)  # digests

    def warm_up(self) -> None:
        """Otherwise the first grammar waits while the tokenizer is read."""
        with self._lock:
            if self._parent is None or self._parent.poll() is not None:
                self._callers, theirs = socket.socketpair()
                with theirs:  # In a session of its own, Ctrl-C does not reach it. It ends when we do.
                    command = [sys.executable, "-P", matcher.__file__, json.dumps(self._model)]
                    self._parent = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
                weakref.finalize(self, _dismiss, self._parent, self._callers)

    def vet(self, grammar: str, param: str) -> None:
        """Blocks until the grammar has been compiled, and has allowed a first token."""
        if not self._model[-1]:
            raise _refusal(param, "this model has no end token")
        if len(grammar) > 2 * LONGEST_GRAMMAR:  # escapes and the model's own syntax have been added
            raise _refusal(param, _TOO_LONG)
        if (digest := hashlib.sha256(grammar.encode(errors="surrogatepass")).digest()) in [*self._vetted]:
            return
        with self.open(grammar, ([], [], 0), _VETTING_S) as line:
            if isinstance(answer := hear(line), str):
                raise _refusal(param, answer)
        self._vetted.append(digest)

    def open(self, grammar: str, question: Question, limit_s: float) -> Connection:
        """The grammar goes by file, because a socket would make us wait until it was read."""
        self.warm_up()
        ours, theirs = socket.socketpair()
        with ours, theirs, tempfile.TemporaryFile() as opening:
            pickle.dump((grammar, question, limit_s), opening)
            opening.seek(0)
            socket.send_fds(self._callers, [b"."], [theirs.fileno(), opening.fileno()])
            ours.setblocking(True)
            return Connection(ours.detach())


def hear(line: Connection) -> matcher.Masks | str:
    """A matcher's answer, or else what went wrong."""
    try:
        answer = line.recv()
    except (EOFError, OSError):
        return _TOO_COMPLEX
    return (
        "no text can satisfy it" if isinstance(answer, str) and answer.startswith("NoExtension") else answer
    )


def _dismiss(parent: subprocess.Popen[bytes], callers: socket.socket) -> None:
    callers.close()
    parent.kill()
    parent.wait()


def _bounded(text: str) -> str:
    if len(text) > LONGEST_GRAMMAR:
        raise ValueError(_TOO_LONG)
    return text


def _refusal(param: str, cause: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} cannot be enforced: {brief(cause)}", param)


def brief(cause: str) -> str:
    return " ".join(cause.replace("<non-verbose/>", "").split())[:_LONGEST_COMPLAINT].rstrip(".") + "."
