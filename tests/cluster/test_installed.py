"""leadout as installed outside the checkout. One server runs from a wheel, and the last test kills it."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.serving import free_port, running

pytestmark = pytest.mark.slow
REPOSITORY = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def install(package, folder):
    """Install a package under `folder`, and return an environment that imports it from there."""
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", folder, package], check=True)
    environment = os.environ | {"PYTHONPATH": str(folder)}
    print_origin = [sys.executable, "-c", "import leadout; print(leadout.__file__)"]
    assert str(folder) in subprocess.check_output(print_origin, env=environment, cwd=folder.parent, text=True)
    return environment


def test_an_install_from_git_has_every_committed_file_and_runs(tmp_path):
    site = tmp_path / "site"
    environment = install(f"git+{REPOSITORY.as_uri()}", site)
    list_files = ["git", "-C", REPOSITORY, "ls-tree", "-r", "--name-only", "HEAD", "leadout"]
    committed = subprocess.check_output(list_files, text=True).splitlines()
    assert committed
    assert not [name for name in committed if not (site / name).is_file()]

    # Between them, these import every part that serves, which fails if a file was never committed.
    imports = "import leadout.cli, leadout.cluster.foreground, leadout.kernels.cpu; from leadout import *"
    subprocess.run([sys.executable, "-c", imports], env=environment, cwd=tmp_path, check=True)
    subprocess.run([site / "bin/leadout", "--version"], env=environment, cwd=tmp_path, check=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory, target, drafter):
    """A first start in a hardened container: no kernels yet, no writable cache, and a very long TMPDIR."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, REPOSITORY], check=True)
    (wheel,) = folder.glob("*.whl")
    environment = install(wheel, folder / "site")

    long_folder = folder / ("x" * 76)
    long_folder.mkdir()
    environment["TMPDIR"] = str(long_folder)
    environment["XDG_CACHE_HOME"] = "/dev/null/cache"  # where not even root can write
    environment.pop("NUMBA_CACHE_DIR", None)

    port = free_port()
    command = [folder / "site/bin/leadout", "serve", target, "--draft-model", drafter]
    command += ["--port", str(port), "--num-gpus", "0"]
    with running(command, port, folder, env=environment) as server:
        yield server


def test_a_wheel_serves_in_a_hardened_container_and_says_that_it_compiles(server, target):
    assert server.client.completions.create(model=target, prompt="a").usage.prompt_tokens == 1
    output = server.log.read_text()
    assert output.count("Compiling kernels") == 1
    assert "Traceback" not in output
    assert not list(server.log.parent.glob("site/**/*.nbc"))


def test_the_death_of_ray_ends_the_server_and_all_its_processes(server):
    processes = server.family()
    (raylet,) = (process for process in processes if process.name() == "raylet")
    raylet.kill()
    assert server.process.wait(60) == 1
    assert "error: Ray has stopped" in server.log.read_text()
    for process in processes:
        assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
