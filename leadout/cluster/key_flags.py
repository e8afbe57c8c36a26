"""The API keys that `serve` and `apply` are given. This is imported before Ray's environment is set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from leadout.api.key_source import API_KEY_FILE, KeySource
from leadout.api.keys import ApiKey
from leadout.machine import API_KEY

ApiKeyFlags = Annotated[
    list[str] | None,
    typer.Option(
        "--api-key",
        metavar="KEY",
        help=f"A key that clients may send; repeat for more. By default ${API_KEY}.",
    ),
]
ApiKeyFileFlag = Annotated[
    str | None,
    typer.Option("--api-key-file", metavar="FILE", help=f"A file of named keys. By default ${API_KEY_FILE}."),
]


@dataclass(frozen=True)
class GivenKeys:
    """The API keys that a command was given, by its flags or else by the environment."""

    source: KeySource
    from_flags: bool

    @classmethod
    def from_command_line(cls, secrets: list[str] | None, file: str | None = None) -> "GivenKeys":
        if secrets or file is not None:
            path = None if file is None else Path(file)
            return cls(KeySource(secrets or [], file=path), from_flags=True)
        return cls(KeySource.from_environment(), from_flags=False)

    def replaces(self, old_keys: list[ApiKey]) -> bool:
        """Return whether these keys are meant to take the place of a running server's `old_keys`."""
        if self.from_flags or self.source.has_names:
            return True
        # Clients read LEADOUT_API_KEY too, so one that holds a working key does not ask to revoke the others.
        old_digests = {key.digest for key in old_keys}
        return any(key.digest not in old_digests for key in self.source.keys)

    def replacing(self, old_keys: list[ApiKey]) -> list[ApiKey]:
        """Return the keys that a running server should have in place of `old_keys`."""
        return self.source.keys if self.replaces(old_keys) else old_keys
