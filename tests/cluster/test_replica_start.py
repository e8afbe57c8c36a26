"""A replica, and the application's build, wait out a fault that may pass."""

import asyncio
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from ray.serve._private.replica import _load_deployment_def_from_import_path

from leadout import cluster_store
from leadout.api.access import Access
from leadout.api.keys import numbered_keys
from leadout.cluster import api_keys, app, replica_start, waiting
from leadout.cluster.resolved_config_store import PickledConfig, ReplicaModels
from leadout.cluster.serve_state import ServeState
from leadout.deployments.start_faults import StartFaults
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import StartupError
from leadout.loader import download
from tests.fake_cluster_store import FakeInternalKV


@pytest.fixture(autouse=True)
def no_ray_and_no_pauses(monkeypatch):
    context = SimpleNamespace(app_name="app", deployment="Target", replica_id=SimpleNamespace(unique_id="r1"))
    monkeypatch.setattr(cluster_store, "internal_kv", FakeInternalKV())
    monkeypatch.setattr(replica_start.serve, "get_replica_context", lambda: context)
    monkeypatch.setattr(replica_start, "_FIRST_PAUSE_S", 0.001)
    monkeypatch.setattr(replica_start, "_LONGEST_PAUSE_S", 0.001)
    monkeypatch.setattr(api_keys, "POLL_PERIOD_S", 0.001)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


def test_a_replica_joins_only_once_its_files_are_the_deployed_ones(target, drafter, tmp_path, capfd):
    folder = shutil.copytree(target, tmp_path / "model")
    resolved = ResolvedConfig.resolve(EngineSettings(str(folder))).with_fingerprint()
    started = []

    class Target:
        def __init__(self, resolved):
            started.append(resolved)

    def cause():
        return StartFaults("app").read().get("Target", {}).get("cause", "")

    async def scenario():
        replica_class = replica_start.starting_on_deployed_files(Target)
        models = ReplicaModels(PickledConfig.of(resolved), "cpu", ("metadata", "weights"))
        hidden = folder.rename(tmp_path / "hidden")
        starting = asyncio.create_task(replica_class.__new__(replica_class).__init__(models))
        await until(lambda: "has no config.json" in cause())

        shutil.copy(f"{drafter}/model.safetensors", hidden)
        hidden.rename(folder)
        await until(lambda: "model.safetensors has changed" in cause())
        assert not started

        shutil.copy(f"{target}/model.safetensors", tmp_path)
        (tmp_path / "model.safetensors").replace(folder / "model.safetensors")
        await starting

    asyncio.run(scenario())
    assert started == [resolved]
    assert cause() == ""
    assert capfd.readouterr().err.count("model.safetensors has changed") == 1


def test_the_build_outlasts_a_hub_outage_but_not_a_mistake(target, monkeypatch):
    outage = [LocalEntryNotFoundError("503"), ConnectionError("reset")]
    monkeypatch.setattr(download, "_RETRY_SECONDS", ())
    monkeypatch.setattr(download, "is_offline_mode", lambda: False)
    monkeypatch.setattr(download, "snapshot_download", Mock(side_effect=[*outage, target, target]))
    assert app._resolve_once_the_hub_answers(EngineSettings("outage/model")).target.source.commit
    with pytest.raises(StartupError, match="There is no folder"):
        app._resolve_once_the_hub_answers(EngineSettings("/no/such/folder"))


def test_a_router_follows_its_nodes_key_file_until_a_command_stores_keys(tmp_path, monkeypatch, caplog):
    file = tmp_path / "keys.yaml"
    monkeypatch.setenv("LEADOUT_API_KEY_FILE", str(file))
    access = Access()

    def accepts(secret):
        return access.authenticate({"headers": [(b"x-api-key", secret.encode())]}) is not None

    async def scenario():
        file.write_text("keys: [{name: a, key: first}]")
        follower = api_keys.KeyFollower(access)
        following = asyncio.create_task(follower.run())
        file.write_text("keys: []")
        await until(lambda: "The API keys stay as they were" in caplog.text)
        assert accepts("first")

        file.write_text("keys: [{name: a, key: second}]")
        await until(lambda: accepts("second"))
        assert not accepts("first")

        api_keys.store_api_keys(numbered_keys(["stored"]))
        await follower.reload_stored_keys()
        assert accepts("stored") and not accepts("second")
        following.cancel()

    with pytest.raises(StartupError, match="cannot be read"):
        api_keys.KeyFollower(access)
    asyncio.run(scenario())
    assert "stored" not in str(cluster_store.internal_kv.values)


@pytest.mark.parametrize("replica", ["r1", "an earlier one"])
def test_a_command_gives_up_on_a_lasting_fault_but_ignores_a_stopped_replicas(monkeypatch, replica):
    deployments = {"Target": {"replicas": [{"replica_id": "r1", "state": "STARTING"}]}}
    state = ServeState({"applications": {"app": {"deployments": deployments}}})
    statuses = [SimpleNamespace(status=status, deployments={}) for status in ["DEPLOYING"] * 3 + ["RUNNING"]]
    monkeypatch.setattr(waiting, "serve_state", lambda: state)
    monkeypatch.setattr(waiting, "_status_unless_failed", Mock(side_effect=statuses))
    monkeypatch.setattr(waiting, "POLL_PERIOD_S", 0)
    monkeypatch.setattr(waiting, "_START_FAULT_LIMIT_S", -1)
    StartFaults("app").report("Target", replica, "The hub is down.")

    lines = []
    if replica == "r1":
        with pytest.raises(StartupError, match="A Target cannot start: The hub is down"):
            waiting.wait_until_running("app", lines.append)
        assert lines == ["A Target cannot start: The hub is down."]
    else:
        waiting.wait_until_running("app", lines.append)
        assert lines == []


BUILD_FROM_THE_STORE = """
import sys
from leadout.cluster import app
from leadout.cluster.resolved_config_store import PickledConfig

app.load_resolved_config = lambda args: PickledConfig("never unpickled", None, False)
app.build_app({"model": "big", "speculative_config": {"method": "draft_model", "model": "small"}})
print(*{"torch", "transformers", "numba"} & sys.modules.keys())
"""


def test_the_build_that_every_replica_waits_for_imports_no_torch():
    assert subprocess.check_output([sys.executable, "-c", BUILD_FROM_THE_STORE], text=True).strip() == ""


@pytest.mark.parametrize("name", ["Router", "Target", "Drafter", "Trainer"])
def test_serve_finds_each_deployments_class_by_its_import_path(name):
    config = SimpleNamespace(deployments={name: {"name": name}})
    replica_class = _load_deployment_def_from_import_path(app._deployment(config, name).func_or_class)
    assert name in [base.__name__ for base in replica_class.__mro__[1:]]
