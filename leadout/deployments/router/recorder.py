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

from leadout.api.bodies import CompletionBody, Generation
from leadout.config.settings import Recording
from leadout.engine.reply import Reply

logger = logging.getLogger(__name__)

_VERSION = 1
_BACKLOG = 64  # requests that may wait for a slow disk. Any more go unrecorded.


class Recorder:
    def __init__(self, model: str) -> None:
        self.settings: Recording | None = None
        self._model, self.backlog = model, Queue[tuple[Recording, Generation, Reply]](_BACKLOG)
        threading.Thread(target=self._write_backlog, name="recorder", daemon=True).start()

    def offer(self, body: Generation, reply: Reply) -> None:
        """A finished request, with the first choice of its first prompt. It never waits."""
        if self.settings and random.random() < self.settings.fraction:
            with suppress(Full):
                self.backlog.put_nowait((self.settings, body, reply))

    def _write_backlog(self) -> None:
        reported = ""
        while True:
            settings, body, reply = self.backlog.get()
            try:
                _append(settings, self._line(body, reply))
            except Exception as error:
                if reported != (warning := f"Not recording to {settings.path}: {error}"):
                    logger.warning(reported := warning)
            self.backlog.task_done()

    def _line(self, body: Generation, reply: Reply) -> bytes:
        # Neither the salt nor the fields that we ignore, such as `user`, have any bearing on a reply.
        left_out = {"cache_salt", *(body.model_extra or ())}
        record = body.model_dump(by_alias=True, exclude_unset=True, exclude=left_out)
        if isinstance(body, CompletionBody):
            record["prompt"] = body.batch[0]
        record["reply"] = {
            "version": _VERSION,
            "model": self._model,
            "seed": reply.request.sampling.seed,
            "text": reply.text,
            "tokens": reply.tokens,
        }
        return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def _append(settings: Recording, line: bytes) -> None:
    """Under a lock, so that Routers which share the file also share its cap."""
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
