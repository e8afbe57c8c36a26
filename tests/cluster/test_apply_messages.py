"""What `leadout apply` says and asks, against a stand-in for Serve that answers at once."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest

from leadout.api.key_source import KeySource
from leadout.api.keys import numbered_keys
from leadout.cluster import apply
from leadout.cluster.apply import ApplyCommand
from leadout.cluster.capacity import Cluster
from leadout.cluster.endpoint import Endpoint
from leadout.cluster.key_flags import GivenKeys
from leadout.cluster.placement import place
from leadout.errors import LeadoutError
from tests.configs import make_config, make_node


@pytest.fixture
def system(monkeypatch):
    """A running application with one Target on a CPU. It listens on 0.0.0.0, and has no key."""
    running = place(make_config(placement="inline"), 0)
    replica = {"replicas": [{"state": "RUNNING"}]}
    application = create_autospec(apply.application)
    application.serve_details.return_value = {
        "http_options": {"host": "0.0.0.0", "port": 8000},
        "applications": {
            "leadout": {
                "source": "declarative",
                "deployed_app_config": running.application,
                "deployments": {"Router": replica, "Target": replica},
            }
        },
    }
    application.resolve_on_head.return_value = True
    application.replica_counts.return_value = {"Router": (1, 1), "Target": (1, 1)}
    system = SimpleNamespace(application=application, keys=[], healthy=True)

    monkeypatch.setattr(apply, "application", application)
    monkeypatch.setattr(apply, "joined_ray", nullcontext)
    monkeypatch.setattr(apply, "load_api_keys", lambda: system.keys)
    monkeypatch.setattr(apply, "store_api_keys", lambda keys: setattr(system, "keys", keys))
    monkeypatch.setattr(Cluster, "current", lambda: Cluster([make_node(0)]))
    monkeypatch.setattr(Endpoint, "from_config", lambda config: Endpoint("127.0.0.1", 8000, "", True))
    monkeypatch.setattr(Endpoint, "is_healthy", lambda self: system.healthy)
    monkeypatch.setattr(Endpoint, "is_open", lambda self: not system.keys)
    return system


def run_apply(keys=(), answer=False, dry_run=False, **changes):
    config = make_config(placement="inline", **changes)
    config.http_options["host"] = "0.0.0.0"
    api_keys = GivenKeys(KeySource(keys), from_flags=False)
    ApplyCommand("auto", api_keys, lambda: answer, dry_run, wait=True).run(config)


def test_a_scale_up_during_which_the_only_target_dies_is_not_just_applied(system, capsys):
    system.healthy = False
    system.application.replica_counts.return_value["Target"] = (0, 2)
    run_apply(Target={"num_replicas": 2})
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "Applied, but /health fails, as no Target is ready. New requests wait for one.",
        "Target: 0 of 2 running so far.",
    ]


def test_a_scale_up_says_that_its_replicas_are_still_to_come(system, capsys):
    system.application.replica_counts.return_value["Target"] = (1, 2)
    run_apply(Target={"num_replicas": 2})
    assert capsys.readouterr().out.splitlines()[-2:] == ["Applied.", "Target: 1 of 2 running so far."]


def test_replacing_the_only_target_with_room_to_spare_is_no_outage(system, capsys):
    run_apply(args={"max_num_seqs": 3})
    assert capsys.readouterr().out.splitlines()[-3:] == [
        "Target restarts: a new one loads before an old one drains.",
        "Serving goes on meanwhile.",
        "Applied.",
    ]


def test_a_new_model_does_not_promise_that_serving_goes_on(system, capsys):
    run_apply(args={"model": "other"})
    output = capsys.readouterr().out
    assert "new requests wait until the first new Target has loaded" in output
    assert "Serving goes on" not in output


def test_the_warning_of_an_open_server_goes_only_when_a_key_has_taken_effect(system, capsys):
    run_apply()
    assert "no API key" in capsys.readouterr().err
    run_apply(keys=["hush"], dry_run=True)
    assert system.keys == []

    run_apply(keys=["hush"])
    assert system.keys == numbered_keys(["hush"])
    system.application.reload_api_keys.assert_called_once()
    run_apply()
    assert system.keys == numbered_keys(["hush"])
    output = capsys.readouterr()
    assert "API keys: 1 added, 0 revoked." in output.out
    assert "hush" not in output.out
    assert output.err == ""


def test_a_key_is_revoked_only_if_that_is_agreed_to(system):
    system.keys = numbered_keys(["old"])
    with pytest.raises(LeadoutError, match="Nothing was changed"):
        run_apply(keys=["new"], answer=False)
    assert system.keys == numbered_keys(["old"])
    system.application.submit.assert_not_called()

    run_apply(keys=["new"], answer=True)
    assert system.keys == numbered_keys(["new"])
