"""Runs `leadout serve` as a user would, and only ever ends the processes that it started."""

import json
import os
import secrets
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
# Deployment options with which Serve replaces a frozen replica in about 12 s, and not 30.
QUICK_HEALTH_CHECKS = {"health_check_period_s": 1, "health_check_timeout_s": 4}
_SITE_FOLDER = str(Path(__file__).parent / "faults")


def free_port():
    """A port below those that the system hands out, any of which a starting Ray might take first."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def eventually(condition, seconds=120):
    """Poll until `condition` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    pause_s = 0.05
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(pause_s)
        # Each poll of a server takes CPU from whatever the test is waiting for.
        pause_s = min(pause_s * 1.5, 0.5)


def is_gone(pid):
    """Whether a process has exited, even if its parent has not collected it yet."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_config(folder, args, **deployments):
    """Write a Serve config that listens on a free port, and return its path and that port."""
    application = {
        "name": "leadout",
        "import_path": "leadout:build_app",
        "autoscaling_policy": {"policy_function": "leadout.autoscale:Autoscaler"},
        "args": {"served_model_name": "tiny", **args},
        "deployments": [{"name": name, **options} for name, options in deployments.items()],
    }
    port = free_port()
    tree = {"http_options": {"host": "127.0.0.1", "port": port}, "applications": [application]}
    path = folder / "config.yaml"
    path.write_text(yaml.safe_dump(tree))
    return path, port


class Server:
    """A running server: its process, its log file, and clients for its HTTP port."""

    def __init__(self, process, port, log, key="none"):
        self.process = process
        self.port = port
        self.log = log
        self.key = key
        self.url = f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def call(self, path, body=None):
        """GET a path, or POST bytes or JSON to it. Returns the status and the text of the response."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        request = Request(self.url + path, body, {"Authorization": f"Bearer {self.key}"})
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
                return response.status, response.read().decode()
        except HTTPError as error:
            return error.code, error.read().decode()

    def send(self, client, **body):
        """Send a completion request on a bare socket, which the caller need not read."""
        text = json.dumps({"prompt": "x", "ignore_eos": True} | body)
        head = f"Host: x\r\nAuthorization: Bearer {self.key}\r\nContent-Length: {len(text)}"
        client.connect(("127.0.0.1", self.port))
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{text}".encode())

    def healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return self.call("/health")[0] == 200
        except OSError:
            return False

    def has_printed(self, text):
        output = self.log.read_text()
        assert self.process.poll() is None, output
        return text in output

    def status(self):
        return json.loads(self.call("/status")[1])

    def metric(self, name, **labels):
        """The value of the one sample that has this name and these labels."""
        values = []
        for family in text_string_to_metric_families(self.call("/metrics")[1]):
            for sample in family.samples:
                if sample.name == f"leadout:{name}" and labels.items() <= sample.labels.items():
                    values.append(sample.value)
        (value,) = values
        return value

    def complete(self, block_size=None, prompt="Once", **options):
        extra = {"ignore_eos": True, "speculation": {"block_size": block_size}}
        options = {"seed": 1, "max_tokens": 40, "extra_body": extra} | options
        return self.client.completions.create(model="tiny", prompt=prompt, **options)

    def idle(self):
        """Whether no replica holds a request or a page."""
        status = self.status()
        for replica in status["targets"] + status["drafters"]:
            if replica["kv_pages_used"] or replica["running"] or replica.get("waiting"):
                return False
        return True

    def named(self, title):
        """The server's processes whose titles hold `title`, such as `leadout:Router`."""
        found = []
        for process in self.family():
            with suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def family(self):
        """Every process that the server has started, directly or not."""
        return psutil.Process(self.process.pid).children(recursive=True)

    @contextmanager
    def holding(self, pids, after_steps=0):
        """Stop these Targets' engines for the block, each after that many steps. This needs `with_faults`."""
        for pid in pids:
            # Renamed into place, so that an engine never reads it half written.
            partial = self.log.with_name("hold.partial")
            partial.write_text(str(after_steps))
            partial.rename(self.log.with_name(f"hold-{pid}"))
        try:
            yield
        finally:
            self.release(pids)

    def release(self, pids):
        """Let these Targets' engines run on."""
        for pid in pids:
            self.log.with_name(f"hold-{pid}").unlink(missing_ok=True)


def with_faults(folder, **timeouts):
    """An environment in which a step takes 20 ms and little CPU, and `Server.holding` works.

    `folder` is the server's own. `timeouts` replace fields of the deployments' `Timeouts`.
    """
    Path(folder, "timeouts.json").write_text(json.dumps(timeouts))
    return _with_site_folder(os.environ) | {"FAULTS": str(folder)}


def _with_site_folder(env):
    """A copy of an environment in which every Python process loads faults/sitecustomize.py."""
    others = [
        entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", _SITE_FOLDER)
    ]
    return dict(env) | {"PYTHONPATH": os.pathsep.join([_SITE_FOLDER, *others])}


def finish(stream):
    """Read a stream to its end, and return its text and its speculation report."""
    chunks = list(stream)
    return "".join(chunk.choices[0].text for chunk in chunks), chunks[-1].speculation


@contextmanager
def running(command, port, folder, env=None):
    """Run a server's command in `folder`, and yield once it is healthy."""
    env = _with_site_folder(env or os.environ)
    # Tiny models gain nothing from threads, and several replicas have to share the cores.
    env["NUMBA_NUM_THREADS"] = "1"
    log = folder / "output.txt"
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, cwd=folder, env=env)
    server = Server(process, port, log, env.get("LEADOUT_API_KEY", "none"))
    try:
        eventually(server.healthy, 300)
        yield server
    finally:
        if process.poll() is None:
            _stop(server)


def _stop(server):
    family = server.family()
    server.process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        server.process.wait(90)
    for process in [server.process, *family]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def serving(folder, args, *flags, env=None, **deployments):
    """Run `leadout serve` with these `args`, flags and deployment options, and yield once it is ready."""
    config, port = write_config(folder, args, **deployments)
    with running([BIN / "leadout", "serve", config, *flags], port, folder, env=env) as server:
        # One Target is enough for /health, but the command waits for every replica.
        eventually(lambda: server.has_printed("Ready in"), 300)
        yield server
