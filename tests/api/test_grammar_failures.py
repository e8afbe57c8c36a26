"""A grammar that compiled, and whose process then cannot be started on the target, is the server's fault."""

import sys

import pytest

from leadout.structured_output import matcher_pool
from leadout.structured_output.protocol import START_FAILURE

BODY = {"prompt": "Once", "seed": 1, "structured_outputs": {"choice": ["yes", "no"]}}


@pytest.mark.parametrize("fault", ["no interpreter", "it exits at once"])
def test_it_is_a_server_error_and_the_next_request_tries_again(server, tmp_path, monkeypatch, fault):
    assert server.post("/v1/completions", BODY)[0] == 200
    (target,) = server.service.monitor.transport.living()
    fork_server = target.engine.grammars._matchers._server
    fork_server.kill()
    fork_server.wait()

    with monkeypatch.context() as patch:
        if fault == "no interpreter":
            patch.setattr(sys, "executable", str(tmp_path / "absent"))
        else:
            patch.setattr(matcher_pool, "_SCRIPT", tmp_path / "absent.py")
        status, whole = server.post("/v1/completions", BODY)
        (last_event,) = server.events("/v1/completions", BODY)
    assert status == 503
    for error in whole["error"], last_event["error"]:
        assert error["type"] == "server_error"
        assert START_FAILURE in error["message"]

    target.engine.grammars._matchers._server.wait()
    assert server.post("/v1/completions", BODY)[1]["choices"][0]["text"] in ("yes", "no")
