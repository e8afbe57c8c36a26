"""What `make serve` says and installs, with stand-ins for pip and for the machine's programs."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
SIZES = "2.0 GB to download, and 2.9 GB on disk"


@pytest.fixture
def make_serve(tmp_path):
    """Return a function that runs `make serve` in a fresh clone, and returns what its commands print."""
    for name in "Makefile", "pyproject.toml":
        shutil.copy(REPOSITORY / name, tmp_path)
    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)

    def run(*variables, system="Linux", has_gpu=False, has_torch=False):
        scripts = {
            "python": "",
            "leadout": 'echo leadout "$@"',
            "pip": f'if [ "$1" = show ]; then exit {int(not has_torch)}; fi; echo pip "$@"',
            "uname": f"echo {system}",
            "nvidia-smi": f"exit {int(not has_gpu)}",
        }
        for name, script in scripts.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        # Nothing else is inherited, since this test may itself run under `make test TORCH_INDEX=URL`.
        environment = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
        command = ["make", "--silent", "serve", *variables]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    return run


def test_without_a_gpu_the_size_of_cuda_and_the_way_round_it_come_before_the_download(make_serve):
    before, _, after = make_serve().partition("pip install")
    assert SIZES in before
    assert "TORCH_INDEX=URL" in before
    assert after == " --quiet --editable .\nleadout serve ray_config.yaml\n"
    assert make_serve() == "leadout serve ray_config.yaml\n"


@pytest.mark.parametrize("machine", [{"has_gpu": True}, {"has_torch": True}, {"system": "Darwin"}])
def test_nothing_is_said_where_cuda_is_wanted_or_will_not_be_downloaded(make_serve, machine):
    assert make_serve(**machine) == "pip install --quiet --editable .\nleadout serve ray_config.yaml\n"


def test_an_index_supplies_the_pinned_torch_before_anything_else_is_installed(make_serve):
    (pinned,) = re.findall(r'"(torch==.+)"', (REPOSITORY / "pyproject.toml").read_text())
    assert make_serve("TORCH_INDEX=file:///cpu").splitlines() == [
        f"pip install --quiet --index-url file:///cpu {pinned}",
        "pip install --quiet --editable .",
        "leadout serve ray_config.yaml",
    ]


def test_the_sizes_are_of_the_pinned_torch():
    """Measure them again when the pin moves: `pip download torch`, and add up its nvidia and cuda wheels."""
    assert '"torch==2.13.0"' in (REPOSITORY / "pyproject.toml").read_text()
    assert SIZES in (REPOSITORY / "Makefile").read_text()
