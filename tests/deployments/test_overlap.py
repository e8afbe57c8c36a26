import json
import subprocess
import sys
import time
from multiprocessing import AuthenticationError
from pathlib import Path

import pytest

from leadout import LLM, SamplingParams
from leadout.deployments.drafter.draft_server import DraftServer
from leadout.deployments.target.draft_client import SocketDraftClient
from leadout.engine.engine import Engine
from leadout.engine.spec.loading import load_standalone_drafter
from tests.serving import eventually


@pytest.mark.slow
def test_a_drafter_actor_drafts_while_the_target_verifies():
    command = [sys.executable, "-m", "benchmarks.overlap", "100"]
    lines = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).splitlines()
    rows = [json.loads(line) for line in lines]
    assert [row["same_steps_as_inline"] for row in rows] == [True] * 6
    assert [row["draft_passes_during_verification"] > 0 for row in rows] == [False, False, True] * 2


def test_overlap_changes_neither_text_nor_draft_tokens_with_real_models(target, drafter):
    llm = LLM(target, speculative_config={"model": drafter}, policy="fixed")
    prompts, params = ["a", "bcd", "efghij"], SamplingParams(seed=2, max_tokens=80, block_size=2)
    inline = llm.generate(prompts, params)

    model, remote = load_standalone_drafter(llm._resolved), SocketDraftClient()
    server = DraftServer(model, "127.0.0.1", overlap=True)
    with pytest.raises(AuthenticationError):
        remote.connect(server.address._replace(key=b"wrong"))
    remote.connect(server.address)
    llm._engine = Engine.load(llm._resolved, remote)
    step = llm._engine.step
    llm._engine.step = lambda: time.sleep(0.005) or step()  # time enough to draft ahead
    assert llm.generate(prompts, params) == inline
    eventually(lambda: model.pages.pool.used == server.requests == 0)
    remote.connect(None)
    eventually(lambda: server.targets == 0)
