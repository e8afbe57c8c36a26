"""Writes a sample of requests, with their replies, in the format that `leadout train` and `bench` read."""

import fcntl
import json
import logging
import os
import random
import stat
import threading
from contextlib import suppress
from pathlib import Path
from queue import Full, Queue
from typing import Protocol

from leadout.api.generation_request import GenerationRequest
from leadout.engine.reply import Reply

logger = logging.getLogger(__name__)

_VERSION = 1
_MAX_BACKLOG = 64  # requests that may wait for a slow disk. Any more go unrecorded.


class RecordingSettings(Protocol):
    """The Router's `record` setting."""

    path: str
    fraction: float
    max_megabytes: float


class Recorder:
    """Appends finished requests to a file, from a thread of its own. `settings` can change at any time."""

    def __init__(self, model: str) -> None:
        self.settings: RecordingSettings | None = None
        self.backlog: Queue[tuple[RecordingSettings, GenerationRequest, Reply]] = Queue(_MAX_BACKLOG)
        self._model = model
        threading.Thread(target=self._write_backlog, name="recorder", daemon=True).start()

    def offer(self, request: GenerationRequest, reply: Reply) -> None:
        """Queue a finished request with its first choice, if it falls in the sample. This never waits."""
        if self.settings and random.random() < self.settings.fraction:
            with suppress(Full):
                self.backlog.put_nowait((self.settings, request, reply))

    def _write_backlog(self) -> None:
        last_warning = ""
        while True:
            settings, request, reply = self.backlog.get()
            try:
                _append(settings, self._line(request, reply))
            except Exception as error:
                warning = f"Not recording to {settings.path}: {error}"
                if warning != last_warning:
                    logger.warning(warning)
                last_warning = warning
            self.backlog.task_done()

    def _line(self, request: GenerationRequest, reply: Reply) -> bytes:
        record = request.replay_body()
        record["reply"] = {
            "version": _VERSION,
            "model": self._model,
            "seed": reply.request.sampling.seed,
            "text": reply.text,
            "tokens": reply.tokens,
        }
        return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _append(settings: RecordingSettings, line: bytes) -> None:
    """Append a line under a lock, so that Routers which share the file also share its cap."""
    Path(settings.path).parent.mkdir(0o700, parents=True, exist_ok=True)
    file = os.open(settings.path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
        status = os.fstat(file)
        if not stat.S_ISREG(status.st_mode) or status.st_uid != os.getuid():
            raise OSError("it is not a plain file of this user's")
        os.fchmod(file, 0o600)
        if status.st_size and os.pread(file, 1, status.st_size - 1) != b"\n":
            line = b"\n" + line  # a crash or a full disk cut the last one short
        if status.st_size + len(line) > settings.max_megabytes * 1e6:
            raise OSError(f"it would pass max_megabytes, {settings.max_megabytes:g}")
        os.write(file, line)
    finally:
        os.close(file)
