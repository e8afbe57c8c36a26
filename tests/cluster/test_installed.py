"""leadout as installed outside the checkout. One server runs from a wheel, and the last test kills it.

`make test-all` makes an environment with only the wheel's own dependencies. Without it the server runs in the
tests' own, and the test of those dependencies is skipped.
"""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.serving import BIN, free_port, running

pytestmark = pytest.mark.slow
REPOSITORY = Path(__file__).parents[2]
CLEAN_PYTHON = BIN.parent / "wheel" / "bin" / "python"
PIP = ["-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def install(package, folder, python=sys.executable):
    """Install a package for `python` under `folder`, and return an environment that imports it from there."""
    subprocess.run(
        [python, *PIP, "install", *OFFLINE, "--no-compile", "--target", folder, package], check=True
    )
    environment = os.environ | {"PYTHONPATH": str(folder)}
    # The clean environment comes without bytecode, which each of Ray's processes would otherwise compile.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    print_origin = [python, "-c", "import leadout; print(leadout.__file__)"]
    assert str(folder) in subprocess.check_output(print_origin, env=environment, cwd=folder.parent, text=True)
    return environment


def imported_packages(folder):
    """The top-level names of all that the modules under a folder import, even inside a function."""
    modules = set()
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module)
    return {module.partition(".")[0] for module in modules}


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
    subprocess.run([sys.executable, *PIP, "wheel", *OFFLINE, "--wheel-dir", folder, REPOSITORY], check=True)
    (wheel,) = folder.glob("*.whl")
    environment = install(wheel, folder / "site", CLEAN_PYTHON if CLEAN_PYTHON.exists() else sys.executable)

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


@pytest.mark.skipif(not CLEAN_PYTHON.exists(), reason="`make test-all` installs the clean environment.")
def test_the_wheels_own_dependencies_are_enough(server, target):
    assert psutil.Process(server.process.pid).cmdline()[0] == str(CLEAN_PYTHON)
    packages = imported_packages(server.log.parent / "site" / "leadout") - {"leadout"}
    assert "torch" in packages
    print_missing = "import importlib.util as u, sys; print(*[n for n in sys.argv[1:] if not u.find_spec(n)])"
    command = [CLEAN_PYTHON, "-I", "-c", print_missing, *packages, "pytest"]
    assert subprocess.check_output(command, text=True).split() == ["pytest"]

    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["yes", "no"]}}}
    chunks = server.client.chat.completions.create(
        model=target, messages=[{"role": "user", "content": "Hi"}], response_format=schema, stream=True
    )
    assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)) in ("yes", "no")
    for path in "/", "/metrics", "/status":
        assert server.call(path)[0] == 200


def test_the_death_of_ray_ends_the_server_and_all_its_processes(server):
    processes = server.family()
    (raylet,) = (process for process in processes if process.name() == "raylet")
    raylet.kill()
    assert server.process.wait(60) == 1
    assert "error: Ray has stopped" in server.log.read_text()
    for process in processes:
        assert not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
