"""The real hub client, in a process of its own, against a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

OLD = "a" * 40
NEW = "b" * 40
# Prints the commit and the content of each weight file, or the error.
FETCH = """
import sys, time
time.sleep = lambda seconds: None  # between retries
from leadout.loader.hub import Source
from leadout.errors import StartupError
try:
    source = Source.resolve(sys.argv[1], sys.argv[2] or None)
    print(source.commit, *(path.read_text() for path in source.weight_files()), sep="|", end="")
except StartupError as error:
    print(error)
"""
# Prints a GGUF model's parts and its vocabulary's size, having fetched only what its config needs.
INSPECT = """
import json, sys
from leadout.loader.hub import Source
from leadout.errors import StartupError
try:
    source = Source.resolve(sys.argv[1], None)
    config = json.loads((source.folder() / "config.json").read_text())
    print(*source.gguf_files, config["vocab_size"], len(config["rope_frequency_divisors"]), end="")
    if sys.argv[2]:
        source.weight_files()
except StartupError as error:
    print(error)
"""
GGUF = Path(__file__).with_name("gguf_samples").joinpath("llama.gguf").read_bytes()
QUANTIZED = {"tiny.Q4_K_M.gguf": GGUF, "big/tiny.Q8_0.gguf": GGUF, "tiny.F16.gguf": GGUF[:-99]}
PICKLED = {"config.json": "{}", "pytorch_model.bin": "weights", "training_args.bin": "other"}


def files_at(commit):
    """The files of org/open and org/gated. The weights' content shows which commit they came from."""
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    shards = {f"{name}.safetensors": f"{name}@{commit[0]}" for name in ("one", "two", "unused")}
    return {"config.json": "{}", "model.safetensors.index.json": json.dumps(index), **shards}


class Hub(BaseHTTPRequestHandler):
    """Serves a few models of `org`. `main` moves to a new commit once it is looked up."""

    def do_GET(self):
        # The path is [/api/models]/org/<model>[/<verb>/<revision>[/<file>]].
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/", 4)
        _, model, verb, revision, name = [*parts, None, None, None, None][:5]
        commits = {"main": self.server.main, None: self.server.main, "v1": OLD, OLD: OLD, NEW: NEW}
        commit = commits.get(revision)
        if model not in ("open", "gated", "pickled", "tiny-GGUF"):
            return self.send(404, "", {"X-Error-Code": "RepoNotFound"})
        if commit is None:
            return self.send(404, "", {"X-Error-Code": "RevisionNotFound"})
        files = {"pickled": PICKLED, "tiny-GGUF": QUANTIZED}.get(model) or files_at(commit)
        fault = self.server.faults.get(name or verb)
        if isinstance(fault, list) and fault:  # statuses to answer with, before all is well
            return self.send(fault.pop(), "", {})
        if verb == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(text), "oid": digest(text)}
                for path, text in files.items()
            ]
            return self.send(200, json.dumps(entries), {})
        if verb != "resolve":
            self.server.main = NEW
            return self.send(200, json.dumps({"id": f"org/{model}", "sha": commit}), {})
        if model == "gated" and self.headers["Authorization"] != "Bearer hf_test":
            return self.send(401, "", {"X-Error-Code": "GatedRepo"})
        if name not in files:
            return self.send(404, "", {"X-Error-Code": "EntryNotFound"})
        content = files[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{digest(content)}"'}
        if fault == "cut" and self.command == "GET":
            return self.send(200, "", headers | {"Content-Length": len(content)})
        if self.headers["Range"]:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            return self.send(
                206, content[first : last + 1], {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
            )
        self.server.downloads.add(name)
        return self.send(200, content, headers)

    do_HEAD = do_GET

    def send(self, status, body, headers):
        self.send_response(status)
        for header in ({"Content-Length": len(body)} | headers).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(as_bytes(body) if self.command == "GET" else b"")


def as_bytes(content):
    return content.encode() if isinstance(content, str) else content


def digest(content):
    return hashlib.sha1(as_bytes(content)).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main = OLD
        server.downloads = set()
        server.faults = {}  # by a file's name, or by the verb of a look-up
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    """Runs FETCH in a new process, since the hub client reads its environment variables on import."""

    def run(name, revision="", script=FETCH, **variables):
        clean = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        clean |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", **variables}
        clean["XDG_CACHE_HOME"] = str(tmp_path)
        command = [sys.executable, "-c", script, name, revision]
        return subprocess.run(command, env=clean, check=True, capture_output=True, text=True).stdout

    return run


def test_every_file_comes_from_one_commit_and_then_from_the_cache(fetch, hub, tmp_path):
    assert fetch("org/open") == f"{OLD}|one@a|two@a"
    assert "unused.safetensors" not in hub.downloads
    assert (tmp_path / "hub" / "models--org--open").is_dir()
    assert fetch("org/open", HF_HUB_OFFLINE="1") == f"{OLD}|one@a|two@a"
    assert fetch("org/open") == f"{NEW}|one@b|two@b"
    assert fetch("org/open", "v1") == f"{OLD}|one@a|two@a"


def test_a_pickle_comes_where_there_is_no_safetensors_file(fetch, hub):
    assert fetch("org/pickled") == fetch("org/pickled", HF_HUB_OFFLINE="1") == f"{OLD}|weights"
    assert hub.downloads == {"config.json", "pytorch_model.bin"}


def test_a_gated_model_needs_its_token(fetch):
    assert "org/gated is gated" in fetch("org/gated")
    assert fetch("org/gated", "v1", HF_TOKEN="hf_test") == f"{OLD}|one@a|two@a"


def test_what_the_hub_does_not_have(fetch):
    assert "Unknown model 'org/other'" in fetch("org/other")
    assert "Unknown model 'not a name'" in fetch("not a name")
    assert "has no revision 'v9'" in fetch("org/open", "v9")
    assert "neither a folder nor cached" in fetch("org/open", HF_HUB_OFFLINE="1")
    assert "There is no folder ./missing" in fetch("./missing")


def test_a_fault_that_passes_is_retried(fetch, hub):
    hub.faults = {"revision": [503, 429], "one.safetensors": [503, 429, 503]}
    assert fetch("org/open") == f"{OLD}|one@a|two@a"


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ({"two.safetensors": "cut"}, "peer closed connection"),
        ({"two.safetensors": [503] * 99}, "503"),
        pytest.param({"two.safetensors": [429] * 99}, "429", marks=pytest.mark.slow),
        ({"revision": [503] * 99}, "503"),
    ],
)
def test_a_fault_that_lasts_is_named_in_one_line(fetch, hub, faults, cause):
    hub.faults = faults
    (message,) = fetch("org/open").splitlines()
    assert cause in message
    assert "has no" not in message


def test_a_proxys_refusal_is_named(fetch, hub):
    proxy = f"http://127.0.0.1:{hub.server_port}"  # it refuses CONNECT
    variables = {"HF_ENDPOINT": "https://127.0.0.1:1", "https_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
    (message,) = fetch("org/open", **variables).splitlines()
    assert "could not be downloaded: 501" in message


def test_a_gguf_file_is_checked_by_its_header_before_it_is_downloaded(fetch, hub):
    assert fetch("org/tiny-GGUF:q4_k_m", script=INSPECT) == "tiny.Q4_K_M.gguf 260 4"
    assert "tiny.F16.gguf is truncated" in fetch("org/tiny-GGUF/tiny.F16.gguf", script=INSPECT)
    assert "several GGUF models" in fetch("org/tiny-GGUF", script=INSPECT)
    assert not hub.downloads

    assert fetch("org/tiny-GGUF:Q8_0", "and its weights", INSPECT) == "big/tiny.Q8_0.gguf 260 4"
    assert hub.downloads == {"big/tiny.Q8_0.gguf"}
    offline = fetch("org/tiny-GGUF:Q8_0", "and its weights", INSPECT, HF_HUB_OFFLINE="1")
    assert offline == "big/tiny.Q8_0.gguf 260 4"


def test_a_fault_in_a_gguf_files_header_is_retried(fetch, hub):
    hub.faults = {"tiny.Q4_K_M.gguf": [503, 429]}
    assert fetch("org/tiny-GGUF:Q4_K_M", script=INSPECT) == "tiny.Q4_K_M.gguf 260 4"
