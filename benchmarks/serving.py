"""A real `leadout serve` for the length of a benchmark, and what its processes use."""

import asyncio
import random
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
import psutil

from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.prompt_file import Body
from leadout.tools.bench.client import RequestResult
from leadout.tools.bench.servers import Arm, Server
from leadout.tools.bench.workloads import built_in

PORT = 8400
# A server is frozen for less time than it takes one of its parts to give another up.
_FROZEN_S = 10
_AWAKE_S = 0.1


class ServerProcess:
    """A running `leadout serve`, with all the processes that it has started."""

    def __init__(self, process: psutil.Process, port: int) -> None:
        self._process = process
        self.server = Server.from_url(f"127.0.0.1:{port}", "leadout", None)

    def cpu_seconds(self) -> float:
        return sum(times.user + times.system for times in map(psutil.Process.cpu_times, self._processes()))

    def memory(self) -> int:
        """The proportional set size of all its processes."""
        return sum(process.memory_full_info().pss for process in self._processes())

    def idle_cpu_fraction(self, seconds: float) -> float:
        """Wait, and return the fraction of one core that the server used meanwhile."""
        before = self.cpu_seconds()
        time.sleep(seconds)
        return (self.cpu_seconds() - before) / seconds

    @contextmanager
    def frozen(self, spared: Collection[psutil.Process] = ()) -> Iterator[None]:
        """Suspend its processes for the length of the block, which must be shorter than its timeouts."""
        processes = [process for process in self._processes() if process not in spared]
        try:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    @contextmanager
    def mostly_frozen(self) -> Iterator[None]:
        """Suspend its processes for a block of any length, but for moments in which they send heartbeats."""
        is_frozen = threading.Event()
        is_over = threading.Event()

        def freeze_repeatedly() -> None:
            while not is_over.is_set():
                with self.frozen():
                    is_frozen.set()
                    is_over.wait(_FROZEN_S)
                is_over.wait(_AWAKE_S)

        thread = threading.Thread(target=freeze_repeatedly)
        thread.start()
        is_frozen.wait()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _processes(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]


@contextmanager
def serving(*arguments: str, port: int = PORT) -> Iterator[ServerProcess]:
    """Start `leadout serve` with these arguments, wait until it is ready, and stop it afterwards."""
    command = [str(Path(sys.executable).with_name("leadout")), "serve", *arguments, f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        assert process.stdout
        try:
            output = ""
            while "Ready in" not in output:
                line = process.stdout.readline()
                if not line:
                    sys.exit(output)
                output += line
            print(line.partition(" at ")[0].strip(), file=sys.stderr, flush=True)
            threading.Thread(target=process.stdout.read, daemon=True).start()  # or a full pipe would stall it
            yield ServerProcess(psutil.Process(process.pid), port)
        finally:
            process.send_signal(signal.SIGTERM)
            process.wait()


def discover(server: Server) -> None:
    """Read a server's model and its present pass times into `server`."""
    send_requests(Arm(server.name, server), [])


def send_requests(arm: Arm, bodies: Sequence[Body]) -> list[RequestResult]:
    """Send all the requests at once, at temperature 0. Exit if any fails."""

    async def send_all() -> list[RequestResult]:
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(total=None)
        ) as session:
            await arm.server.discover(session)
            return await asyncio.gather(*(arm.send(session, body | {"temperature": 0}) for body in bodies))

    results = asyncio.run(send_all())
    errors = {result.error for result in results if result.error}
    if errors:
        sys.exit(f"{arm.name} failed: {errors}")
    return results


def make_prompt(length: int, model: str) -> str:
    """A prompt of `length` of the model's tokens, made from the built-in prompts."""
    tokenizer = ResolvedConfig.resolve(EngineSettings(model)).target.tokenizer()
    texts = [body["messages"][-1]["content"] for body in built_in("mix").bodies]
    tokens = tokenizer.encode("\n".join(random.Random(0).choices(texts, k=length)))
    return b"".join(map(tokenizer.token_bytes, tokens[:length])).decode(errors="ignore")
