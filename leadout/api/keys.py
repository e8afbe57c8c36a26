"""API keys as the server holds them: by name and digest, so that there is no secret to show."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

SECRET_PATTERN = re.compile("[!-~]+")  # what a header can carry unchanged


@dataclass(frozen=True)
class ApiKey:
    """One key that clients may send, and what the operator has granted it."""

    name: str
    digest: str = field(repr=False)  # the secret's SHA-256
    priority: int = 0  # lower goes first
    max_concurrent_requests: int | None = None  # in each Router
    cache_group: str | None = None  # keys of one group share cached prefixes
    learn: bool = True  # whether a drafter may learn from its requests


def digest_of(secret: str) -> str:
    """Return the SHA-256 of a key's secret, in hexadecimal."""
    return hashlib.sha256(secret.encode()).hexdigest()


def numbered_keys(secrets: Sequence[str]) -> list[ApiKey]:
    """Make keys of secrets that came with no names. They are called key-1, key-2 and so on."""
    distinct = dict.fromkeys(secrets)
    return [ApiKey(f"key-{number}", digest_of(secret)) for number, secret in enumerate(distinct, start=1)]
