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

    def replacing(self, old_keys: list[ApiKey]) -> list[ApiKey]:
        """Return the keys that a running server should have in place of `old_keys`."""
        keys = self.source.keys
        if self.from_flags or self.source.has_names:
            return keys
        # Clients read LEADOUT_API_KEY too, so one that holds a working key does not ask to revoke the others.
        if {key.digest for key in keys} <= {key.digest for key in old_keys}:
            return old_keys
        return keys
