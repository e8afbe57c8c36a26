"""Runs `leadout serve` as a user would, and only ever ends the processes that it started."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import openai
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

BIN = Path(sys.executable).parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)
    return result


def write_config(folder, args, **deployments):
    application = {
        "name": "leadout",
        "import_path": "leadout:build_app",
        "autoscaling_policy": {"policy_function": "leadout.autoscale:Autoscaler"},
        "args": {"served_model_name": "tiny", **args},
        "deployments": [{"name": name, **options} for name, options in deployments.items()],
    }
    port = free_port()
    tree = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    (folder / "config.yaml").write_text(yaml.safe_dump(tree))
    return folder / "config.yaml", port


class Server:
    def __init__(self, process, port, log, key="none"):
        self.process, self.port, self.log, self.key = process, port, log, key
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def call(self, path, body=None):
        body = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = Request(self.url + path, body, {"Authorization": f"Bearer {self.key}"})
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
                return response.status, response.read().decode()
        except HTTPError as error:
            return error.code, error.read().decode()

    def send(self, client, **body):
        """A completion request on a bare socket, which the caller need not read."""
        text = json.dumps({"prompt": "x", "ignore_eos": True} | body)
        head = f"Host: x\r\nAuthorization: Bearer {self.key}\r\nContent-Length: {len(text)}"
        client.connect(("127.0.0.1", self.port))
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{text}".encode())

    def healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        with suppress(OSError):
            return self.call("/health")[0] == 200

    def status(self):
        return json.loads(self.call("/status")[1])

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        named = (s for family in families for s in family.samples if s.name == f"leadout:{name}")
        (value,) = (sample.value for sample in named if labels.items() <= sample.labels.items())
        return value

    def complete(self, block_size=None, prompt="Once", **options):
        extra = {"ignore_eos": True, "speculation": {"block_size": block_size}}
        options = {"seed": 1, "max_tokens": 40, "extra_body": extra} | options
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def idle(self):
        status = self.status()
        replicas = status["targets"] + status["drafters"]
        return not any(each["kv_pages_used"] or each["running"] or each.get("waiting") for each in replicas)

    def named(self, title):
        """Its processes whose titles hold that, such as `leadout:Router`."""
        found = []
        for process in self.family():
            with suppress(psutil.Error):
                found += [process] * (title in " ".join(process.cmdline()))
        return found

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def with_faults(folder):
    """An environment in which a step takes 20 ms and little CPU. See faults/sitecustomize.py."""
    path = [str(Path(__file__).parent / "faults"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path), "FAULTS": str(folder)}


def finish(stream):
    """The text of a stream, and its report."""
    chunks = [*stream]
    return "".join(chunk.choices[0].text for chunk in chunks), chunks[-1].speculation


@contextmanager
def running(command, port, folder, env=None):
    # Tiny models gain nothing from threads, and several replicas have to share the cores.
    env = {**(env or os.environ), "NUMBA_NUM_THREADS": "1"}
    log = folder / "output.txt"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, cwd=folder, env=env)
    server = Server(process, port, log, env.get("LEADOUT_API_KEY", "none"))
    try:
        eventually(server.healthy, 300)
        yield server
    finally:
        if process.poll() is None:
            family = server.family()
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(90)
            for each in process, *family:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def serving(folder, args, *flags, env=None, **deployments):
    config, port = write_config(folder, args, **deployments)
    return running([BIN / "leadout", "serve", config, *flags], port, folder, env=env)
