import numba
import pytest
import torch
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
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file's tests in one process, and all that may start Ray together in one.

    Whole folders go with Ray, quick tests included, because xdist starts the group with the most tests first.
    """
    for item in items:
        group = "ray" if _may_start_ray(item) else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


def _may_start_ray(item):
    folder = item.path.parent.name
    if folder == "train":
        return item.get_closest_marker("slow") is not None
    return folder in ("api", "cluster", "deployments")


@pytest.fixture(autouse=True)
def threads(request):
    """Tiny models gain nothing from threads, so only the kernels' own tests use them all."""
    numba.set_num_threads(numba.config.NUMBA_NUM_THREADS if request.path.parent.name == "kernels" else 1)
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return save(random_llama().bfloat16(), tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    return save(random_llama(blur=0.05).bfloat16(), tmp_path_factory.mktemp("drafter"))
