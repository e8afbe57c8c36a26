"""Finds out what a server is and what it accepts, and lists the arms to compare on it."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp
from pydantic import BaseModel, Field, ValidationError

from leadout.errors import LeadoutError
from leadout.prompt_file import Body, chat_body
from leadout.tools.bench.client import Reply, complete, describe, error_message, printable
from leadout.tools.bench.prediction import Costs

BYPASS = "bypass"
DEFAULT_SMALL_BLOCK = 3
DISCOVERY_TIMEOUT = aiohttp.ClientTimeout(total=15)
REFUSALS = {400, 422}
OPTIONAL_FIELDS = ("cache_salt", "cache_prompt", "ignore_eos", "seed", "stream_options")


class _Drafter(BaseModel):
    method: str
    num_speculative_tokens: int


class _Target(BaseModel):
    costs: Costs | None = None


class Status(BaseModel):
    """The part of a leadout server's `/status` that a benchmark needs."""

    policy: str
    targets: list[_Target]
    speculation: _Drafter | None = None


class Server(BaseModel):
    name: str
    url: str
    model: str | None = None
    leadout: Status | None = None
    refused_fields: list[str] = []
    headers: dict[str, str] = Field(default={}, exclude=True)

    @classmethod
    def at(cls, url: str, name: str | None, api_key: str | None, model: str | None = None) -> "Server":
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError(url)
        except ValueError:
            raise LeadoutError(f"{url!r} is not a URL such as http://127.0.0.1:8000") from None
        if parts.username is not None:
            raise LeadoutError("a URL goes into the report, so it cannot hold a password; use --api-key")
        root = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
        headers = {"Authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        return cls(name=printable(name or parts.netloc), url=root, model=model, headers=headers)

    @property
    def costs(self) -> Costs | None:
        targets = self.leadout.targets if self.leadout else []
        return next((target.costs for target in targets if target.costs), None)

    async def ask(self, session: aiohttp.ClientSession, body: Body, without: Sequence[str] = ()) -> Reply:
        # A fresh salt for every request: no arm finds a prefix that an earlier one left behind.
        body = body | {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        body["cache_salt"] = uuid.uuid4().hex
        if self.leadout is None:
            body["cache_prompt"] = False
        for field in (*self.refused_fields, *without):
            body.pop(field, None)
        return await complete(session, self.url, self.headers, body)

    async def discover(self, session: aiohttp.ClientSession) -> None:
        try:
            self.leadout = await self._read_status(session)
            self.model = self.model or await self._read_first_model(session)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LeadoutError(f"cannot reach {self.url}: {describe(error)}") from error

    async def find_refused_fields(self, session: aiohttp.ClientSession, endpoint_of: Body) -> None:
        """Strict servers reject what they do not know, so such a one is offered each field alone."""
        probe = greeting(endpoint_of) | {"max_tokens": 1, "seed": 0, "ignore_eos": False}

        async def refuses(*fields: str) -> bool:
            others = [field for field in OPTIONAL_FIELDS if field not in fields]
            return (await self.ask(session, probe, without=others)).status in REFUSALS

        if await refuses(*OPTIONAL_FIELDS) and not await refuses():
            self.refused_fields = [field for field in OPTIONAL_FIELDS if await refuses(field)]

    async def _get(self, session: aiohttp.ClientSession, path: str) -> tuple[int, bytes]:
        async with session.get(self.url + path, headers=self.headers, timeout=DISCOVERY_TIMEOUT) as response:
            return response.status, await response.read()

    async def _read_status(self, session: aiohttp.ClientSession) -> Status | None:
        _, payload = await self._get(session, "/status")
        try:
            return Status.model_validate_json(payload)
        except ValidationError as error:
            faults = [fault["loc"] for fault in error.errors()]
            if {(), ("policy",), ("targets",)} & set(faults):
                return None
            place = ".".join(map(str, faults[0]))
            raise LeadoutError(
                f"{self.url} is a leadout server, but its /status is unreadable at {place}"
            ) from error

    async def _read_first_model(self, session: aiohttp.ClientSession) -> str:
        status, payload = await self._get(session, "/v1/models")
        if status in (401, 403):
            raise LeadoutError(f"{self.url} wants a valid API key; give --api-key, or --peer-api-key")
        try:
            return str(json.loads(payload)["data"][0]["id"])
        except (ValueError, LookupError, TypeError):
            answer = f"HTTP {status}: {error_message(payload)}"
            raise LeadoutError(f"{self.url}/v1/models lists no model ({answer})") from None


@dataclass(frozen=True)
class Arm:
    """One way of serving the requests. With no `block_size`, the server decides."""

    name: str
    server: Server
    block_size: int | None = None

    async def ask(self, session: aiohttp.ClientSession, body: Body) -> Reply:
        if self.block_size is not None:
            body = body | {"speculation": {"block_size": self.block_size}}
        return await self.server.ask(session, body)


def greeting(like: Body) -> Body:
    """A prompt that is in no workload, for the same endpoint as `like`."""
    text = "Count from one to twenty."
    return chat_body(text) if "messages" in like else {"prompt": text}


def arms_of(main: Server, peers: list[Server], block_sizes: list[int] | None) -> list[Arm]:
    """The first arm is the baseline. A peer is one arm, as its operator set it up."""
    if main.leadout and main.leadout.speculation:
        largest = main.leadout.speculation.num_speculative_tokens
        sizes = sorted(set(block_sizes or [min(DEFAULT_SMALL_BLOCK, largest), largest]) - {0})
        if sizes and sizes[-1] > largest:
            raise LeadoutError(f"--block-sizes: {main.url} drafts at most {largest} tokens, not {sizes[-1]}")
        fixed = [Arm(f"block {size}", main, size) for size in sizes]
        arms = [Arm(BYPASS, main, 0), *fixed, Arm(main.leadout.policy, main)]
    elif block_sizes and any(block_sizes):
        raise LeadoutError(f"--block-sizes: {main.url} is not a leadout server with a drafter")
    else:
        arms = [Arm(main.name, main)]
    for peer in peers:
        if any(arm.name == peer.name for arm in arms):
            raise LeadoutError(f"--peer: two arms are called {peer.name!r}; name it with --peer NAME=URL")
        arms.append(Arm(peer.name, peer))
    return arms
