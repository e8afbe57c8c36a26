import pytest


@pytest.fixture(scope="module")
def patched_interpreter():
    """Patch Triton's interpreter as the self-test does."""
    from leadout.engine.selftest.interpreter import interpreting

    with interpreting():
        yield
