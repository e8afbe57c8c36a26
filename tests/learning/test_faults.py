"""Whatever goes wrong in learning costs only learning, and is reported once."""

import errno
import os
import shutil
import signal
from unittest.mock import Mock

import pytest
import torch

from leadout.engine.worker.weight_update import WeightUpdate
from leadout.learning import example_store, repeats
from leadout.learning.journal import Journal
from leadout.learning.lineage import Lineage
from leadout.training import loop
from leadout.training.methods import base
from tests.learning.conftest import Replica, System, resolve
from tests.learning.test_learning import drafter_tokens, promote_again
from tests.tiny import random_llama, save


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_sigkill_of_the_trainer_as_it_writes_leaves_the_last_version_whole(learnt, caplog):
    learnt.service.close()
    folder = learnt.lineage.versions.folder

    def save_half(new_folder):
        shutil.copy(folder / "v1" / "config.json", new_folder.path)
        (new_folder.path / "model.safetensors").write_bytes(b"the first half")
        os.kill(os.getpid(), signal.SIGKILL)

    pid = os.fork()
    if pid == 0:
        try:
            Lineage(learnt.resolved, Journal(lambda: 0), lambda: 0).promote(save_half, "a test")
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    assert (folder / "v2.partial").exists()
    assert learnt.replica.follow() == 1

    learnt.start_trainer()
    assert learnt.report()["versions"] == [1]
    assert not list(folder.glob("*.partial"))
    (warning,) = warnings(caplog)
    assert "The last Trainer died" in warning


@pytest.mark.parametrize("name", ["model.safetensors", "version.json"])
def test_a_damaged_version_is_passed_over_and_removed(learnt, caplog, name):
    promote_again(learnt)
    path = learnt.lineage.versions.folder / "v2" / name
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    assert [learnt.replica.follow() for _ in range(3)] == [1, 1, 1]
    assert len(warnings(caplog)) <= 1
    assert drafter_tokens(learnt.serve(4)) > 0
    assert learnt.changes()[-1] == ("removed", 2)
    assert learnt.report()["versions"] == [1]


def test_an_update_that_fails_half_way_gives_way_to_the_version_before(learnt, monkeypatch):
    learnt.replica.follow()
    promote_again(learnt)
    overwrite = WeightUpdate._overwrite_matrix
    calls = iter(range(1000))

    def fail_once(update, old, new):
        if next(calls) == 2:
            raise torch.OutOfMemoryError("no room")
        overwrite(update, old, new)

    monkeypatch.setattr(WeightUpdate, "_overwrite_matrix", fail_once)
    assert learnt.replica.follow() == 1
    assert drafter_tokens(learnt.serve(4)) > 0
    assert list(learnt.replica.follower.state.faults.values()) == ["no room"]
    assert learnt.replica.follow(pin=2) == 2  # at once, as the operator has asked anew
    assert not learnt.replica.follower.state.faults


def test_versions_for_other_target_weights_are_never_loaded(learnt, learnable_target, tmp_path):
    path = learnt.resolved.settings.learn.path
    moved = shutil.copytree(learnable_target, tmp_path / "moved")
    assert Replica(resolve(str(moved), path)).follow() == 1

    other = System(
        resolve(save(random_llama(1, num_hidden_layers=4, vocab_size=272), tmp_path / "other"), path)
    )
    assert other.replica.follow() == 0
    shutil.copytree(learnt.lineage.versions.folder / "v1", other.lineage.versions.folder / "v1")
    assert other.replica.follow() == 0
    assert "was made for other weights" in other.report()["changes"][0]["reason"]


@pytest.mark.slow
def test_divergence_is_reported_once_and_learning_starts_again(system, monkeypatch, caplog):
    system.serve(120)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "distillation_loss", lambda *_: torch.tensor(torch.nan))
        for _ in range(2):
            system.service.work()
    assert system.report()["faults"] == ["Training has diverged: the loss is nan."]
    assert len(warnings(caplog)) == 1
    system.promote()
    assert system.report()["faults"] == []


@pytest.mark.slow
def test_a_full_disk_is_reported_once_and_leaves_nothing_behind(system, monkeypatch, caplog):
    system.serve(120)
    with monkeypatch.context() as patch:
        patch.setattr(
            base, "save_file", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device", "x"))
        )
        patch.setattr(example_store, "_MIN_FREE_BYTES", 1e30)
        for _ in range(2):
            system.serve(2)
            system.service.work()
    assert len(warnings(caplog)) == len(system.report()["faults"]) == 2
    assert not list(system.lineage.versions.folder.glob("v*"))
    assert system.promote() == 1


@pytest.mark.slow
def test_with_no_room_for_the_target_it_learns_from_served_replies_alone(system, monkeypatch, caplog):
    monkeypatch.setattr(repeats, "available_memory", lambda: 0)
    system.serve(33)
    assert system.service.work() > 0
    assert "no room for another" in system.report()["faults"][0]
    assert system.promote() == 1
    assert len(warnings(caplog)) == 1


def test_a_size_that_holds_too_few_prompts_is_named(learnable_target, tmp_path, short_rounds):
    system = System(resolve(learnable_target, tmp_path, max_examples_gb=5e-5))
    system.serve(12)
    assert system.report()["state"] == "stopped, as max_examples_gb holds fewer than 32 prompts"


def test_a_path_that_cannot_be_used_is_a_fault_until_it_can(learnable_target, tmp_path, short_rounds, caplog):
    (tmp_path / "file").touch()
    system = System(resolve(learnable_target, tmp_path / "file" / "drafters"))
    assert system.serve(2)
    assert system.replica.follow() == 0
    assert system.report()["faults"] == ["learn.path cannot be used: Not a directory."]
    assert len(warnings(caplog)) == 1
    (tmp_path / "file").unlink()
    assert system.report()["faults"] == []


def test_deleting_the_folder_forgets_all_that_was_learnt(learnt):
    assert learnt.replica.follow() == 1
    old_learner = learnt.learner
    save = old_learner._loaded_loop().drafter.save
    shutil.rmtree(learnt.resolved.settings.learn.path)
    learnt.service.maintain()
    old_learner.lineage.promote(save, "a round that was under way")
    assert learnt.replica.follow() == 0
    assert (learnt.report()["examples"], learnt.report()["versions"]) == (0, [])
    learnt.service.work()
    assert learnt.learner._loop is None
    assert drafter_tokens(learnt.serve(2)) == 0


def test_examples_and_versions_are_dropped_after_the_stated_time(learnt, learnable_target):
    folder = learnt.lineage.versions.folder
    abandoned = shutil.copytree(folder, folder.with_name("for-0123456789abcdef"))
    for path in abandoned.rglob("*"):
        os.utime(path, (learnt.now, learnt.now))

    learnt.now += 3600 * 168 - 1
    assert (learnt.report()["examples"], learnt.report()["versions"]) == (40, [1])
    assert (abandoned / "v1").exists()
    learnt.now += 2
    assert (learnt.report()["examples"], learnt.report()["versions"]) == (0, [])
    assert not list(folder.parent.rglob("*.safetensors"))
    assert learnt.replica.follow() == 0
