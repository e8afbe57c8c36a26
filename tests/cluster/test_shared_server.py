"""One `leadout serve` with two models, another application and a key file. The last test stops it."""

import json
import os
import shutil
import subprocess

import psutil
import pytest
import yaml

from leadout import LLM, SamplingParams
from tests.serving import BIN, Server, eventually, free_port, running, with_faults

pytestmark = pytest.mark.slow
KEY = "hush-of-the-first-team"
OTHER_APPLICATION = """
from ray import serve

@serve.deployment(ray_actor_options={"num_cpus": 0})
def echo(request):
    assert "hush" not in str(request.headers)
    return "another application"

app = echo.bind()
"""


def write_keys(folder, **secrets):
    keys = [{"name": name, "key": secret} for name, secret in secrets.items()]
    (folder / "keys.yaml").write_text(yaml.safe_dump({"keys": keys}))


def model(name, folder):
    return {
        "name": name,
        "route_prefix": f"/{name}",
        "import_path": "leadout:build_app",
        "args": {"model": str(folder), "served_model_name": "tiny"},
        "deployments": [{"name": "Router", "user_config": {"log_format": "json"}}],
    }


@pytest.fixture(scope="module")
def server(tmp_path_factory, target, drafter):
    """The model `first` is at the root, and has a folder of its own. The model `second` is at /second."""
    folder = tmp_path_factory.mktemp("server")
    port = free_port()
    applications = [
        model("first", shutil.copytree(target, folder / "first")) | {"route_prefix": "/"},
        model("second", drafter),
        {"name": "web", "route_prefix": "/web", "import_path": "other_application:app"},
    ]
    (folder / "other_application.py").write_text(OTHER_APPLICATION)
    (folder / "config.yaml").write_text(
        yaml.safe_dump({"http_options": {"port": port}, "applications": applications})
    )
    write_keys(folder, search=KEY)
    command = [BIN / "leadout", "serve", "config.yaml", "--num-gpus", "0", "--api-key-file", "keys.yaml"]
    with running(command, port, folder, env=with_faults(folder) | {"LEADOUT_API_KEY": KEY}) as server:
        eventually(lambda: server.has_printed("Ready in"), 300)
        yield server


def leadout(server, *words):
    """Run a command against the server. Returns its exit code and all that it printed."""
    where = ["--url", server.url] if words[0] == "status" else ["--port", str(server.port)]
    result = subprocess.run(
        [BIN / "leadout", *words, *where],
        cwd=server.log.parent,
        env=os.environ | {"LEADOUT_API_KEY": KEY},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert "Traceback" not in result.stdout and "hush" not in result.stdout, result.stdout
    return result.returncode, result.stdout


def text_at(server, prefix):
    body = {"prompt": "Once", "seed": 1, "max_tokens": 40, "ignore_eos": True}
    return json.loads(server.call(f"{prefix}/v1/completions", body)[1])["choices"][0]["text"]


@pytest.fixture(scope="module")
def texts(target, drafter):
    """What the weights of `target` and of `drafter` say, with no server."""
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    first, second = (
        LLM(folder).generate("Once", params, progress=False)[0].text for folder in (target, drafter)
    )
    assert first != second
    return first, second


def test_each_application_answers_under_its_prefix_and_the_log_is_json(server, texts):
    assert (text_at(server, ""), text_at(server, "/second")) == texts
    assert Server(None, server.port, None).call("/web") == (200, "another application")
    assert server.has_printed(f"tiny is at {server.url}/second/v1")
    lines = eventually(lambda: [line for line in server.log.read_text().splitlines() if '"length"' in line])
    assert json.loads(lines[0])["key"] == "search"


def test_status_shows_every_application(server):
    applications = json.loads(leadout(server, "status", "--json")[1])["applications"]
    assert applications.pop("web") == {"route_prefix": "/web", "status": None}
    assert {name: len(entry["status"]["targets"]) for name, entry in applications.items()} == {
        "first": 1,
        "second": 1,
    }
    assert "[second] at /second\ntiny: policy" in leadout(server, "status")[1]


def test_the_key_file_is_followed_by_every_model_and_a_broken_one_changes_nothing(server):
    def statuses(secret):
        client = Server(None, server.port, None, secret)
        return [client.call(f"{prefix}/v1/models")[0] for prefix in ("", "/second")]

    write_keys(server.log.parent, search=KEY, evals="hush-of-another")
    eventually(lambda: server.has_printed("API keys: 1 added, 0 revoked."))
    assert statuses("hush-of-another") == [200, 200]

    write_keys(server.log.parent, search=KEY, evals=KEY)
    eventually(
        lambda: server.has_printed("an earlier name has the same key. The API keys stay as they were.")
    )
    assert statuses("hush-of-another") == [200, 200]

    write_keys(server.log.parent, search=KEY)
    eventually(lambda: server.has_printed("API keys: 0 added, 1 revoked."))
    assert (statuses("hush-of-another"), statuses(KEY)) == ([401, 401], [200, 200])
    assert not server.has_printed("hush")


def test_new_weights_are_refused_by_a_replica_until_they_are_applied(server, drafter, texts):
    second_pids = {process.pid for process in server.named("second:Target")}
    shutil.copy(f"{drafter}/model.safetensors", server.log.with_name("first"))
    assert text_at(server, "") == texts[0]

    psutil.Process(server.status()["targets"][0]["pid"]).kill()
    faults = eventually(lambda: server.status()["start_faults"])
    assert "first/model.safetensors has changed" in faults["Target"]
    assert server.status()["targets"] == []

    code, output = leadout(server, "apply", "config.yaml", "--yes")
    assert code == 0, output
    assert "first/model.safetensors has changed on disk." in output
    assert "[second] Nothing restarts." in output
    assert text_at(server, "") == texts[1]
    assert server.status()["start_faults"] == {}
    assert {process.pid for process in server.named("second:Target")} == second_pids


def test_stop_removes_only_what_it_is_told_to_and_only_ours(server, texts):
    assert leadout(server, "stop", "web") == (
        1,
        "error: The cluster runs no leadout application named web. It runs first, second.\n",
    )
    assert leadout(server, "stop", "first") == (0, "Draining first.\nStopped. Still running: second, web.\n")
    assert text_at(server, "/second") == texts[1]
    assert leadout(server, "stop") == (0, "Draining second.\nStopped. Still running: web.\n")
    assert list(json.loads(server.call("/-/routes")[1]).values()) == ["web"]
    assert server.process.poll() is None
