"""Agent frameworks and Codex CLI finish a tool loop. Only the model's tokens are scripted."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.api.programs import client_program, codex_program
from tests.api.scripted_backend import calling, thinking

pytestmark = pytest.mark.slow

ANSWER = "It is sunny everywhere."
TOOL_LOOP = [
    thinking("Start in the north.") + calling("weather", city="Oslo"),
    calling("weather", city="Zürich") + "\n" + calling("weather", city="Rome"),
    thinking("That is all.") + ANSWER,
]

CODEX_CONFIG = """
model = "tiny"
model_provider = "leadout"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false

[model_providers.leadout]
name = "leadout"
base_url = "{url}/v1"
env_key = "LEADOUT_API_KEY"
"""


def clean_environment(home, **variables):
    """An environment with a home of its own, and with none of the user's keys or proxies."""
    return {"PATH": os.environ["PATH"], "HOME": str(home), **variables}


@pytest.mark.parametrize(("client", "num_loops"), [("agents_sdk", 2), ("pydantic_ai", 4), ("litellm", 6)])
def test_a_framework_finishes_a_tool_loop(scripted, tmp_path, client, num_loops):
    scripted.backend.replies = TOOL_LOOP * num_loops
    env = clean_environment(
        tmp_path,
        OPENAI_BASE_URL=f"{scripted.url}/v1",
        OPENAI_API_KEY=scripted.key,
        ANTHROPIC_BASE_URL=scripted.url,
        ANTHROPIC_API_KEY=scripted.key,
        # These two would otherwise call their makers' servers.
        OPENAI_AGENTS_DISABLE_TRACING="1",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
    )
    script = Path(__file__).parent / "client_scripts" / f"with_{client}.py"
    output = subprocess.check_output([client_program("python"), script], env=env, text=True)
    assert json.loads(output.splitlines()[-1]) == [ANSWER] * num_loops
    last_prompts = scripted.backend.prompts[2::3]
    assert len(last_prompts) == num_loops
    for prompt in last_prompts:
        assert prompt.index("sun in Oslo") < prompt.index("sun in Zürich") < prompt.index("sun in Rome")


def test_codex_cli_finishes_a_tool_loop(scripted, tmp_path):
    home = tmp_path / "home"
    project = tmp_path / "project"
    home.mkdir()
    project.mkdir()
    (home / "config.toml").write_text(CODEX_CONFIG.format(url=scripted.url))
    scripted.backend.replies = [
        thinking("Write it first.") + calling("exec_command", cmd="echo $((6 * 7))-otters > note.txt"),
        "Now I read it.\n" + calling("exec_command", cmd="cat note.txt"),
        "The note is written.",
    ]
    # Each turn begins with keep-alive events, which Codex must take in its stride.
    scripted.service.keep_alive_interval_s = 0.05
    scripted.backend.prefill_s = 0.2
    # The only commands are the two above, and Codex's own sandbox cannot start in every container.
    options = ["--skip-git-repo-check", "--sandbox", "danger-full-access"]
    result = subprocess.run(
        [codex_program(), "exec", *options, "Write a note, and read it back."],
        cwd=project,
        env=clean_environment(home, CODEX_HOME=str(home), LEADOUT_API_KEY=scripted.key),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stdout.strip()) == (0, "The note is written."), result.stderr
    assert (project / "note.txt").read_text() == "42-otters\n"
    first, second, third = scripted.backend.prompts
    assert second.startswith(first) and third.startswith(second)
    assert "Write it first." in second and "42-otters" in third
