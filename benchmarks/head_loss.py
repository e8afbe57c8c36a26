"""Kills the head of a Ray cluster that has GCS fault tolerance, under load, and then starts a new one.

    python -m benchmarks.head_loss [SECONDS_WITHOUT_A_HEAD]

The nodes and the config are those that `leadout render kuberay` plans for two Routers, all on this machine.
The workers' proxies share one port, as pods share a Service. It needs redis-server.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import yaml

from leadout.cluster.environment import prepare_environment, private_home

REDIS_PORT = 8410
GCS_PORT = 8411
HEAD_PORT = 8412
SERVICE_PORT = 8413
SERVICE_URL = f"http://127.0.0.1:{SERVICE_PORT}"
DEFAULT_OUTAGE_S = 70  # beyond the 60 s for which Ray's processes wait for the head by default
NUM_STREAMS = 8
STREAM_TOKENS = 4000  # at 20 ms a step, they outlast the outage
PROBE_TOKENS = 5
PROBE_PERIOD_S = 1.0
RECOVERY_LIMIT_S = 180


@dataclass
class Reply:
    """What a client got for one streamed request."""

    started_at: float
    text: str = ""
    chunk_times: list[float] = field(default_factory=list)
    error: str | None = None


class LocalCluster:
    """A head that keeps its state in Redis, and a Ray node for each worker pod of a plan."""

    def __init__(self, plan: Any) -> None:
        self._clusters: list[Any] = []
        self.start_head()
        # As KubeRay does for the workers of such a cluster.
        os.environ["RAY_gcs_rpc_server_reconnect_timeout_s"] = "600"  # noqa: SIM112
        for pool in plan.pools:
            resources = pool.node_resources(pool.units_per_replica)
            num_cpus = resources.pop("CPU")
            for _ in range(pool.node_bounds(pool.units_per_replica)[0]):
                self._clusters[0].add_node(num_cpus=num_cpus, resources=resources)

    def start_head(self) -> None:
        from ray.cluster_utils import Cluster

        options = {
            "num_cpus": 0,
            "include_dashboard": False,
            "gcs_server_port": GCS_PORT,
            "external_addresses": [f"127.0.0.1:{REDIS_PORT}"],
        }
        # Ray's exit hooks can be set only on the main thread, which a later head does not start on.
        is_first = not self._clusters
        self._clusters.append(
            Cluster(initialize_head=True, head_node_args=options, shutdown_at_exit=is_first)
        )

    def kill_head(self) -> int:
        """Kill every process of the head at once, as the loss of its pod does. Returns their number."""
        processes = []
        for infos in self._clusters[-1].head_node.all_processes.values():
            for info in infos:
                with suppress(psutil.NoSuchProcess):
                    process = psutil.Process(info.process.pid)
                    processes += [process, *process.children(recursive=True)]
        kill_all(processes)
        return len(processes)


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def redis_and_cleanup(folder: Path) -> Iterator[None]:
    """Run Redis for the length of the block, and then kill every process that this one has started."""
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(REDIS_PORT), "--save", ""]
    subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    try:
        yield
    finally:
        kill_all(psutil.Process().children(recursive=True))


def request_body(seed: int, num_tokens: int) -> dict[str, Any]:
    return {"prompt": "Once", "seed": seed, "max_tokens": num_tokens, "ignore_eos": True, "stream": True}


async def stream(session: aiohttp.ClientSession, body: dict[str, Any], reply: Reply) -> Reply:
    try:
        async with session.post(
            f"{SERVICE_URL}/v1/completions", json=body, raise_for_status=True
        ) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    reply.text += json.loads(line.removeprefix(b"data: "))["choices"][0]["text"]
                    reply.chunk_times.append(time.monotonic())
    except (aiohttp.ClientError, TimeoutError, LookupError) as error:
        reply.error = repr(error)
    return reply


async def http_status(session: aiohttp.ClientSession, path: str) -> int | str:
    try:
        async with session.get(SERVICE_URL + path, timeout=aiohttp.ClientTimeout(total=20)) as response:
            return response.status
    except (aiohttp.ClientError, TimeoutError) as error:
        return type(error).__name__


class Prober:
    """Sends a short request and a health check every second, each on a new connection."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self.requests: list[asyncio.Task[Reply]] = []
        self.health_checks: list[asyncio.Task[int | str]] = []

    async def run(self) -> None:
        while True:
            request = stream(self._session, request_body(0, PROBE_TOKENS), Reply(time.monotonic()))
            self.requests.append(asyncio.create_task(request))
            self.health_checks.append(asyncio.create_task(http_status(self._session, "/health")))
            await asyncio.sleep(PROBE_PERIOD_S)


async def seconds_until_counts_return(session: aiohttp.ClientSession) -> float | None:
    """Wait until /metrics works again, which shows that a Router reaches the new head and its store."""
    started_at = time.monotonic()
    while time.monotonic() - started_at < RECOVERY_LIMIT_S:
        if await http_status(session, "/metrics") == 200:
            return time.monotonic() - started_at
        await asyncio.sleep(1)
    return None


async def measure(cluster: LocalCluster, outage_s: float, expected: list[str], expected_probe: str) -> bool:
    """Run the load through the loss and the return of the head, and print it. Returns if all was well."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=None, sock_read=60)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        replies = [Reply(time.monotonic()) for _ in expected]
        streams = asyncio.gather(
            *(stream(session, request_body(seed, STREAM_TOKENS), reply) for seed, reply in enumerate(replies))
        )
        while not all(reply.chunk_times or reply.error for reply in replies):
            await asyncio.sleep(0.1)

        print(f"Killed the head's {cluster.kill_head()} processes.", flush=True)
        prober = Prober(session)
        probing = asyncio.create_task(prober.run())
        await asyncio.sleep(outage_s)
        num_during_outage = len(prober.requests)
        await asyncio.to_thread(cluster.start_head)
        recovery_s = await seconds_until_counts_return(session)
        await streams
        await asyncio.sleep(20)  # for the new controller to take the replicas over
        probing.cancel()
        probes = await asyncio.gather(*prober.requests)
        health = Counter(await asyncio.gather(*prober.health_checks))
        async with session.get(f"{SERVICE_URL}/status") as response:
            replicas = (await response.json())["replicas"]

    num_whole = sum(reply.text == text for reply, text in zip(replies, expected, strict=True))
    pauses = [later - earlier for reply in replies for earlier, later in pairwise(reply.chunk_times)]
    print(f"Whole and right streams: {num_whole} of {len(replies)}. Longest pause: {max(pauses):.2f} s")
    report_probes(f"In {outage_s:g} s without a head", probes[:num_during_outage], expected_probe)
    report_probes("While and after a new head started", probes[num_during_outage:], expected_probe)
    print(f"/health: {dict(health)}")
    print(
        "/metrics did not return." if recovery_s is None else f"/metrics returned after {recovery_s:.0f} s."
    )
    print(f"Replicas at the end: {replicas}")
    all_answered = all(probe.text == expected_probe for probe in probes)
    return num_whole == len(replies) and all_answered and set(health) == {200} and recovery_s is not None


def report_probes(period: str, probes: list[Reply], expected: str) -> None:
    waits = [probe.chunk_times[0] - probe.started_at for probe in probes if probe.text == expected]
    line = f"{period}: {len(waits)} of {len(probes)} new requests answered"
    if waits:
        line += f", first token in {statistics.median(waits):.2f} s (median), {max(waits):.2f} s at most"
    print(line, *{probe.error for probe in probes if probe.error})


def reference_texts(model: str) -> tuple[list[str], str]:
    """Return the text of each stream, and that of a probe, from an engine with no server."""
    from leadout import LLM, SamplingParams

    params = [
        SamplingParams(seed=seed, max_tokens=STREAM_TOKENS, ignore_eos=True) for seed in range(NUM_STREAMS)
    ]
    params.append(SamplingParams(seed=0, max_tokens=PROBE_TOKENS, ignore_eos=True))
    texts = [reply.text for reply in LLM(model).generate(["Once"] * len(params), params, progress=False)]
    return texts[:-1], texts[-1]


def plan_cluster(model: str) -> Any:
    from leadout.cluster.node_pools import ClusterPlan
    from leadout.config import SystemConfig

    application = {
        "import_path": "leadout:build_app",
        "args": {"model": model, "device": "cpu"},
        "deployments": [
            {"name": "Router", "num_replicas": 2},
            {"name": "Target", "ray_actor_options": {"num_cpus": 1}},
        ],
    }
    plan = ClusterPlan(SystemConfig.parse({"applications": [application]}), routers_on_workers=True)
    plan.system.set_option("http_options", {"host": "127.0.0.1", "port": HEAD_PORT})
    return plan


def main(outage_s: float) -> bool:
    prepare_environment(embedded=True)
    from tests.serving import BIN, with_faults
    from tests.tiny import random_llama, save

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = save(random_llama().bfloat16(), folder / "model")
        expected, expected_probe = reference_texts(model)
        plan = plan_cluster(model)
        (folder / "config.yaml").write_text(yaml.safe_dump(plan.system.tree))

        stack.enter_context(private_home())
        os.environ.update(with_faults(folder))  # which makes a step take 20 ms, and little CPU
        os.environ["NUMBA_NUM_THREADS"] = "1"
        os.environ["RAY_SERVE_WORKER_PROXY_HTTP_PORT"] = str(SERVICE_PORT)
        stack.enter_context(redis_and_cleanup(folder))
        cluster = LocalCluster(plan)
        apply = [f"{BIN}/leadout", "apply", f"{folder}/config.yaml", "--address", f"127.0.0.1:{GCS_PORT}"]
        subprocess.run(apply, check=True)
        return asyncio.run(measure(cluster, outage_s, expected, expected_probe))


if __name__ == "__main__":
    if not main(float(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_OUTAGE_S):
        sys.exit("Clients noticed the loss of the head.")
