from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings

import tests.interpreter  # noqa: F401
from leadout.cluster.environment import prepare_environment
from tests.tiny import random_llama, save

prepare_environment(embedded=True)  # before any test imports Ray

# The first example may compile a kernel, so there are no deadlines.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[*HealthCheck],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_wait_for_a_quiet_cpu():
    """On a busy machine each engine would wait before it timed itself, and no test relies on the times."""
    with patch("leadout.machine._QUIET_WAIT_S", 0.0):
        yield


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return save(random_llama().bfloat16(), tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    return save(random_llama(blur=0.05).bfloat16(), tmp_path_factory.mktemp("drafter"))
