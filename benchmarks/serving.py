"""A real `leadout serve` for the length of a benchmark, and what its processes use."""

import asyncio
import random
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import aiohttp
import psutil

from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.prompt_file import Body
from leadout.tools.bench.client import Reply
from leadout.tools.bench.servers import Arm, Server
from leadout.tools.bench.workloads import built_in

PORT = 8400


class Served:
    def __init__(self, process: psutil.Process) -> None:
        self._process, self.server = process, Server.at(f"127.0.0.1:{PORT}", "leadout", None)

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in self._processes())

    def memory(self) -> int:
        """The proportional set size of all its processes."""
        return sum(each.memory_full_info().pss for each in self._processes())

    def idle_share(self, seconds: float) -> float:
        """Of one core."""
        before = self.cpu_seconds()
        time.sleep(seconds)
        return (self.cpu_seconds() - before) / seconds

    def _processes(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]


@contextmanager
def serving(*arguments: str) -> Iterator[Served]:
    command = [str(Path(sys.executable).with_name("leadout")), "serve", *arguments, f"--port={PORT}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        try:
            said = ""
            while "Ready in" not in said:
                said += (line := process.stdout.readline())
                if not line:
                    sys.exit(said)
            print(line.partition(" at ")[0].strip(), flush=True)
            threading.Thread(target=process.stdout.read, daemon=True).start()  # or a full pipe would stall it
            yield Served(psutil.Process(process.pid))
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()


def send_requests(arm: Arm, bodies: Sequence[Body]) -> list[Reply]:
    """All at once, greedily."""

    async def together() -> list[Reply]:
        connector, forever = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=forever) as session:
            await arm.server.discover(session)
            return await asyncio.gather(*(arm.ask(session, body | {"temperature": 0}) for body in bodies))

    replies = asyncio.run(together())
    if errors := {reply.error for reply in replies if reply.error}:
        sys.exit(f"{arm.name} failed: {errors}")
    return replies


def make_prompt(length: int, model: str) -> str:
    """So many tokens of the built-in prompts."""
    tokenizer = ResolvedConfig.resolve(EngineSettings(model)).target.tokenizer()
    texts = [body["messages"][-1]["content"] for body in built_in("mix").bodies]
    tokens = tokenizer.encode("\n".join(random.Random(0).choices(texts, k=length)))
    return b"".join(map(tokenizer.token_bytes, tokens[:length])).decode(errors="ignore")
