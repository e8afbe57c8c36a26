"""Finds the outside programs that the slow tests drive, and skips a test if its program is absent."""

import os
import shutil

import pytest

from tests.serving import BIN


def client_program(name):
    """A program in the clients' own environment."""
    return _installed_by_make(BIN.parent / "clients" / "bin" / name)


def codex_program():
    return _installed_by_make(BIN.parent / "codex" / "node_modules" / ".bin" / "codex")


def system_program(name, debian_package):
    path = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    if path is None:
        pytest.skip(f"{name} is not installed. Debian's package is {debian_package}.")
    return path


def _installed_by_make(path):
    if not path.exists():
        pytest.skip(f"{path} is not installed. `make test-all` installs it.")
    return path
