"""The transport to the Targets over Ray Serve."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import Context
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import RunningReplica

from leadout.deployments.messages import GenerateRequest, TargetMessage
from leadout.deployments.replica_choice import Ranking
from leadout.deployments.router.transport import (
    NotDeliveredError,
    RankTargets,
    TargetInfo,
    TargetLostError,
    TargetStream,
)


class ServeTransport:
    """Sends each request as a streaming call to `Target.generate`."""

    def __init__(self, targets: DeploymentHandle) -> None:
        self._handle = targets.options(method_name="generate", stream=True)

    def send(self, message: GenerateRequest, rank: RankTargets) -> TargetStream:
        def rank_replicas(replicas: Sequence[RunningReplica]) -> list[RunningReplica]:
            by_name = {replica.replica_id.unique_id: replica for replica in replicas}
            targets = [TargetInfo(name, replica.routing_stats) for name, replica in by_name.items()]
            return [by_name[name] for name in rank(targets)]

        # In the HTTP request's context, all its choices would share the id that Serve routes a call by.
        empty_context = Context()
        with _translate_errors():
            response = empty_context.run(self._handle.remote, message, ranking=Ranking(rank_replicas))
        return _ServeStream(response)


class _ServeStream:
    def __init__(self, response: Any) -> None:
        self._response = response

    async def receive(self) -> TargetMessage:
        with _translate_errors():
            return await anext(self._response)

    def close(self) -> None:
        self._response.cancel()


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise Ray's errors as the transport's own."""
    try:
        yield
    except RayServeException as error:
        raise NotDeliveredError from error
    except (RayError, StopAsyncIteration) as error:
        raise TargetLostError from error
