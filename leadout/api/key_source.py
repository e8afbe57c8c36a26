"""Gathers the API keys that a process was given, and follows their file as it changes."""

import os
from collections.abc import Sequence
from pathlib import Path

from leadout.api.key_file import parse_key_file
from leadout.api.keys import SECRET_PATTERN, ApiKey, numbered_keys
from leadout.errors import StartupError
from leadout.machine import API_KEY

# Names of environment variables.
API_KEYS = "LEADOUT_API_KEYS"  # holds what a key file would
API_KEY_FILE = "LEADOUT_API_KEY_FILE"

POLL_PERIOD_S = 1.0
_MAX_FILE_BYTES = 1 << 20


class KeySource:
    """The keys from bare secrets, a key file's text and a key file. Creating one raises if any is broken."""

    def __init__(self, secrets: Sequence[str] = (), text: str = "", file: Path | None = None) -> None:
        if not all(SECRET_PATTERN.fullmatch(secret) for secret in secrets):
            raise StartupError("The API key must be printable ASCII with no spaces, as it goes in a header.")
        self.has_names = bool(text or file)
        self._bare_secrets = list(dict.fromkeys(secrets))
        self._text = text
        self._file = file
        content = self._read_file()
        self.is_watched = file is not None and file.is_file()  # a pipe can be read only once
        self._keys_by_secret: dict[str, ApiKey] = {}
        self._update_keys(content)
        # What the file last held, or the message of the error in reading it.
        self._handled: bytes | str = content
        self._last_seen: bytes | str = content

    @classmethod
    def from_environment(cls) -> "KeySource":
        secret = os.environ.get(API_KEY)
        file = os.environ.get(API_KEY_FILE)
        return cls([secret] if secret else [], os.environ.get(API_KEYS, ""), Path(file) if file else None)

    @property
    def keys(self) -> list[ApiKey]:
        return list(self._keys_by_secret.values())

    @property
    def first_secret(self) -> str | None:
        """A secret that works, for a request that the server's own command makes."""
        return next(iter(self._keys_by_secret), None)

    def poll(self) -> bool:
        """Read the file again, and return whether `keys` have changed.

        A broken file leaves them as they were, and raises a StartupError once.
        """
        if not self.is_watched:
            return False
        seen: bytes | str
        try:
            seen = self._read_file()
        except StartupError as error:
            seen = str(error)
        # Half of a file can be valid too, so it must be the same in two polls.
        is_settled = seen == self._last_seen
        self._last_seen = seen
        if not is_settled or seen == self._handled:
            return False

        self._handled = seen
        if isinstance(seen, str):
            raise StartupError(seen)
        old_keys = self.keys
        self._update_keys(seen)
        return self.keys != old_keys

    def _read_file(self) -> bytes:
        if self._file is None:
            return b""
        try:
            with self._file.open("rb") as file:
                content = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            # Its name is left out, in case a key was given in place of it.
            raise StartupError(f"The API key file cannot be read: {error.strerror}.") from None
        if len(content) > _MAX_FILE_BYTES:
            raise StartupError(f"{self._file} is larger than 1 MiB, so it is not a key file.")
        return content

    def _update_keys(self, file_content: bytes) -> None:
        """Combine the named keys with the bare ones, or raise and change nothing."""
        if self._text and self._file:
            raise StartupError(f"Set {API_KEYS} or {API_KEY_FILE}, not both.")
        named = {}
        if self._text:
            named = parse_key_file(os.fsencode(self._text), API_KEYS)
        if self._file:
            named = parse_key_file(file_content, str(self._file))

        # Clients read LEADOUT_API_KEY too, so it may well hold one of the named keys.
        unnamed = [secret for secret in self._bare_secrets if secret not in named]
        numbered = dict(zip(unnamed, numbered_keys(unnamed), strict=True))
        taken_names = {key.name for key in named.values()}
        for key in numbered.values():
            if key.name in taken_names:
                raise StartupError(f"Two API keys are named {key.name}, since one was given with no name.")
        self._keys_by_secret = named | numbered
        # A secret that has had a name belongs to the file, or removing it there would not revoke it.
        self._bare_secrets = unnamed
