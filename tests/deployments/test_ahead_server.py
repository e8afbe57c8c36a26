"""A drafter that works ahead, with real models and behind its real socket."""

import json
import subprocess
import sys
from multiprocessing import AuthenticationError
from pathlib import Path

import pytest

from leadout import LLM, SamplingParams
from leadout.deployments.drafter.ahead_server import AheadServer
from leadout.deployments.target.ahead_client import SocketAheadClient
from leadout.engine.engine import Engine
from leadout.engine.spec.loading import load_ahead_drafter
from leadout.policy.admission import Decision
from tests.ahead import without_timeouts
from tests.serving import eventually


@without_timeouts
def test_two_targets_get_the_text_and_the_draft_tokens_of_an_inline_drafter(target, drafter):
    llm = LLM(target, speculative_config={"model": drafter}, policy="fixed", max_model_len=256)
    prompts = ["a", "bcd", "efghij"]
    params = SamplingParams(seed=2, max_tokens=40, block_size=2)
    inline = llm.generate(prompts, params)

    server = AheadServer(load_ahead_drafter(llm._resolved), "127.0.0.1")
    clients = [SocketAheadClient(), SocketAheadClient()]
    with pytest.raises(AuthenticationError):
        clients[0].connect(server.address._replace(key=b"wrong"))
    for client in clients:
        client.connect(server.address)
    for client in clients:
        llm._engine = Engine.load(llm._resolved, client)
        assert llm.generate(prompts, params) == inline
    eventually(lambda: server.pages_used == server.requests == 0)

    # A Target that goes away in the middle of a reply leaves nothing behind.
    engine = llm._engine
    request = llm._resolved.limits.build_request([1, 2, 3], params)
    engine.add(request.with_decision(Decision(2, "")))
    engine.step()
    eventually(lambda: server.requests == 1)
    clients[1].connect(None)
    eventually(lambda: (server.targets, server.requests, server.pages_used) == (1, 0, 0))
    while engine.scheduler.depth:
        assert not any(output.drafted for output in engine.step().values())
    assert server.alive


@pytest.mark.slow
def test_the_benchmark_runs_through_ray_actors():
    """It checks every token itself. Its figures are not for a test to judge."""
    options = ["--streams", "1", "--frozen-streams", "1", "--turns", "1"]
    command = [sys.executable, "-m", "benchmarks.overlap", *options]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    compared, frozen = (json.loads(line) for line in lines if line.startswith("{"))
    assert compared["decodes_with_a_block"] > 0 and frozen["frozen_steps"] > 0
