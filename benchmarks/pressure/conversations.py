"""Whether each turn of a conversation finds its history cached, and how evenly the Targets are loaded."""

import asyncio
import random
import re
import statistics
from collections import Counter

import aiohttp

from benchmarks.pressure.client import BYSTANDER, chat, connect, random_text
from tests.serving import Server, eventually

NUM_TARGETS = 4
_NUM_CONVERSATIONS = 16
_NUM_TURNS = 10
_SYSTEM_PROMPT = random_text(random.Random("system"), 500)


async def conversations(server: Server) -> None:
    async with connect(server.url, BYSTANDER) as session:
        talks = await asyncio.gather(*(_converse(session, seed) for seed in range(_NUM_CONVERSATIONS)))
    shares = [share for talk in talks for share in talk]
    print(
        f"History from the cache: mean {statistics.mean(shares):.1%}, least {min(shares):.1%}, "
        f"90% or more in {sum(share >= 0.9 for share in shares)} of {len(shares)} later turns"
    )

    eventually(lambda: len(_logged_requests(server)) == _NUM_CONVERSATIONS * _NUM_TURNS)
    requests: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    for fields in _logged_requests(server):
        requests[fields["replica"]] += 1
        prefilled = int(fields["prompt_tokens"]) - int(fields["cached_tokens"])
        tokens[fields["replica"]] += prefilled + int(fields["completion_tokens"])
    for name, counts in ("requests", requests), ("computed tokens", tokens):
        ratio = max(counts.values()) / (counts.total() / NUM_TARGETS)
        print(f"  {name} by Target: {sorted(counts.values())}, at most {ratio:.2f}x the mean")


async def _converse(session: aiohttp.ClientSession, seed: int) -> list[float]:
    """Hold one conversation, and return the share of each later turn's history that came from the cache."""
    rng = random.Random(seed)
    messages = [{"role": "system", "content": _SYSTEM_PROMPT}]
    shares = []
    history_tokens = 0
    for _ in range(_NUM_TURNS):
        await asyncio.sleep(rng.uniform(0, 0.5))
        messages.append({"role": "user", "content": random_text(rng, rng.randint(50, 400))})
        # An end token inside the reply would be missing from the text that the next turn sends back.
        body = chat(rng.randint(16, 64), messages=messages, seed=seed, logit_bias={0: -100})
        async with session.post("/v1/chat/completions", json=body, raise_for_status=True) as response:
            reply = await response.json()
        if history_tokens:
            shares.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"] / history_tokens)
        history_tokens = reply["usage"]["total_tokens"]
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    return shares


def _logged_requests(server: Server) -> list[dict[str, str]]:
    lines = [line for line in server.log.read_text().splitlines() if "outcome=" in line]
    return [dict(re.findall(r"(\w+)=(\S+)", line)) for line in lines]
