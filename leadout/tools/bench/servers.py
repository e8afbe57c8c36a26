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
from leadout.tools.bench.client import RequestResult, complete, describe_error, error_message, printable
from leadout.tools.bench.prediction import Costs

BYPASS = "bypass"
DEFAULT_SMALL_BLOCK = 3
DISCOVERY_TIMEOUT = aiohttp.ClientTimeout(total=15)
# A recording is there to train a drafter on real traffic, which these requests are not.
NOT_RECORDED = {"X-Leadout-Record": "false"}
REFUSAL_STATUSES = {400, 422}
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
    """A server under test, and what has been found out about it."""

    name: str
    url: str
    model: str | None = None
    leadout: Status | None = None  # None for any other kind of server
    refused_fields: list[str] = []
    headers: dict[str, str] = Field(default={}, exclude=True)

    @classmethod
    def from_url(cls, url: str, name: str | None, api_key: str | None, model: str | None = None) -> "Server":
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

    async def send(
        self, session: aiohttp.ClientSession, body: Body, without: Sequence[str] = ()
    ) -> RequestResult:
        """Send a streaming request, less the fields that the server refuses and those in `without`."""
        body = body | {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        # A fresh salt for every request: no arm finds a prefix that an earlier one left behind.
        body.setdefault("cache_salt", uuid.uuid4().hex)
        if self.leadout is None:
            body["cache_prompt"] = False
        for field in (*self.refused_fields, *without):
            body.pop(field, None)
        headers = self.headers | NOT_RECORDED if self.leadout else self.headers
        return await complete(session, self.url, headers, body)

    async def discover(self, session: aiohttp.ClientSession) -> None:
        """Find out whether this is a leadout server, and which model it serves."""
        try:
            self.leadout = await self._read_status(session)
            self.model = self.model or await self._read_first_model(session)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LeadoutError(f"cannot reach {self.url}: {describe_error(error)}") from error

    async def find_refused_fields(self, session: aiohttp.ClientSession, example: Body) -> None:
        """Probe which of the optional request fields the server refuses, and set `refused_fields`.

        They are offered together first, and each alone only if that fails.
        """
        probe = warm_up_body(example) | {"max_tokens": 1, "seed": 0, "ignore_eos": False}

        async def refuses(*fields: str) -> bool:
            others = [field for field in OPTIONAL_FIELDS if field not in fields]
            return (await self.send(session, probe, without=others)).status in REFUSAL_STATUSES

        if await refuses(*OPTIONAL_FIELDS) and not await refuses():
            self.refused_fields = [field for field in OPTIONAL_FIELDS if await refuses(field)]

    async def _get(self, session: aiohttp.ClientSession, path: str) -> tuple[int, bytes]:
        async with session.get(self.url + path, headers=self.headers, timeout=DISCOVERY_TIMEOUT) as response:
            return response.status, await response.read()

    async def _read_status(self, session: aiohttp.ClientSession) -> Status | None:
        """A leadout server's /status, or None if the answer does not look like one."""
        _, payload = await self._get(session, "/status")
        try:
            return Status.model_validate_json(payload)
        except ValidationError as error:
            bad_paths = [problem["loc"] for problem in error.errors()]
            if {(), ("policy",), ("targets",)} & set(bad_paths):
                return None
            field = ".".join(map(str, bad_paths[0]))
            raise LeadoutError(
                f"{self.url} is a leadout server, but its /status is unreadable at {field}"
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

    async def send(self, session: aiohttp.ClientSession, body: Body) -> RequestResult:
        if self.block_size is not None:
            body = body | {"speculation": {"block_size": self.block_size}}
        return await self.server.send(session, body)


def warm_up_body(like: Body) -> Body:
    """A request whose prompt is in no workload, for the same endpoint as `like`."""
    text = "Count from one to twenty."
    return chat_body(text) if "messages" in like else {"prompt": text}


def list_arms(main: Server, peers: list[Server], block_sizes: list[int] | None) -> list[Arm]:
    """The arms to compare, with the baseline first. A peer is one arm, as its operator set it up."""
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
