"""`leadout serve` with a drafter that learns, and `leadout apply` with new weights, on real Ray."""

import os
import random
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.engine.test_live_weights import other_version
from tests.prometheus import dashboard_queries, is_about_learning, require_answers
from tests.serving import BIN, eventually, finish, serving, with_faults
from tests.train.conftest import learnable_target  # noqa: F401

pytestmark = pytest.mark.slow


def apply(server, speculative=(), user_config=None):
    """Apply the server's file with changes, and return what was printed."""
    file = server.log.with_name("config.yaml")
    tree = yaml.safe_load(file.read_text())
    (application,) = tree["applications"]
    application["args"]["speculative_config"].update(speculative)
    if user_config is not None:
        application["deployments"][0]["user_config"] = user_config
    file.write_text(yaml.safe_dump(tree))
    result = subprocess.run([BIN / "leadout", "apply", file], capture_output=True, text=True)
    return result.stdout + result.stderr


def with_slow_passes(folder):
    """An environment in which the target's passes are slow enough for a drafter to pay."""
    environment = with_faults(folder)
    (folder / "full-speed").touch()
    (folder / "slow-passes").touch()
    return environment


def pids(server):
    status = server.status()
    return [replica["pid"] for replica in status["targets"] + status["drafters"]]


@pytest.mark.parametrize("placement", ["inline", "shared"])
def test_a_server_grows_a_drafter_and_keeps_it_through_deaths(learnable_target, tmp_path, placement):  # noqa: F811
    learn = {"path": str(tmp_path / "drafters")}
    speculative = {"learn": learn, "num_speculative_tokens": 3, "placement": placement}
    args = {"model": learnable_target, "speculative_config": speculative, "max_model_len": 256}
    rng = random.Random(0)

    with serving(tmp_path, args, env=with_slow_passes(tmp_path), Router={}) as server:

        def learning():
            return server.status()["learning"]

        def send_traffic():
            server.complete(prompt="".join(rng.choices("abcdefgh", k=12)), temperature=0, max_tokens=16)

        def drafter_tokens():
            reply = server.complete(3, temperature=0)
            assert reply.choices[0].text == expected
            return reply.speculation["accepted"] - reply.speculation["copied"]

        expected = server.complete(0, temperature=0).choices[0].text
        assert drafter_tokens() == 0
        eventually(lambda: send_traffic() or learning()["examples"] >= 48)
        eventually(lambda: learning()["version"], 200)
        assert "Nothing restarts." in apply(server, user_config={"learning": {"paused": True}})
        eventually(lambda: learning()["state"] == "paused")
        eventually(lambda: learning()["version"] == max(learning()["versions"]))
        version = learning()["version"]
        eventually(drafter_tokens)
        assert server.metric("drafter_version") == version
        assert server.metric("drafter_change_timestamp_seconds", version="1", kind="promoted") > 0
        shown = subprocess.run(
            [BIN / "leadout", "status", "--url", server.url], capture_output=True, text=True
        )
        assert f"Learning: version {version}," in shown.stdout
        assert f"version {version} promoted: " in shown.stdout
        if shutil.which("prometheus"):
            require_answers(server, tmp_path, filter(is_about_learning, dashboard_queries()))

        trainer = learning()["trainer"]["pid"]
        (target, *_) = pids(server)
        os.kill(trainer, signal.SIGKILL)
        assert drafter_tokens() > 0
        os.kill(target, signal.SIGKILL)
        eventually(lambda: server.status()["targets"] and target not in pids(server))
        eventually(drafter_tokens)
        eventually(lambda: learning()["faults"])
        assert learning()["version"] == version
        assert server.log.read_text().count("The last Trainer died") == 1

        assert "Nothing restarts." in apply(server, user_config={"learning": {"pin": 0}})
        eventually(lambda: learning()["version"] == 0)
        assert drafter_tokens() == 0
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("placement", ["inline", "dedicated"])
def test_apply_changes_the_drafters_weights_with_no_restart(target, drafter, tmp_path, placement):
    first = other_version(drafter, tmp_path / "first")
    second = shutil.copytree(target, tmp_path / "second")
    speculative = {"model": first, "placement": placement, "num_speculative_tokens": 3}
    args = {"model": target, "speculative_config": speculative}

    with serving(tmp_path, args, "--num-gpus", "2", env=with_faults(tmp_path), Router={}) as server:

        def is_always_right():
            report = server.complete(3, temperature=0).speculation
            assert report["drafted"]
            return report["accepted"] == report["drafted"]

        def has_drafter():
            return server.complete(3, temperature=0).speculation["drafted"]

        assert not is_always_right()
        before = pids(server)
        with ThreadPoolExecutor() as pool:
            long_reply = pool.submit(finish, server.complete(3, max_tokens=2000, stream=True))
            output = apply(server, {"model": str(second)})
            assert f"The drafter takes the weights of {second}, between steps." in output
            assert "Nothing restarts." in output
            assert "Applied." in output
            server.log.with_name("full-speed").touch()
            assert long_reply.result()[0] == server.complete(0, max_tokens=2000).choices[0].text
        eventually(has_drafter)
        assert is_always_right()
        assert "Nothing in the application changes." in apply(server)

        # New weights under the same name, and a replica that starts when the first ones have gone.
        shutil.move(f"{first}/model.safetensors", second / "model.safetensors")
        assert "between steps" in apply(server)
        eventually(has_drafter)
        assert not is_always_right()
        assert pids(server) == before
        os.kill(before[-1], signal.SIGKILL)
        eventually(lambda: len(pids(server)) == len(before) and before[-1] not in pids(server))
        eventually(lambda: has_drafter() and not server.complete(3, temperature=0).speculation["copied"])

        (second / "model.safetensors").write_bytes(b"cut short")
        assert "error: " in apply(server)
        assert has_drafter()
