"""Starts a process for each grammar, and validates grammars in such processes."""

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

from leadout.structured_output.grammar import _TOO_LONG, LONGEST_GRAMMAR, _refusal
from leadout.structured_output.protocol import MaskRequest, receive_masks

_VETTING_S = 0.7  # of CPU time, so that load does not change who is refused
_SCRIPT = Path(__file__).with_name("matcher_process.py")


class MatcherPool:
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
                    command = [sys.executable, "-P", str(_SCRIPT), json.dumps(self._model)]
                    self._parent = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
                weakref.finalize(self, _dismiss, self._parent, self._callers)

    def validate(self, grammar: str, param: str) -> None:
        """Blocks until the grammar has been compiled, and has allowed a first token."""
        if not self._model[-1]:
            raise _refusal(param, "this model has no end token")
        if len(grammar) > 2 * LONGEST_GRAMMAR:  # escapes and the model's own syntax have been added
            raise _refusal(param, _TOO_LONG)
        if (digest := hashlib.sha256(grammar.encode(errors="surrogatepass")).digest()) in [*self._vetted]:
            return
        with self.start_matcher(grammar, ([], [], 0), _VETTING_S) as line:
            if isinstance(answer := receive_masks(line), str):
                raise _refusal(param, answer)
        self._vetted.append(digest)

    def start_matcher(self, grammar: str, question: MaskRequest, limit_s: float) -> Connection:
        """The grammar goes by file, because a socket would make us wait until it was read."""
        self.warm_up()
        ours, theirs = socket.socketpair()
        with ours, theirs, tempfile.TemporaryFile() as opening:
            pickle.dump((grammar, question, limit_s), opening)
            opening.seek(0)
            socket.send_fds(self._callers, [b"."], [theirs.fileno(), opening.fileno()])
            ours.setblocking(True)
            return Connection(ours.detach())


def _dismiss(parent: subprocess.Popen[bytes], callers: socket.socket) -> None:
    callers.close()
    parent.kill()
    parent.wait()
