"""`leadout apply` against one `leadout serve` that has a spare logical GPU. The last test stops it."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import openai
import psutil
import pytest
import yaml

from tests.serving import BIN, eventually, finish, serving, with_faults
from tests.tiny import byte_tokenizer

pytestmark = pytest.mark.slow
KEY = "given-as-a-flag"
SECOND_KEY = "given-as-another-flag"
LONG_REPLY_TOKENS = 4000


@pytest.fixture(scope="module")
def server(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("server")
    args = {
        "model": target,
        "served_model_name": ["tiny", "alias"],
        "speculative_config": {"method": "ngram"},
    }
    flags = ["--num-gpus", "2", "--api-key", KEY, "--api-key", SECOND_KEY]
    deployments = {
        "Router": {"user_config": {"policy": "fixed"}},
        "Target": {"graceful_shutdown_timeout_s": 300},
    }
    with serving(folder, args, *flags, env=with_faults(folder), **deployments) as server:
        server.key = KEY
        server.client.api_key = KEY
        yield server


def apply(server, *flags, answer="", args=(), Router=(), Target=(), **application_keys):
    """Apply the last file that succeeded, with changes. Return the exit code and all that was printed."""
    file = server.log.with_name("config.yaml")
    tree = yaml.safe_load(file.read_text())
    (application,) = tree["applications"]
    router, target = application["deployments"]
    application.update(application_keys)
    application["args"].update(args)
    router.update(Router)
    target.update(Target)
    changed_file = file.with_name("changed.yaml")
    changed_file.write_text(yaml.safe_dump(tree))

    command = [BIN / "leadout", "apply", changed_file, *flags]
    result = subprocess.run(
        command, input=answer, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert KEY not in result.stdout
    assert "Traceback" not in result.stdout, result.stdout
    assert not [line for line in result.stdout.splitlines() if line.startswith("INFO ")]
    if result.returncode == 0 and "--dry-run" not in flags:
        changed_file.replace(file)
    return result.returncode, result.stdout


def replica_pids(server):
    return {process.pid for process in server.named("leadout:Router") + server.named("leadout:Target")}


def target_pids(server):
    return [target["pid"] for target in server.status()["targets"]]


def accepts(server, key):
    try:
        server.client.with_options(api_key=key).models.list()
    except openai.AuthenticationError:
        return False
    return True


@contextmanager
def at_full_speed(server):
    """Lift the delay that `with_faults` adds to every step, for the length of the block."""
    marker = server.log.with_name("full-speed")
    marker.touch()
    try:
        yield
    finally:
        marker.unlink()


@contextmanager
def under_load(server):
    """Run two clients for the length of the block. Each must get the same text every time."""
    done = Event()
    expected = server.complete().choices[0].text

    def run_client():
        while not done.is_set():
            assert finish(server.complete(stream=True))[0] == expected

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(run_client) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
        for client in clients:
            client.result()


def test_the_curl_line_works_in_a_shell_that_has_no_key(server):
    (line,) = eventually(lambda: [line for line in server.log.read_text().splitlines() if "curl" in line])
    reply = subprocess.check_output(f"{line} --silent", shell=True, env={"PATH": os.environ["PATH"]})
    assert json.loads(reply)["choices"][0]["message"]["role"] == "assistant"


def test_every_served_model_name_is_listed_and_replies_carry_the_first(server):
    assert [model.id for model in server.client.models.list()] == ["tiny", "alias"]
    assert server.client.models.retrieve("alias").id == "alias"
    assert server.client.completions.create(model="alias", prompt="a", max_tokens=1).model == "tiny"
    with pytest.raises(openai.NotFoundError):
        server.client.completions.create(model="other", prompt="a", max_tokens=1)


def test_the_policy_and_the_keys_change_under_load_with_no_restart(server):
    pids = replica_pids(server)
    assert len(pids) == 2
    assert server.complete().speculation["block_size"] == 8
    assert [accepts(server, key) for key in (KEY, SECOND_KEY, "added")] == [True, True, False]

    key_flags = ["--api-key", KEY, "--api-key", "added"]
    with under_load(server):
        code, output = apply(server, *key_flags, answer="y\n", Router={"user_config": {"policy": False}})
    assert code == 0, output
    assert output.splitlines()[:4] == [
        "Router.user_config.policy: fixed -> off",
        "API keys: 1 added, 1 revoked.",
        "Clients that send a revoked key will get a 401.",
        "Nothing restarts.",
    ]
    assert [accepts(server, key) for key in (KEY, SECOND_KEY, "added")] == [True, False, True]
    assert replica_pids(server) == pids
    assert server.complete().speculation["block_size"] == 0

    # With only the keys changed, nothing is submitted to Serve.
    code, output = apply(server, "--api-key", KEY, "--yes")
    assert code == 0, output
    assert [accepts(server, key) for key in (KEY, "added")] == [True, False]


def test_a_refused_apply_leaves_the_system_as_it_was(server, drafter, tmp_path):
    pids = replica_pids(server)
    live_change = {"user_config": {"policy": "table"}}
    byte_tokenizer(reverse=True).save_pretrained(shutil.copytree(drafter, tmp_path / "other"))
    one_gpu = {"policy_function": "leadout.autoscale:Autoscaler", "policy_kwargs": {"max_gpus": 1}}
    for changes, cause in [
        ({"Target": {"num_replicas": 3}}, "need 3 GPUs, and there are 2"),
        ({"name": "renamed"}, "which this file would remove"),
        ({"args": {"speculative_config": {"model": str(tmp_path / "other")}}}, "has another tokenizer"),
        ({"autoscaling_policy": one_gpu}, "Until then nothing is served"),  # and no one says yes
    ]:
        code, output = apply(server, Router=live_change, **changes)
        assert code == 1, output
        assert cause in output
    assert apply(server, "--dry-run", Router=live_change)[0] == 0
    assert replica_pids(server) == pids
    assert server.status()["policy"] == "off"


def test_a_restart_rolls_onto_the_spare_gpu_and_drains_running_streams(server):
    pids = replica_pids(server)
    (old_target,) = server.status()["targets"]
    stream = server.complete(max_tokens=LONG_REPLY_TOKENS, stream=True)
    with under_load(server):
        code, output = apply(server, "--no-wait", args={"max_num_seqs": 8})
        assert code == 0, output
        assert "Target restarts: a new one loads before" in output
        eventually(lambda: old_target["pid"] not in target_pids(server))
        assert psutil.pid_exists(old_target["pid"])
    with at_full_speed(server):
        assert finish(stream)[1]["steps"] == LONG_REPLY_TOKENS - 1
    eventually(lambda: not replica_pids(server) & pids)
    (new_target,) = server.status()["targets"]
    assert new_target["gpus"] != old_target["gpus"]
    assert server.metric("failovers_total") == 0


def test_a_config_that_fails_to_start_is_undone(server):
    pids = target_pids(server)
    broken = {"ray_actor_options": {"runtime_env": {"env_vars": {"NUMBA_NUM_THREADS": "0"}}}}
    with under_load(server):
        code, output = apply(server, Target=broken)
    assert code == 1, output
    assert "Number of threads" in output
    assert "The previous config is serving again" in output
    assert target_pids(server) == pids


def test_an_outage_that_is_agreed_to_only_delays_requests(server):
    pids = replica_pids(server)
    target = {"ray_actor_options": {"num_cpus": 1}, "max_surge_percent": 0}
    with under_load(server):
        code, output = apply(server, answer="y\n", Target=target)
    assert code == 0, output
    assert "nothing is served" in output
    assert "Router restarts" not in output
    assert len(replica_pids(server) & pids) == 1


def test_the_keys_outlive_restarts_and_are_in_no_log(server):
    assert not accepts(server, "another")
    (raylet,) = (process for process in server.family() if process.name() == "raylet")
    (session,) = (word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--session_dir="))
    logs = [server.log] + [path for path in Path(session, "logs").rglob("*") if path.is_file()]
    assert len(logs) > 20
    for key in KEY, SECOND_KEY:
        assert not [log for log in logs if key.encode() in log.read_bytes()]


def test_sigterm_lets_a_running_stream_finish(server):
    stream = server.complete(max_tokens=300, stream=True)
    processes = server.family()
    server.process.terminate()
    assert finish(stream)[1]["steps"] == 299
    assert server.process.wait(120) == 0
    assert not [process for process in processes if process.is_running() and process.status() != "zombie"]
    assert "No `leadout serve`" in apply(server)[1]
