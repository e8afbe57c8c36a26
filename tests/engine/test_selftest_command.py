"""The self-test as a command: its processes, its results, and what it needs to be installed."""

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import psutil
import pytest
import torch
from packaging.requirements import Requirement
from typer.testing import CliRunner

pytest.importorskip("triton")

from leadout.cli import app
from leadout.engine.selftest import command, plan, processes
from leadout.engine.selftest.device import CudaDevice
from leadout.engine.selftest.item import CannotRunError, Finding, Item, Outcome
from leadout.engine.selftest.machine import Machine
from leadout.engine.selftest.processes import Ended
from leadout.engine.selftest.report import Report
from leadout.engine.selftest.results import Results
from leadout.errors import LeadoutError
from leadout.kernels.tile_config import TileConfig
from leadout.tools.simulate.profile import read_profile

REPOSITORY = Path(__file__).parents[2]
ALLOWED_PACKAGES = ("torch", "triton", "numba", "transformers")
H100 = Machine("NVIDIA H100 80GB HBM3", "2.11.0", "3.6.0", "3.12.3")
# Made-up figures, as version 1 stores them.
SAMPLE_LINE = (
    '{"format_version": 1, "item": "gpu bandwidth", "part": "start", "status": "ok", "finding": "", '
    '"seconds": 1.0, "ended_at": "2026-01-01T00:00:00+00:00", "machine": {"gpu": "NVIDIA H100 80GB HBM3", '
    '"torch": "2.11.0", "triton": "3.6.0", "python": "3.12.3"}, "figures": {"bytes_per_s": 3e12}, '
    '"traceback": ""}'
)
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it would use the GPU")


def names(has_gpu, only="", parts=()):
    return [item.name for item in plan.select_items(has_gpu, only, parts)]


def test_with_a_gpu_it_runs_only_there_unless_asked():
    assert all(name.startswith("gpu ") for name in names(True))
    assert names(True, "attention") == ["gpu attention"]
    assert names(True, "interpreter norm") == ["interpreter norm"]
    assert names(True, parts=["compile"]) == names(False, "compile sm")


def test_a_part_that_runs_alone_first_compiles_what_it_needs():
    assert names(True, parts=["model"])[:2] == ["gpu binaries", "gpu decode speed"]
    assert names(True).count("gpu binaries") == 1
    assert names(True, parts=["nccl"]) == ["gpu nccl"]


def test_the_interpreter_has_every_item_of_a_gpu_and_every_part_has_items():
    interpreted = {item.name.replace("interpreter", "gpu") for item in plan.interpreter_items()}
    assert set(names(True)) - interpreted == {"gpu cublas"}
    assert {item.part for item in plan.select_items(False, "", ())} == set(command.PARTS)


@without_a_gpu
def test_asking_for_a_gpu_that_is_not_there_fails():
    result = CliRunner().invoke(app, ["selftest", "--only", "gpu"])
    assert result.exit_code == 1
    assert "no GPU found" in result.output
    assert "FAIL" in result.output


@without_a_gpu
def test_a_gpu_that_torch_cannot_use_is_explained(monkeypatch, capsys):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("leadout.kernels.cuda_start._count_installed_gpus", lambda: 1)
    assert command.run("gpu") == 1
    assert "The GPU cannot be used" in capsys.readouterr().out


def test_bad_arguments_are_refused_before_anything_runs(tmp_path):
    with pytest.raises(LeadoutError, match="--part must be one of start, kernels"):
        command.run(parts=["kernel"])
    (tmp_path / "file").touch()
    with pytest.raises(LeadoutError, match=r"cannot write .*file/results\.jsonl"):
        command.run(output=tmp_path / "file")


@pytest.mark.slow
def test_a_failure_a_crash_or_a_hang_loses_nothing_else(monkeypatch, capsys, tmp_path):
    pid_file = tmp_path / "pid"
    hang = partial(subprocess.run, ["sh", "-c", f"echo $$ > {pid_file}; exec sleep 600"])
    runs = {
        "failed": partial(int, "one"),
        "crashed": partial(signal.raise_signal, signal.SIGKILL),
        "timed out": hang,
        "ok": partial(Finding, "fine", {"speed": 1}),
    }
    items = [
        Item(status, "start", run, 1 if run is hang else 60, runs_alone=True) for status, run in runs.items()
    ]
    monkeypatch.setattr(plan, "select_items", lambda *_: items)
    assert command.run(output=tmp_path) == 1
    printed = capsys.readouterr().out
    assert "ended by SIGKILL" in printed
    assert "1 passed, 3 failed." in printed
    records = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [record["status"] for record in records] == list(runs)
    assert "ValueError" in records[0]["traceback"]
    assert records[-1]["figures"] == {"speed": 1}
    sleeper = int(pid_file.read_text())
    assert not psutil.pid_exists(sleeper) or psutil.Process(sleeper).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_part_ends_in_time_whatever_its_items_do():
    items = [Item(name, "start", partial(time.sleep, 600), 600, runs_alone=True) for name in "ab"]
    assert [ended.outcome.status for ended in processes.run_items(items, limit_s=1)] == ["timed out"] * 2


@pytest.mark.slow
def test_what_the_fork_server_preloads_leaves_triton_alone():
    script = f"import sys, {', '.join(processes.PRELOADED_MODULES)}; sys.exit('triton' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def ended(name, **figures):
    return Ended(Item(name, "model", str, 1), Outcome("ok", "", figures), 1.0)


def test_a_later_part_adds_to_the_results_even_after_a_line_was_cut_off(tmp_path):
    (tmp_path / "results.jsonl").write_text(f"\ufeff{SAMPLE_LINE}\r\n\n{SAMPLE_LINE[:50]}")
    row = {"streams": 1, "sampled": False, "block_size": 0, "tokens_per_step": 1, "bytes_per_step": 27e9}
    for step_s in 0.020, 0.012:
        rows = [row | {"step_s": step_s, "tokens_per_s": 1 / step_s}]
        Results(tmp_path, H100).add(ended("gpu decode speed", rows=rows))
    heading, line = Report(Results(tmp_path, H100), "gpu").text().strip().splitlines()
    assert heading.endswith("tok/s  step ms  limit ms  share")
    assert line.split() == ["greedy", "1", "0", "1.0", "83", "12.00", "9.00", "75%"]
    assert not Report(Results(tmp_path, H100._replace(gpu="NVIDIA L4")), "gpu").text()


def test_results_of_another_version_are_left_as_they_are(tmp_path):
    content = SAMPLE_LINE.replace('"format_version": 1', '"format_version": 2') + "\n"
    (tmp_path / "results.jsonl").write_text(content)
    with pytest.raises(LeadoutError, match="format_version 1"):
        Results(tmp_path, H100)
    assert (tmp_path / "results.jsonl").read_text() == content


def run_fake_sanitizer(monkeypatch, folder, script):
    """Call the GPU's `run_sanitized`, with a shell script for compute-sanitizer."""
    sanitizer = folder / "compute-sanitizer"
    sanitizer.write_text(f"#!/bin/sh\n{script}\n")
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))
    return CudaDevice.run_sanitized(None, "some.module", ["llama"])


def test_the_sanitizer_s_verdict_is_the_item_s(monkeypatch, tmp_path):
    run = partial(run_fake_sanitizer, monkeypatch, tmp_path)
    assert run("echo '========= ERROR SUMMARY: 0 errors'") == "ERROR SUMMARY: 0 errors"
    assert run('echo "$PYTORCH_NO_CUDA_MEMORY_CACHING $*"').endswith(f"{sys.executable} -m some.module llama")
    with pytest.raises(AssertionError, match="Invalid __global__ write"):
        run("echo '========= Invalid __global__ write of size 4 bytes'; exit 1")
    with pytest.raises(CannotRunError, match="does not support"):
        run("echo '========= Error: Device not supported.'; exit 1")


def link_allowed_packages(folder):
    """Fill a folder with links to the allowed packages and to what installing them brings."""
    seen = set()
    wanted = [Requirement(name) for name in ALLOWED_PACKAGES]
    while wanted:
        requirement = wanted.pop()
        if str(requirement) in seen:
            continue
        seen.add(str(requirement))
        package = distribution(requirement.name)
        for top in {file.parts[0] for file in package.files} - {".."}:
            if not (folder / top).is_symlink():
                (folder / top).symlink_to(package.locate_file(top))
        for needed in map(Requirement, package.requires or []):
            extras = ["", *requirement.extras]
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras):
                wanted.append(needed)


@without_a_gpu
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_whole_command_passes_with_only_the_allowed_packages_and_no_network(tmp_path):
    packages = tmp_path / "packages"
    packages.mkdir()
    link_allowed_packages(packages)
    assert not {"ray", "psutil", "llguidance"} & {path.name for path in packages.iterdir()}
    variables = {"PYTHONPATH": os.pathsep.join([str(REPOSITORY), str(packages)]), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [sys.executable, "-S", "-m", "leadout.engine.selftest", "--output", tmp_path],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.endswith(f"{len(names(False))} passed, 0 failed. None ran on a GPU.\n")
    profile = read_profile(tmp_path / "interpreter_cost_profile.json")
    assert profile.draft_block_rows == 4
    assert "acceptance is only assumed" in profile.source
    assert TileConfig.read(str(tmp_path / "interpreter_tiles.json")).tiles
