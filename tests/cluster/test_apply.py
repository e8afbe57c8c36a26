"""`leadout apply` against one `leadout serve`, with a spare logical GPU. The tests end by stopping it."""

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


@pytest.fixture(scope="module")
def server(tmp_path_factory, target):
    folder = tmp_path_factory.mktemp("server")
    args, flags = (
        {"model": target, "speculative_config": {"method": "ngram"}},
        ["--num-gpus", "2", "--api-key", KEY],
    )
    roles = {"Router": {"user_config": {"policy": "fixed"}}, "Target": {"graceful_shutdown_timeout_s": 300}}
    with serving(folder, args, *flags, env=with_faults(folder), **roles) as server:
        server.key = server.client.api_key = KEY
        yield server


def apply(server, *flags, answer="", args=(), Router=(), Target=(), **application):
    """Lays changes over the file that was last applied with success."""
    file = server.log.with_name("config.yaml")
    tree = yaml.safe_load(file.read_text())
    (ours,) = tree["applications"]
    ours.update(application)
    for block, changes in zip([ours["args"], *ours["deployments"]], [args, Router, Target], strict=True):
        block.update(changes)
    (changed := file.with_name("changed.yaml")).write_text(yaml.safe_dump(tree))
    command = [BIN / "leadout", "apply", changed, *flags]
    result = subprocess.run(
        command, input=answer, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert KEY not in result.stdout and "Traceback" not in result.stdout, result.stdout
    if result.returncode == 0 and "--dry-run" not in flags:
        changed.replace(file)
    return result.returncode, result.stdout


def replicas(server):
    return {each.pid for role in ("Router", "Target") for each in server.named(f"leadout:{role}")}


@contextmanager
def load(server):
    """Two clients, each of which must get the same text every time."""
    done, expected = Event(), server.complete().choices[0].text

    def client():
        while not done.is_set():
            assert finish(server.complete(stream=True))[0] == expected

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(2)]
        try:
            yield
        finally:
            done.set()
        for each in clients:
            each.result()


def test_the_policy_changes_under_load_with_no_restart(server):
    before = replicas(server)
    assert len(before) == 2 and server.complete().speculation["block_size"] == 8
    with load(server):
        code, said = apply(server, Router={"user_config": {"policy": False}})
    assert (code, said.splitlines()[:2]) == (
        0,
        ["Router.user_config.policy: fixed -> off", "Nothing restarts."],
    )
    assert (replicas(server), server.complete().speculation["block_size"]) == (before, 0)


def test_a_refused_apply_leaves_the_system_as_it_was(server, drafter, tmp_path):
    before, table = replicas(server), {"user_config": {"policy": "table"}}
    byte_tokenizer(reverse=True).save_pretrained(shutil.copytree(drafter, tmp_path / "other"))
    budget = {"policy_function": "leadout.autoscale:Autoscaler", "policy_kwargs": {"max_gpus": 1}}
    for changes, cause in [
        ({"Target": {"num_replicas": 3}}, "need 3 GPUs, and there are 2"),
        ({"name": "renamed"}, "which this file would remove"),
        ({"args": {"speculative_config": {"model": str(tmp_path / "other")}}}, "has another tokenizer"),
        ({"autoscaling_policy": budget}, "Until then nothing is served"),  # and no one says yes
    ]:
        code, said = apply(server, Router=table, **changes)
        assert code == 1 and cause in said, said
    assert apply(server, "--dry-run", Router=table)[0] == 0
    assert (replicas(server), server.status()["policy"]) == (before, "off")


def test_a_restart_rolls_onto_the_spare_gpu_and_drains_running_streams(server):
    before, (old,) = replicas(server), server.status()["targets"]
    stream = server.complete(max_tokens=4000, stream=True)
    with load(server):
        code, said = apply(server, "--no-wait", args={"max_num_seqs": 8})
        assert code == 0 and "Target restarts" in said and "no spare" not in said, said
        eventually(lambda: old["pid"] not in [each["pid"] for each in server.status()["targets"]])
        assert psutil.pid_exists(old["pid"])
    assert finish(stream)[1]["steps"] == 3999
    eventually(lambda: not replicas(server) & before)
    (new,) = server.status()["targets"]
    assert new["gpus"] != old["gpus"] and server.metric("failovers_total") == 0


def test_a_config_that_fails_to_start_is_undone(server):
    (old,) = server.status()["targets"]
    broken = {"ray_actor_options": {"runtime_env": {"env_vars": {"NUMBA_NUM_THREADS": "0"}}}}
    with load(server):
        code, said = apply(server, Target=broken)
    assert code == 1 and "Number of threads" in said and "The previous config is serving again" in said, said
    assert [each["pid"] for each in server.status()["targets"]] == [old["pid"]]


def test_an_outage_that_is_agreed_to_only_delays_requests(server):
    before = replicas(server)
    with load(server):
        code, said = apply(
            server, answer="y\n", Target={"ray_actor_options": {"num_cpus": 1}, "max_surge_percent": 0}
        )
    assert code == 0 and "nothing is served" in said and "Router restarts" not in said, said
    assert len(replicas(server) & before) == 1


def test_the_key_outlives_restarts_and_is_in_no_log(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="another").models.list()
    (raylet,) = (each for each in server.family() if each.name() == "raylet")
    (session,) = (word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--session_dir="))
    logs = [server.log, *filter(Path.is_file, Path(session, "logs").rglob("*"))]
    assert len(logs) > 20 and not [log for log in logs if KEY.encode() in log.read_bytes()]


def test_sigterm_lets_a_running_stream_finish(server):
    stream, family = server.complete(max_tokens=300, stream=True), server.family()
    server.process.terminate()
    assert finish(stream)[1]["steps"] == 299
    assert server.process.wait(120) == 0
    assert not [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    assert "No `leadout serve`" in apply(server)[1]
