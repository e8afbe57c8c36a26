"""The real hub client, in a process of its own, against a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

OLD = "a" * 40
NEW = "b" * 40
# Prints the commit and the content of each weight file, or the error.
FETCH = """
import sys
from leadout.loader.hub import Source
from leadout.errors import StartupError
try:
    source = Source.resolve(sys.argv[1], sys.argv[2] or None)
    print(source.commit, *(path.read_text() for path in source.weight_files()), sep="|", end="")
except StartupError as error:
    print(error)
"""
PICKLED = {"config.json": "{}", "pytorch_model.bin": "weights", "training_args.bin": "other"}


def files_at(commit):
    """The files of org/open and org/gated. The weights' content shows which commit they came from."""
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    shards = {f"{name}.safetensors": f"{name}@{commit[0]}" for name in ("one", "two", "unused")}
    return {"config.json": "{}", "model.safetensors.index.json": json.dumps(index), **shards}


class Hub(BaseHTTPRequestHandler):
    """Serves org/open, org/gated and org/pickled. `main` moves to a new commit once it is looked up."""

    def do_GET(self):
        # The path is [/api/models]/org/<model>[/<verb>/<revision>[/<file>]].
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        _, model, verb, revision, name = [*parts, None, None, None, None][:5]
        commits = {"main": self.server.main, None: self.server.main, "v1": OLD, OLD: OLD, NEW: NEW}
        commit = commits.get(revision)
        if model not in ("open", "gated", "pickled"):
            return self.send(404, "", {"X-Error-Code": "RepoNotFound"})
        if commit is None:
            return self.send(404, "", {"X-Error-Code": "RevisionNotFound"})
        files = PICKLED if model == "pickled" else files_at(commit)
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
        self.server.downloads.add(name)
        return self.send(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{digest(files[name])}"'})

    do_HEAD = do_GET

    def send(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode() if self.command == "GET" else b"")


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main = OLD
        server.downloads = set()
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@pytest.fixture
def fetch(hub, tmp_path):
    """Runs FETCH in a new process, since the hub client reads its environment variables on import."""

    def run(name, revision="", **variables):
        clean = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        clean |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", **variables}
        command = [sys.executable, "-c", FETCH, name, revision]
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
