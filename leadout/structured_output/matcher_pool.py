"""Starts a process for each grammar, and validates grammars in such processes."""

import hashlib
import json
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO

from leadout.errors import UnavailableError
from leadout.structured_output.grammar import MAX_GRAMMAR_LENGTH, TOO_LONG, grammar_error
from leadout.structured_output.protocol import (
    START_FAILURE,
    MaskRequest,
    receive_acknowledgement,
    receive_masks,
)

_VALIDATION_LIMIT_S = 0.7  # of CPU time, so that load does not change which grammars are refused
_SCRIPT = Path(__file__).with_name("matcher_process.py")


class MatcherPool:
    """Owns the fork server, which holds one model's tokenizer and forks a matcher process for each grammar.

    Any thread may use it.
    """

    def __init__(self, folder: Path, vocab_size: int, end_tokens: frozenset[int]) -> None:
        self._tokenizer_path = folder / "tokenizer.json"
        self._tokenizer_copy: IO[bytes] | None = None
        self._vocab_size = vocab_size
        self._end_tokens = sorted(end_tokens)
        self._lock = threading.Lock()
        self._server: subprocess.Popen[bytes] | None = None
        self._valid_digests: deque[bytes] = deque(maxlen=256)

    def copy_tokenizer(self) -> None:
        """Keep a private copy of tokenizer.json, so that later changes to the model's folder do not count."""
        if not self._tokenizer_path.is_file():
            return
        # It has no name, so it goes when this process does, however that ends.
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, copy.close)
        with self._tokenizer_path.open("rb") as original:
            shutil.copyfileobj(original, copy)
        copy.flush()
        self._tokenizer_copy = copy
        self._tokenizer_path = Path(f"/dev/fd/{copy.fileno()}")

    def warm_up(self) -> None:
        """Start the fork server, so that the first grammar need not wait while the tokenizer is read."""
        with suppress(OSError):  # the first grammar tries again, and reports it
            self._ensure_server()

    def validate(self, grammar: str, param: str) -> None:
        """Raise an InvalidRequestError that names `param` unless `find_error` finds the grammar sound."""
        cause = self.find_error(grammar)
        if cause:
            raise grammar_error(param, cause)

    def find_error(self, grammar: str) -> str | None:
        """Compile a grammar, and return why it fails, or None if it allows a first token.

        It blocks, and raises UnavailableError if no process can be started.
        """
        if not self._end_tokens:
            return "this model has no end token"
        if len(grammar) > 2 * MAX_GRAMMAR_LENGTH:  # escapes and the model's own syntax have been added
            return TOO_LONG
        digest = hashlib.sha256(grammar.encode(errors="surrogatepass")).digest()
        with self._lock:
            if digest in self._valid_digests:
                return None
        try:
            connection = self.start_matcher(grammar, ([], [], 0), _VALIDATION_LIMIT_S)
        except OSError as error:
            raise _unavailable(f"{START_FAILURE}: {error.strerror}") from error
        with connection:
            start_failure = receive_acknowledgement(connection)
            if start_failure:
                raise _unavailable(start_failure)
            response = receive_masks(connection)
        if isinstance(response, str):
            return response
        with self._lock:
            self._valid_digests.append(digest)
        return None

    def start_matcher(self, grammar: str, request: MaskRequest, limit_s: float) -> Connection:
        """Start a process that follows a grammar, and send it its first request, without waiting for it.

        The process sends an acknowledgement before its first response. It ends when the connection closes, or
        when a request takes `limit_s` of CPU time. Raises OSError if the process cannot be asked for.
        """
        self._ensure_server()
        ours, theirs = socket.socketpair()
        # The grammar goes by file, because a socket would make us wait until it was read.
        with ours, theirs, tempfile.TemporaryFile() as arguments:
            pickle.dump((grammar, request, limit_s), arguments)
            arguments.seek(0)
            socket.send_fds(self._server_socket, [b"."], [theirs.fileno(), arguments.fileno()])
            ours.setblocking(True)
            return Connection(ours.detach())

    def _ensure_server(self) -> None:
        """Start the fork server, unless it is running."""
        with self._lock:
            if self._server is not None and self._server.poll() is None:
                return
            arguments = json.dumps([str(self._tokenizer_path), self._vocab_size, self._end_tokens])
            command = [sys.executable, "-P", str(_SCRIPT), arguments]
            inherited_fds = []
            if self._tokenizer_copy is not None:
                self._tokenizer_copy.seek(0)  # on macOS, whoever opens it again shares this offset
                inherited_fds.append(self._tokenizer_copy.fileno())
            ours, theirs = socket.socketpair()
            with ours, theirs:
                # In a session of its own, Ctrl-C does not reach it. It ends when its socket closes.
                self._server = subprocess.Popen(
                    command, stdin=theirs.fileno(), pass_fds=inherited_fds, start_new_session=True
                )
                self._server_socket = ours.dup()
            weakref.finalize(self, _stop_server, self._server, self._server_socket)


def _unavailable(cause: str) -> UnavailableError:
    return UnavailableError(f"The grammar cannot be compiled now, because {cause}.")


def _stop_server(server: subprocess.Popen[bytes], server_socket: socket.socket) -> None:
    server_socket.close()
    server.kill()
    server.wait()
