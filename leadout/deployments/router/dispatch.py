"""Sends each request to a Target, and fails it over to another if that one is lost. It needs no Ray."""

import asyncio
import itertools
import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, aclosing, closing
from dataclasses import dataclass, field, replace
from functools import partial

from leadout.api.backend import Admitted, BackendEvent, FailedOver, Heartbeat, Outputs
from leadout.config import RouterSettings
from leadout.deployments.messages import Acknowledgement, GenerateRequest, Refusal, TargetMessage
from leadout.deployments.router.deadlines import Deadlines
from leadout.deployments.router.transport import (
    NotDeliveredError,
    TargetInfo,
    TargetLostError,
    TargetStream,
    Transport,
)
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS, Timeouts
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import OverloadedError, UnavailableError
from leadout.policy.admission import Decision
from leadout.policy.routing import CoolDowns, FailureHistory, LoadTable

_MESSAGES_PER_SECOND = 300  # what a Router and its proxy relay with time to spare
_MAX_FULL_TARGETS = 3  # tried for one request, so that refusing stays cheap in a large, overloaded pool
# Added to a Target's queue depth. It ranks below every other, except those that are cooling down.
_FULL_PENALTY = 1e9
_QUEUE_FULL = "The queue is full. Try again shortly."


@dataclass
class _RequestState:
    """What the Router knows of a request, from one Target to the next."""

    request: Request
    block_size: int | None
    refusable: bool
    admitted: bool = False
    finished: bool = False
    tokens: list[int] = field(default_factory=list)  # the reply so far
    failures: FailureHistory = field(default_factory=FailureHistory)
    full_targets: set[str] = field(default_factory=set)  # that have refused it
    placement_deadline: float = 0.0


class Dispatcher:
    """A Router's `Backend`: it runs requests on the Targets that a transport reaches."""

    def __init__(
        self,
        resolved: ResolvedConfig,
        transport: Transport,
        router: str,
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._resolved = resolved
        self._transport = transport
        self._router = router
        self._timeouts = timeouts
        self._clock = clock
        self._load = LoadTable()
        self._cool_downs = CoolDowns(timeouts.cool_down_s)
        self._deadlines = Deadlines()
        self._attempt_ids = itertools.count()
        self._known_targets: list[str] = []  # as of the latest ranking
        self._last_output_at = -math.inf
        self.num_unassigned = 0  # requests that are waiting for a Target to take them
        self.configure(RouterSettings())

    def configure(self, settings: RouterSettings) -> None:
        """Apply the Router's live settings."""
        self._settings = settings
        self.policy = self._resolved.settings.policy(settings.policy, settings.table)

    def require_room(self) -> None:
        """Raise OverloadedError if this Router alone has filled every Target's queue.

        Each Target bounds its own queue. This refuses sooner, and also while there is no Target.
        """
        per_target = self._resolved.settings.max_num_seqs + self._settings.max_waiting_requests
        if len(self._load) >= per_target * self._num_targets():
            raise OverloadedError(_QUEUE_FULL)

    def abort_all(self) -> None:
        """End every request with UnavailableError, because the Router is about to be killed."""
        self._deadlines.abort_all()

    def seconds_since_output(self) -> float:
        """How long ago a Target last sent an output. It is infinite if a Target has been lost since."""
        return self._clock() - self._last_output_at

    async def generate(
        self, request: Request, block_size: int | None, refusable: bool
    ) -> AsyncGenerator[BackendEvent, None]:
        """Run a request to its end, on as many Targets as that takes. Closing the generator aborts it."""
        if refusable:
            self.require_room()
        state = _RequestState(request, block_size, refusable)
        with self._load.open(request.id, request.prompt, request.cache_salt):
            while not state.finished:
                try:
                    async with aclosing(self._run_on_one_target(state)) as events:
                        async for event in events:
                            yield event
                except (TargetLostError, NotDeliveredError, TimeoutError):
                    self._record_lost_target(state)

    async def _run_on_one_target(self, state: _RequestState) -> AsyncGenerator[BackendEvent, None]:
        """Place a request and relay its outputs. This raises if its Target dies, gives up or falls silent."""
        stream, decision = await self._place(state)
        with closing(stream):
            if state.admitted:
                yield FailedOver(decision)
            else:
                state.admitted = True
                yield Admitted(decision)

            while not state.finished:
                message = await self._receive(stream, self._timeouts.silence_s)
                assert isinstance(message, Outputs | Heartbeat)
                if isinstance(message, Outputs):
                    self._record_outputs(state, message)
                yield message

    def _record_outputs(self, state: _RequestState, message: Outputs) -> None:
        self._last_output_at = self._clock()
        for output in message.outputs:
            state.tokens.extend(output.tokens)
            if output.finish_reason:
                state.finished = True

    def _record_lost_target(self, state: _RequestState) -> None:
        """Prepare a request to fail over, or raise UnavailableError if it seems to be the cause."""
        self._last_output_at = -math.inf
        self._cool_down_target_of(state)
        state.refusable = False
        state.failures.record(len(state.tokens))
        if state.failures.is_poison:
            raise UnavailableError(
                f"{state.failures.total} target replicas failed while serving this request."
            )

    async def _place(self, state: _RequestState) -> tuple[TargetStream, Decision]:
        """Offer a request to Targets until one takes it, for `failover_timeout_s` at most."""
        limit_s = self._settings.failover_timeout_s
        state.placement_deadline = self._clock() + limit_s
        self.num_unassigned += 1
        try:
            while self._clock() < state.placement_deadline:
                with ExitStack() as cleanup:
                    match await self._offer(state, cleanup):
                        case stream, Acknowledgement(target, decision):
                            self._load.assign(state.request.id, target)
                            cleanup.pop_all()
                            return stream, decision
                        case _, Refusal(target, "full"):
                            self._record_full_target(state, target)
                            continue
                        case _, Refusal(target, "unfit"):
                            self._cool_downs.start(target, self._clock())
                            self._load.unassign(state.request.id)
                        case None:
                            self._cool_down_target_of(state)
                await asyncio.sleep(self._timeouts.retry_pause_s)
        finally:
            self.num_unassigned -= 1
        raise UnavailableError(f"No target replica took this request within {limit_s:g} s.")

    async def _offer(
        self, state: _RequestState, cleanup: ExitStack
    ) -> tuple[TargetStream, Acknowledgement | Refusal] | None:
        """Send a request to the best Target, and wait for its answer. `cleanup` takes the request back.

        Returns None after a failure that cannot be the request's fault.
        """
        try:
            stream = self._transport.send(self._build_message(state), partial(self._rank, state))
            cleanup.callback(stream.close)
            return stream, await self._receive_answer(state, stream)
        except (NotDeliveredError, TimeoutError):
            return None
        except TargetLostError:
            # Only a quarantined request is sure not to have run before its acknowledgement.
            if state.failures.quarantined:
                return None
            raise

    async def _receive_answer(self, state: _RequestState, stream: TargetStream) -> Acknowledgement | Refusal:
        """Wait for a Target to acknowledge or refuse a request, skipping its heartbeats."""
        time_left_s = state.placement_deadline - self._clock()
        message = await self._receive(stream, min(time_left_s, self._timeouts.acknowledgement_s))
        while isinstance(message, Heartbeat):
            # A live Target holds the request until its turn in quarantine, so that wait does not count.
            state.placement_deadline = self._clock() + self._settings.failover_timeout_s
            message = await self._receive(stream, self._timeouts.acknowledgement_s)
        assert isinstance(message, Acknowledgement | Refusal)
        return message

    async def _receive(self, stream: TargetStream, timeout_s: float) -> TargetMessage:
        async with self._deadlines.within(timeout_s):
            return await stream.receive()

    def _build_message(self, state: _RequestState) -> GenerateRequest:
        # A Target that was merely slow may still hold an earlier attempt, so each has its own id.
        attempt_id = f"{state.request.id}.{next(self._attempt_ids)}"
        return GenerateRequest(
            request=replace(state.request, id=attempt_id, resumed=tuple(state.tokens)),
            policy=self.policy,
            block_size=state.block_size,
            max_waiting=self._settings.max_waiting_requests if state.refusable else None,
            target_identity=self._resolved.target_identity,
            router=self._router,
            quarantined=state.failures.quarantined,
            messages_per_second=_MESSAGES_PER_SECOND / self._num_targets(),
        )

    def _record_full_target(self, state: _RequestState, target: str) -> None:
        """Note a refusal for a full queue, and raise OverloadedError unless another Target is worth a try."""
        refused_twice = target in state.full_targets
        state.full_targets.add(target)
        now = self._clock()
        others = [
            name
            for name in self._known_targets
            if name not in state.full_targets and not self._cool_downs.is_active(name, now)
        ]
        if refused_twice or not others or len(state.full_targets) >= _MAX_FULL_TARGETS:
            raise OverloadedError(_QUEUE_FULL)

    def _cool_down_target_of(self, state: _RequestState) -> None:
        """Take a request off the Target that it was sent to, if any, and rank that Target last for a time."""
        target = self._load.target_of(state.request.id)
        if target is not None:
            self._cool_downs.start(target, self._clock())
            self._load.unassign(state.request.id)

    def _rank(self, state: _RequestState, targets: Sequence[TargetInfo]) -> list[str]:
        """Order the Targets for a request, best first. The transport may call this on another thread."""
        names = [target.name for target in targets]
        self._known_targets = names
        extra_load = {target.name: self._extra_load(state, target) for target in targets}
        return self._load.rank(state.request.id, names, extra_load)

    def _extra_load(self, state: _RequestState, target: TargetInfo) -> float:
        """What counts against a Target, beside this Router's own requests on it."""
        if self._cool_downs.is_active(target.name, self._clock()):
            return math.inf
        if state.refusable and target.name in state.full_targets:
            return _FULL_PENALTY
        return sum(count for router, count in target.requests_by_router.items() if router != self._router)

    def _num_targets(self) -> int:
        return max(len(self._known_targets), 1)
