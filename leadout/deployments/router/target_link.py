"""A Router's end of its link to one Target."""

import asyncio
from collections import deque

from leadout.deployments.link import Link
from leadout.deployments.messages import (
    MAX_UNREAD_OUTPUTS,
    AbortRequest,
    Answer,
    GenerateRequest,
    OutputsRead,
    PrefixesCached,
    Refusal,
    StepOutputs,
    TargetMessage,
    TargetState,
)
from leadout.deployments.timeouts import Timeouts
from leadout.engine.request import EngineOutput
from leadout.policy.routing import PrefixIndex, QueueLoad

_OUTPUTS_PER_RECEIPT = MAX_UNREAD_OUTPUTS // 8


class NotDeliveredError(Exception):
    """The Target could not be reached, so the request cannot be what caused the failure."""


class TargetLostError(Exception):
    """The Target died, fell silent or gave up before the reply was complete."""


class RequestStream:
    """What one Target has sent for one request, until its task reads it."""

    def __init__(self, link: "TargetLink", request_id: str, num_to_prefill: int) -> None:
        self.link = link
        self.request_id = request_id
        self.num_to_prefill = num_to_prefill  # 0 from its first output on
        self.was_answered = False
        self._answers: deque[Answer] = deque()
        self._outputs: list[EngineOutput] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    async def next_answer(self) -> Answer:
        """Wait for the Target to acknowledge, refuse or defer the request."""
        while not self._answers:
            await self._wait()
        return self._answers.popleft()

    async def next_outputs(self) -> list[EngineOutput]:
        """Wait for an output, and return all that have come, so a Router that lags sends fewer chunks."""
        while not self._outputs:
            await self._wait()
        outputs = self._outputs
        self._outputs = []
        return outputs

    def close(self) -> None:
        """Abort the request, unless it has ended."""
        self.link.abort(self.request_id)

    def put_answer(self, answer: Answer) -> None:
        self.was_answered = True
        self._answers.append(answer)
        self._changed.set()

    def put_output(self, output: EngineOutput) -> None:
        self._outputs.append(output)
        self._changed.set()

    def fail(self, error: Exception) -> None:
        """Make the reader raise `error`, once it has read all that came before."""
        self._error = error
        self._changed.set()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()


class TargetLink(Link):
    """Carries a Router's requests to one Target, and follows that Target's load and cached prefixes."""

    def __init__(self, name: str, key: bytes, timeouts: Timeouts, now: float) -> None:
        super().__init__(key, timeouts, is_client=True)
        self.name = name
        self.created_at = now
        self.prefixes = PrefixIndex()
        self._streams: dict[str, RequestStream] = {}
        self._num_to_prefill = 0  # over those streams
        self._num_read = 0  # outputs that the Target has not been told of
        self._state: TargetState | None = None

    @property
    def load(self) -> QueueLoad:
        """The Target's load: this Router's own as it is now, and the others' as last reported."""
        others = self._state.load_of_other_routers if self._state else QueueLoad()
        return QueueLoad(others.depth + len(self._streams), others.num_to_prefill + self._num_to_prefill)

    @property
    def is_working(self) -> bool:
        """Whether the Target is connected, and its engine has not hung."""
        return not self.is_closed and self._state is not None and not self._state.hung

    def submit(self, message: GenerateRequest) -> RequestStream:
        """Send a request, which counts against this Target at once, so that a burst spreads evenly."""
        stream = RequestStream(self, message.request.id, message.num_to_prefill)
        self._streams[stream.request_id] = stream
        self._num_to_prefill += stream.num_to_prefill
        self.send(message)
        return stream

    def abort(self, request_id: str) -> None:
        """Take a request back, unless it has ended."""
        if request_id in self._streams:
            self._forget(request_id)
            self.send(AbortRequest(request_id))

    def message_received(self, message: TargetMessage) -> None:
        match message:
            case StepOutputs(outputs):
                for request_id, output in outputs.items():
                    self._output_received(request_id, output)
                self._note_outputs_read(len(outputs))
            case TargetState():
                self._state = message
                self.prefixes.resize(message.cache_tokens)
            case PrefixesCached(prefixes):
                self.prefixes.record(prefixes)
            case _:
                self._answer_received(message)

    def closed(self) -> None:
        for request_id in list(self._streams):
            stream = self._forget(request_id)
            # A Target that was silent already cannot have been stopped by a request that it never answered.
            went_unread = self.silent_s > self._timeouts.silence_s and not stream.was_answered
            if went_unread or not self.is_authenticated:
                stream.fail(NotDeliveredError())
            else:
                stream.fail(TargetLostError())

    def _answer_received(self, answer: Answer) -> None:
        stream = self._streams.get(answer.request_id)
        if stream is None:  # it was aborted while this was on its way
            return
        stream.put_answer(answer)
        if isinstance(answer, Refusal):
            self._forget(answer.request_id)

    def _output_received(self, request_id: str, output: EngineOutput) -> None:
        stream = self._streams.get(request_id)
        if stream is None:
            return
        self._num_to_prefill -= stream.num_to_prefill
        stream.num_to_prefill = 0
        stream.put_output(output)
        if output.finish_reason:
            self._forget(request_id)

    def _note_outputs_read(self, count: int) -> None:
        """Tell the Target now and then. The frame leaves after the requests' tasks have had their turn."""
        self._num_read += count
        if self._num_read >= _OUTPUTS_PER_RECEIPT:
            self.send(OutputsRead(self._num_read))
            self._num_read = 0

    def _forget(self, request_id: str) -> RequestStream:
        stream = self._streams.pop(request_id)
        self._num_to_prefill -= stream.num_to_prefill
        return stream
