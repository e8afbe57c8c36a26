"""Routers and Targets on one event loop, with real dispatchers, request handlers and engines, and no Ray."""

import asyncio
import itertools
import pickle
from contextlib import aclosing, asynccontextmanager, suppress

from leadout.api.backend import Admitted, FailedOver, Outputs
from leadout.config import RouterSettings
from leadout.deployments.messages import Acknowledgement
from leadout.deployments.router.dispatch import Dispatcher
from leadout.deployments.router.transport import NotDeliveredError, TargetInfo, TargetLostError
from leadout.deployments.target.engine_thread import EngineThread
from leadout.deployments.target.request_handler import RequestHandler
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS
from leadout.deployments.watchdog import Watchdog
from tests.deployments.simulated_time import now

STEP_S = 0.02
LATENCY_S = 0.001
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

    def start(self):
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
            self._step()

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
            self._step()


class InMemoryTarget:
    """One life of a Target replica. Tests make it die, freeze or hang."""

    def __init__(self, name, resolved, engine, timeouts):
        self.name = name
        self.resolved = resolved
        self.engine = engine
        self.thread = EngineTask(engine, Watchdog(timeouts.hang_grace_s, now), self._crash_if_poisoned)
        self.handler = RequestHandler(name, resolved, self.thread, timeouts)
        self.received = []  # every GenerateRequest that was sent here
        self.streams = set()
        self.dead = asyncio.Event()
        self.awake = asyncio.Event()
        self.awake.set()
        self.dies_on_receipt = False
        self.thread.start()

    def kill(self):
        self.dead.set()
        for stream in list(self.streams):
            stream.break_off()

    def freeze(self):
        """Stop sending anything, as a stopped process or a cut-off node does."""
        self.awake.clear()

    def thaw(self):
        self.awake.set()

    def hang(self):
        """Make the engine's next step last for ever, while the replica goes on answering."""
        self.thread.hang = True

    def _crash_if_poisoned(self):
        for stream in list(self.streams):
            if stream.is_poison():
                self.kill()


class InMemoryStream:
    """One call to a Target. A task runs the Target's side, as a Serve replica would."""

    def __init__(self, transport, message, rank):
        self._message = pickle.loads(pickle.dumps(message))
        self._num_tokens = len(message.request.resumed)
        self._acknowledged = False
        self._inbox = asyncio.Queue()
        self.task = asyncio.create_task(self._call(transport, rank))

    async def receive(self):
        item = await self._inbox.get()
        if isinstance(item, Exception):
            raise item
        return item

    def close(self):
        self.task.cancel()

    def break_off(self):
        self._inbox.put_nowait(TargetLostError())
        self.task.cancel()

    def is_poison(self):
        has_seed = self._message.request.sampling.seed == POISON_SEED
        return has_seed and self._acknowledged and self._num_tokens >= POISON_TOKENS

    async def _call(self, transport, rank):
        try:
            target = await transport.choose_target(rank)
            await self._run_on(target)
        except Exception as error:
            self._inbox.put_nowait(error)
        else:
            self._inbox.put_nowait(TargetLostError())

    async def _run_on(self, target):
        target.received.append(self._message)
        target.streams.add(self)
        try:
            await asyncio.sleep(LATENCY_S)
            if target.dies_on_receipt:
                target.kill()
            await target.awake.wait()
            async with aclosing(target.handler.generate(self._message)) as answers:
                async for answer in answers:
                    await target.awake.wait()
                    self._record(answer)
                    self._inbox.put_nowait(answer)
        finally:
            target.streams.remove(self)

    def _record(self, answer):
        if isinstance(answer, Acknowledgement):
            self._acknowledged = True
        if isinstance(answer, Outputs):
            self._num_tokens += sum(len(output.tokens) for output in answer.outputs)


class InMemoryTransport:
    """A `Transport` to Targets on the same event loop. Like Serve, it replaces those that die."""

    def __init__(self, timeouts):
        self.timeouts = timeouts
        self.targets = []  # the latest life of each
        self.dispatchers = []
        self.restart_s = RESTART_S
        self.undeliverable = 0  # how many of the next calls fail before they reach a Target
        self._names = (f"target-{number}" for number in itertools.count())
        self._target_started = asyncio.Event()
        self._newest = None
        self._supervisors = []
        self._streams = []

    def send(self, message, rank):
        stream = InMemoryStream(self, message, rank)
        self._streams.append(stream)
        return stream

    def add_target(self, resolved, engine):
        target = self._start_target(resolved, engine)
        self.targets.append(target)
        self._supervisors.append(asyncio.create_task(self._supervise(len(self.targets) - 1)))
        return target

    def add_router(self, resolved, **settings):
        dispatcher = Dispatcher(resolved, self, f"router-{len(self.dispatchers)}", self.timeouts, now)
        dispatcher.configure(RouterSettings(**settings))
        self.dispatchers.append(dispatcher)
        return dispatcher

    def living(self):
        return [target for target in self.targets if not target.dead.is_set()]

    def busy_target(self):
        (target,) = [target for target in self.living() if target.streams]
        return target

    async def next_target(self):
        """Wait for a Target to start, and return it."""
        self._target_started.clear()
        await self._target_started.wait()
        return self._newest

    async def choose_target(self, rank):
        if self.undeliverable:
            self.undeliverable -= 1
            raise NotDeliveredError
        while not self.living():
            await self.next_target()
        by_name = {target.name: target for target in self.living()}
        infos = [TargetInfo(name, self.reported_load(target)) for name, target in by_name.items()]
        return by_name[rank(infos)[0]]

    def reported_load(self, target):
        return dict(target.handler.requests_by_router)

    async def shut_down(self):
        """Stop the Targets, and check that every request let go of all that it held."""
        await asyncio.sleep(1)
        left_open = [stream for stream in self._streams if not stream.task.done()]
        for task in [*self._supervisors, *(stream.task for stream in left_open)]:
            task.cancel()
        await asyncio.sleep(0)
        for target in self.targets:
            await target.thread.stop()
        assert not left_open
        for target in self.targets:
            assert target.thread.depth == target.engine.pool.used == 0
            assert not target.handler.requests_by_router
        for dispatcher in self.dispatchers:
            assert dispatcher.num_unassigned == len(dispatcher._load) == 0

    def _start_target(self, resolved, engine):
        self._newest = InMemoryTarget(next(self._names), resolved, engine, self.timeouts)
        self._target_started.set()
        return self._newest

    async def _supervise(self, index):
        while True:
            target = self.targets[index]
            await target.dead.wait()
            await asyncio.sleep(self.restart_s)
            await target.thread.stop()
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
    """A transport to one Target for each (resolved config, engine). On leaving, it checks for leaks."""
    transport = InMemoryTransport(timeouts)
    for resolved, engine in replicas:
        transport.add_target(resolved, engine)
    try:
        yield transport
    except BaseException:
        # The engines are shared with later tests, so they must be emptied. The first failure is the news.
        with suppress(AssertionError):
            await transport.shut_down()
        raise
    await transport.shut_down()
