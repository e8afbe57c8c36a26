"""The soak's clients, which judge every reply against the text of an engine with no server."""

import asyncio
import math
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import aiohttp
import numba
import openai
import torch

from leadout import LLM, SamplingParams
from tests.serving import eventually

STEADY_CLIENTS = 4
SURGE_CLIENTS = 16  # the two targets hold 12 requests between them
SURGE_PERIOD_S = 60
SURGE_S = 15
BURST_REQUESTS = 1000
CUT_WINDOW_S = 5  # for the proxy to learn that a Router has died


@dataclass(frozen=True)
class Case:
    """A request's options, and the text that each version of the weights gives for them."""

    options: dict
    texts: dict


def reference_cases(models, rng):
    """Make cases for these model folders, by version."""
    # Tiny models gain nothing from threads, and on a busy machine those wait long for one another.
    numba.set_num_threads(1)
    torch.set_num_threads(1)
    llms = {version: LLM(folder) for version, folder in models.items()}
    cases = []
    for seed in range(60):
        prompt = "".join(rng.choices("ab ", k=rng.randint(1, 200)))
        options = {"seed": seed, "temperature": seed % 2, "max_tokens": rng.randint(1, 200)}
        params = SamplingParams(ignore_eos=True, **options)
        texts = {
            version: llm.generate(prompt, params, progress=False)[0].text for version, llm in llms.items()
        }
        cases.append(Case(options | {"prompt": prompt}, texts))
    # Or a reply from the wrong weights would pass.
    assert sum(len(set(case.texts.values())) > 1 for case in cases) > len(cases) / 2
    return cases


class Clients:
    """Threads that send requests, and the tally of what became of those."""

    def __init__(self, server, cases, version):
        self.outcomes = Counter()
        self._server = server
        self._cases = cases
        self._versions = {version}  # of the weights that may answer now
        self._cut_window = (math.inf, math.inf)
        self._lock = threading.Lock()
        self._is_paused = False
        self._num_in_flight = 0
        self._done = threading.Event()

    def count(self, outcome):
        with self._lock:
            self.outcomes[outcome] += 1

    @contextmanager
    def running(self):
        num_clients = STEADY_CLIENTS + SURGE_CLIENTS
        with ThreadPoolExecutor(num_clients) as threads:
            futures = [threads.submit(self._run_client, index) for index in range(num_clients)]
            try:
                yield
            finally:
                self._done.set()
        for future in futures:
            future.result()

    @contextmanager
    def paused(self):
        """Let every request end, and send no more for the length of the block."""
        with self._lock:
            self._is_paused = True
        try:
            eventually(lambda: not self._num_in_flight, 180)
            yield
        finally:
            self._is_paused = False

    @contextmanager
    def expecting_cuts(self):
        """Forgive a broken connection to the requests that run during the block, or just after it."""
        started_at = time.monotonic()
        self._cut_window = (started_at, math.inf)
        yield
        self._cut_window = (started_at, time.monotonic() + CUT_WINDOW_S)

    @contextmanager
    def moving_to(self, version):
        """Accept the texts of both versions of the weights during the block, and then only the new one's."""
        self._versions = self._versions | {version}
        yield
        self._versions = {version}

    def send_burst(self):
        """Send many requests at once. Each must get its whole text or a 429."""

        async def send(session, case):
            body = case.options | {"ignore_eos": True}
            try:
                async with session.post(f"{self._server.url}/v1/completions", json=body) as response:
                    if response.status == 429:
                        return "refused with 429"
                    response.raise_for_status()
                    text = (await response.json())["choices"][0]["text"]
            except (aiohttp.ClientError, TimeoutError) as error:
                return f"LOST in a burst: {error!r}"
            return "right" if any(text == case.texts[version] for version in self._versions) else "WRONG"

        async def send_all():
            cases = random.Random(0).choices(self._cases, k=BURST_REQUESTS)
            async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
                return await asyncio.gather(*(send(session, case) for case in cases))

        for outcome in asyncio.run(send_all()):
            self.count(outcome)

    def _run_client(self, index):
        rng = random.Random(index)
        started_at = time.monotonic()
        while not self._done.wait(0.1):
            in_surge = (time.monotonic() - started_at) % SURGE_PERIOD_S < SURGE_S
            with self._lock:
                if self._is_paused or (index >= STEADY_CLIENTS and not in_surge):
                    continue
                self._num_in_flight += 1
            outcome = self._send_and_judge(rng)
            self.count(outcome)
            with self._lock:
                self._num_in_flight -= 1
            if outcome == "refused with 429":
                self._done.wait(1)

    def _send_and_judge(self, rng):
        """Send a request that is read whole, streamed, or cancelled after a chunk. Returns its outcome."""
        case = rng.choice(self._cases)
        (mode,) = rng.choices(["whole", "cancel", "stream"], weights=[25, 20, 55])
        versions = self._versions
        sent_at = time.monotonic()
        parts = []
        error = None
        try:
            self._send(case, rng.choice([None, None, 0, 3, 8]), mode, parts)
        except openai.RateLimitError:
            return "refused with 429"
        except Exception as caught:
            error = caught

        text = "".join(parts)
        expected = [case.texts[version] for version in versions | self._versions]
        if not any(whole.startswith(text) for whole in expected):
            return "WRONG"
        if error is not None:
            window_start, window_end = self._cut_window
            if sent_at <= window_end and time.monotonic() >= window_start:
                return "cut with its Router"
            return f"LOST: {error!r}"
        if mode == "cancel":
            return "cancelled"
        return "right" if text in expected else "WRONG"

    def _send(self, case, block_size, mode, parts):
        """Send a request, and add its text to `parts` as that arrives. Raises if the reply is cut short."""
        if mode == "whole":
            parts.append(self._server.complete(block_size, **case.options).choices[0].text)
            return
        with self._server.complete(block_size, stream=True, **case.options) as stream:
            for chunk in stream:
                parts.append(chunk.choices[0].text)
                if mode == "cancel" or chunk.choices[0].finish_reason:
                    return
        raise EOFError("The stream ended with no finish reason.")
