"""Routers and Targets on one event loop, with real dispatchers, request handlers and engines, and no Ray."""

import asyncio
import itertools
from contextlib import aclosing, asynccontextmanager, suppress

from leadout.api.backend import Admitted, FailedOver, Outputs
from leadout.config import RouterSettings
from leadout.deployments.link import Address
from leadout.deployments.router.dispatch import Dispatcher
from leadout.deployments.target.engine_thread import EngineThread
from leadout.deployments.target.request_handler import RequestHandler
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS
from leadout.deployments.watchdog import Watchdog
from tests.deployments.pipes import Host, join
from tests.deployments.simulated_time import now

STEP_S = 0.02
KEY = b"shared by all"
RESTART_S = 30
POISON_SEED = 666  # a request with this seed crashes any Target on which it has POISON_TOKENS tokens
POISON_TOKENS = 10


class EngineTask(EngineThread):
    """An `EngineThread` that steps on the event loop, so that each step takes STEP_S of simulated time."""

    def __init__(self, engine, watchdog, before_step):
        super().__init__(engine, watchdog)
        self._before_step = before_step
        self._has_commands = asyncio.Event()
        self.hang = False

    def start(self, deliver):
        self._deliver = deliver
        self._task = asyncio.create_task(self._run_on_loop())

    def call_between_steps(self, command):
        super().call_between_steps(command)
        self._has_commands.set()

    async def stop(self):
        """Stop stepping, and let the engine work off the commands that are left."""
        self._task.cancel()
        await asyncio.wait([self._task])
        if not self._task.cancelled():
            self._task.result()
        self._run_commands()
        while self._has_work():
            self._step(self._engine.step)

    def _run_commands(self):
        self._has_commands.clear()
        while not self._commands.empty():
            self._commands.get()()

    async def _run_on_loop(self):
        while True:
            self._run_commands()
            if not self._has_work():
                await self._has_commands.wait()
                continue
            await asyncio.sleep(STEP_S)
            if self.hang:
                with self._watchdog.watching(lambda: STEP_S):
                    await asyncio.Event().wait()
            self._before_step()
            self._step(self._engine.step)


class RecordingHandler(RequestHandler):
    """A `RequestHandler` that keeps every `GenerateRequest` that reaches it."""

    def __init__(self, target, *args):
        super().__init__(*args)
        self._target = target

    def admit(self, router, message):
        self._target.received.append(message)
        if self._target.dies_on_receipt:
            self._target.kill()
        if not self._target.dead.is_set():
            super().admit(router, message)


class InMemoryTarget(Host):
    """One life of a Target replica. Tests make it die, freeze or hang."""

    def __init__(self, name, resolved, engine, timeouts):
        super().__init__()
        self.name = name
        self.resolved = resolved
        self.engine = engine
        self.thread = EngineTask(engine, Watchdog(timeouts.hang_grace_s, now), self._crash_if_poisoned)
        self.handler = RecordingHandler(self, resolved, self.thread, timeouts)
        self.received = []
        self.dead = asyncio.Event()
        self.dies_on_receipt = False
        self.is_listed = True
        self._watching = asyncio.create_task(self.handler.watch_engine())

    def kill(self):
        self.dead.set()
        self.break_connections()
        self.thaw()

    def hang(self):
        """Make the engine's next step last for ever, while the replica goes on answering."""
        self.thread.hang = True

    async def stop(self):
        self._watching.cancel()
        self.break_connections()
        await self.thread.stop()

    def _crash_if_poisoned(self):
        for sequence in self.engine._sequences.values():
            if sequence.request.sampling.seed == POISON_SEED and sequence.num_generated >= POISON_TOKENS:
                self.kill()


class InMemoryRouter(Host):
    """A Router's process, and its `Transport`."""

    def __init__(self, cluster):
        super().__init__()
        self._cluster = cluster

    def running_targets(self):
        listed = [target for target in self._cluster.living() if target.is_listed]
        return {target.name: Address(target.name, 0, KEY) for target in listed}

    def connect(self, link, address):
        if self._cluster.undeliverable:
            self._cluster.undeliverable -= 1
            asyncio.get_running_loop().call_soon(link.close)
            return
        (target,) = [target for target in self._cluster.targets if target.name == address.host]
        join(link, self, target.handler.accept(KEY), target)

    async def wait_for_target(self):
        while not self.running_targets():
            await self._cluster.next_target()


class InMemoryCluster:
    """Routers and Targets on the same event loop. Like Serve, it replaces the Targets that die."""

    def __init__(self, timeouts):
        self.timeouts = timeouts
        self.targets = []  # the latest life of each
        self.routers = {}  # each dispatcher's process
        self.restart_s = RESTART_S
        self.undeliverable = 0  # how many of the next connections fail
        self._names = (f"target-{number}" for number in itertools.count())
        self._target_started = asyncio.Event()
        self._newest = None
        self._supervisors = []

    def add_target(self, resolved, engine):
        target = self._start_target(resolved, engine)
        self.targets.append(target)
        self._supervisors.append(asyncio.create_task(self._supervise(len(self.targets) - 1)))
        return target

    def add_router(self, resolved, **settings):
        router = InMemoryRouter(self)
        dispatcher = Dispatcher(resolved, router, self.timeouts, now)
        dispatcher.configure(RouterSettings(**settings))
        dispatcher.targets.refresh()
        self.routers[dispatcher] = router
        return dispatcher

    def living(self):
        return [target for target in self.targets if not target.dead.is_set()]

    def busy_target(self):
        (target,) = [target for target in self.living() if target.handler.num_requests]
        return target

    async def next_target(self):
        """Wait for a Target to start, and return it."""
        self._target_started.clear()
        await self._target_started.wait()
        return self._newest

    async def shut_down(self):
        """Stop the Targets, and check that every request let go of all that it held."""
        for target in self.targets:
            target.thaw()
        await asyncio.sleep(1)
        left_open = sum(target.handler.num_requests for target in self.targets)
        loads = [link.load for dispatcher in self.routers for link in dispatcher.targets.refresh()]
        for task in self._supervisors:
            task.cancel()
        await asyncio.sleep(0)
        for target in self.targets:
            await target.stop()
        assert not left_open
        assert set(loads) <= {(0, 0)}
        for target in self.targets:
            assert target.thread.depth == target.engine.pool.used == len(target.handler._places) == 0
        for dispatcher in self.routers:
            assert dispatcher.num_unassigned == len(dispatcher._places) == len(dispatcher._reserved) == 0

    def _start_target(self, resolved, engine):
        self._newest = InMemoryTarget(next(self._names), resolved, engine, self.timeouts)
        self._target_started.set()
        return self._newest

    async def _supervise(self, index):
        while True:
            target = self.targets[index]
            await target.dead.wait()
            await asyncio.sleep(self.restart_s)
            await target.stop()
            self.targets[index] = self._start_target(target.resolved, target.engine)


class Client:
    """Sends one request through a dispatcher, and keeps the events that come back."""

    def __init__(self, dispatcher, request, block_size=None, refusable=True):
        self.request = request
        self.events = []
        self._changed = asyncio.Event()
        self.task = asyncio.create_task(self._read(dispatcher.generate(request, block_size, refusable)))

    @property
    def tokens(self):
        return [token for output in self.outputs for token in output.tokens]

    @property
    def outputs(self):
        return [output for event in self.of_type(Outputs) for output in event.outputs]

    @property
    def failovers(self):
        return len(self.of_type(FailedOver))

    def of_type(self, event_type):
        return [event for event in self.events if isinstance(event, event_type)]

    async def admitted(self):
        """Wait for the request to be admitted, and return its decision."""
        await self._wait_until(lambda: self.of_type(Admitted))
        return self.of_type(Admitted)[0].decision

    async def has_tokens(self, count):
        await self._wait_until(lambda: len(self.tokens) >= count)

    async def reply(self):
        """Wait for the reply's end, and return its tokens."""
        await self.task
        assert len(self.of_type(Admitted)) == 1
        assert self.outputs[-1].finish_reason
        return self.tokens

    async def _wait_until(self, condition):
        while not condition():
            if self.task.done():
                self.task.result()
                raise AssertionError("the reply ended first")
            self._changed.clear()
            await self._changed.wait()

    async def _read(self, events):
        try:
            async with aclosing(events):
                async for event in events:
                    self.events.append(event)
                    self._changed.set()
        finally:
            self._changed.set()


@asynccontextmanager
async def in_memory_targets(replicas, timeouts=DEFAULT_TIMEOUTS):
    """A cluster with one Target for each (resolved config, engine). On leaving, it checks for leaks."""
    cluster = InMemoryCluster(timeouts)
    for resolved, engine in replicas:
        cluster.add_target(resolved, engine)
    try:
        yield cluster
    except BaseException:
        # The engines are shared with later tests, so they must be emptied. The first failure is the news.
        with suppress(AssertionError):
            await cluster.shut_down()
        raise
    await cluster.shut_down()
