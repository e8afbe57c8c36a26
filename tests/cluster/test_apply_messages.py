"""What `leadout apply` says and asks, against a stand-in for Serve that answers at once."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest

from leadout.api.key_source import KeySource
from leadout.api.keys import numbered_keys
from leadout.cluster import apply, live_weights, model_update
from leadout.cluster.apply import ApplyCommand
from leadout.cluster.capacity import Cluster
from leadout.cluster.endpoint import Endpoint
from leadout.cluster.key_flags import GivenKeys
from leadout.cluster.placement import place
from leadout.cluster.serve_state import ServeState
from leadout.config import SystemConfig
from leadout.errors import LeadoutError, StartupError
from tests.configs import make_config, make_node


@pytest.fixture
def system(monkeypatch):
    """A running application with one Target on a CPU. It listens on 0.0.0.0, and has no key."""
    running = place(make_config(placement="inline"), 0)
    replica = {"replicas": [{"state": "RUNNING"}]}
    application = create_autospec(apply.application)
    details = {
        "http_options": {"host": "0.0.0.0", "port": 8000},
        "applications": {
            "leadout": {
                "source": "declarative",
                "status": "RUNNING",
                "route_prefix": "/",
                "deployed_app_config": running.application,
                "deployments": {"Router": replica, "Target": replica},
            }
        },
    }
    application.serve_state.return_value = ServeState(details)
    application.resolve_on_head.return_value = True
    application.check_live_weights_on_head.return_value = None
    application.api_keys_of_routers.return_value = []
    application.replica_counts.return_value = {"Router": (1, 1), "Target": (1, 1)}
    system = SimpleNamespace(application=application, details=details, keys=[], healthy=True, files=None)

    monkeypatch.setattr(apply, "application", application)
    monkeypatch.setattr(model_update, "application", application)
    monkeypatch.setattr(live_weights, "application", application)
    monkeypatch.setattr(model_update, "load_deployed_fingerprint", lambda args: system.files)
    monkeypatch.setattr(apply, "waiting", create_autospec(apply.waiting))
    monkeypatch.setattr(apply, "forget_all_but", list)
    monkeypatch.setattr(apply, "joined_ray", nullcontext)
    monkeypatch.setattr(apply, "load_api_keys", lambda: system.keys)
    monkeypatch.setattr(apply, "store_api_keys", lambda keys: setattr(system, "keys", keys))
    monkeypatch.setattr(Cluster, "current", lambda: Cluster([make_node(0)]))
    monkeypatch.setattr(Endpoint, "from_config", lambda config: Endpoint("127.0.0.1", 8000, "", True))
    monkeypatch.setattr(Endpoint, "is_healthy", lambda self: system.healthy)
    monkeypatch.setattr(Endpoint, "is_open", lambda self: not system.keys)
    return system


def run_apply(keys=(), answer=False, dry_run=False, beside=(), others=(), **changes):
    config = make_config(placement="inline", **changes)
    config.http_options["host"] = "0.0.0.0"
    api_keys = GivenKeys(KeySource(keys), from_flags=False)
    ApplyCommand("auto", api_keys, lambda: answer, dry_run, wait=True).run(
        SystemConfig([config, *beside], list(others))
    )


def test_other_weights_for_the_drafter_are_applied_live_and_so_is_the_way_back(system, capsys):
    deployed = system.details["applications"]["leadout"]["deployed_app_config"]
    first = deployed["args"]["speculative_config"]["model"]
    for model in "second", first:
        weights = {"model": model, "id": f"id of {model}", "replaces": f"id of {first}"}
        system.application.check_live_weights_on_head.return_value = weights
        run_apply(args={"speculative_config": deployed["args"]["speculative_config"] | {"model": model}})
        assert capsys.readouterr().out.splitlines() == [
            f"The drafter takes the weights of {model}, between steps.",
            "Nothing restarts.",
            "Applied.",
        ]
        apply.waiting.wait_until_weights_are_live.assert_called_with("leadout", f"id of {model}")
        (submitted,) = system.application.submit.call_args.args[0].models
        assert submitted.application["args"] == deployed["args"]
        deployed.update(submitted.application)
    system.application.check_live_weights_on_head.side_effect = StartupError("Its folder has gone.")
    run_apply(keys=["hush"])
    assert system.keys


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


def test_keys_from_the_nodes_outlast_a_clients_key_and_are_revoked_only_if_that_is_agreed_to(system):
    system.application.api_keys_of_routers.return_value = numbered_keys(["ours", "theirs"])
    run_apply(keys=["ours"])
    assert system.keys == []  # so the Routers go on following their nodes' file

    with pytest.raises(LeadoutError, match="Nothing was changed"):
        run_apply(keys=["new"], answer=False)
    assert system.keys == []
    run_apply(keys=["new"], answer=True)
    assert system.keys == numbered_keys(["new"])


def fingerprint(weights="old", drafter="old"):
    return {
        "metadata": {"/big/config.json": "same"},
        "weights": {"/big/w": weights},
        "drafter": {"/d": drafter},
    }


def submitted(system):
    return system.application.submit.call_args.args[0]


def test_new_weights_on_disk_restart_everything_once(system, capsys):
    system.files = fingerprint()
    system.application.fingerprint_on_head.return_value = fingerprint(weights="new")
    run_apply()
    output = capsys.readouterr().out
    assert output.startswith("/big/w has changed on disk.\nargs.files_version: unset -> ")
    assert "new requests wait until the first new Target has loaded" in output

    system.details["applications"]["leadout"]["deployed_app_config"] = submitted(system).applications[0]
    system.files = fingerprint(weights="new")
    run_apply()
    assert "Nothing restarts." in capsys.readouterr().out


def test_a_new_drafter_on_disk_holds_up_no_request(system, capsys):
    system.files = fingerprint()
    system.application.fingerprint_on_head.return_value = fingerprint(drafter="new")
    run_apply()
    assert "Serving goes on meanwhile." in capsys.readouterr().out


def test_a_folder_that_is_away_does_not_stand_in_the_way_of_a_key(system, capsys):
    system.files = fingerprint()
    system.application.fingerprint_on_head.return_value = {"metadata": {}, "weights": {}, "drafter": {}}
    run_apply(keys=["hush"])
    output = capsys.readouterr()
    assert "Nothing restarts." in output.out
    assert "were not compared" in output.err
    assert system.keys


def second_model():
    config = make_config(placement="inline", args={"model": "second"})
    config.application.update(name="second", route_prefix="/second")
    return config


WEB = {"name": "web", "route_prefix": "/web", "import_path": "web:app", "args": {"password": "hush"}}


def test_a_model_and_an_application_are_added_without_touching_the_first(system, capsys):
    run_apply(beside=[second_model()], others=[WEB])
    assert capsys.readouterr().out.splitlines() == [
        "[leadout] Nothing in the application changes.",
        "[second] Starts: Router, Target.",
        "[web] Starts.",
        "[leadout] Nothing restarts.",
        "[second] Checking second",
        "[leadout] Applied.",
        "[second] Applied.",
    ]
    assert submitted(system).application_names == ["leadout", "second", "web"]


def test_a_failure_puts_every_application_back_as_it_was(system, capsys):
    running_web = {"source": "declarative", "status": "RUNNING", "deployed_app_config": WEB}
    system.details["applications"]["web"] = running_web
    apply.waiting.wait_until_running.side_effect = StartupError("No module named web")
    with pytest.raises(LeadoutError, match="No module named web\nThe previous config is serving again"):
        run_apply(beside=[second_model()], others=[WEB | {"args": {"password": "hush hush"}}])
    assert submitted(system).applications[1:] == [WEB]
    assert "[web] args.password: changed\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "running", "message"),
    [
        ("second", {"source": "imperative"}, "though no config made it"),
        ("theirs", {"source": "imperative", "route_prefix": "/second"}, "both have the route prefix /second"),
        ("theirs", {"source": "imperative", "route_prefix": "/second/v1"}, "would take requests"),
        ("second", {"deployed_app_config": WEB}, "with one of another kind"),
        ("second", {"status": "DELETING"}, "is still draining"),
        ("third", {"deployed_app_config": {"import_path": "leadout:build_app"}}, "`leadout stop third`"),
    ],
)
def test_a_clash_with_what_runs_is_refused_and_changes_nothing(system, name, running, message):
    system.details["applications"][name] = {"source": "declarative", "status": "RUNNING"} | running
    with pytest.raises(LeadoutError, match=message):
        run_apply(keys=["hush"], beside=[second_model()])
    system.application.submit.assert_not_called()
    assert system.keys == []
