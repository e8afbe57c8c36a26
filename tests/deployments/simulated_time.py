"""An event loop whose clock jumps to the next timer, so that a test can wait out minutes at no cost."""

import asyncio
import functools
import selectors

_LONGEST_TEST_S = 3600


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        events = super().select(0)
        if not events:
            self.now += timeout
        return events


class _SimulatedTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping_selector = _JumpingSelector()
        super().__init__(self._jumping_selector)

    def time(self):
        return self._jumping_selector.now


def now():
    return asyncio.get_running_loop().time()


def in_simulated_time(test):
    """Run an async test on a loop with a simulated clock. The loop does not wait for threads."""

    async def run_with_limit(*args, **kwargs):
        async with asyncio.timeout(_LONGEST_TEST_S):
            await test(*args, **kwargs)

    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=_SimulatedTimeLoop) as runner:
            runner.run(run_with_limit(*args, **kwargs))

    return run
