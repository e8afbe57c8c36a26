"""Calls a method on every replica of a deployment, without waiting long for any."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import DeploymentUnavailableError, RayServeException
from ray.serve.handle import DeploymentHandle


@dataclass
class BroadcastResult:
    """The answers of a deployment's replicas. A dead or draining replica gives none."""

    answers: list[Any] = field(default_factory=list)
    timed_out: bool = False  # some replica did not answer in time, and may well be alive


async def broadcast(
    deployment: DeploymentHandle | None,
    method: str,
    timeout_s: float,
    stop_at: Callable[[Any], bool] | None = None,
) -> BroadcastResult:
    """Call `method` on every replica. The first answer that satisfies `stop_at` is returned alone."""
    if deployment is None:
        return BroadcastResult()
    try:
        # Serve's public call gives all the answers or none, so one stalled replica would hide the rest.
        async with asyncio.timeout(timeout_s):
            calls = await deployment.broadcast(method)._fetch_replica_results_async()
    except DeploymentUnavailableError:
        return BroadcastResult()
    except TimeoutError:
        return BroadcastResult(timed_out=True)

    tasks = [asyncio.create_task(_wait_for_replica(call, timeout_s)) for call in calls]
    for next_done in asyncio.as_completed(tasks):
        result = await next_done
        if stop_at is not None and any(map(stop_at, result.answers)):
            return result

    combined = BroadcastResult()
    for task in tasks:
        combined.answers.extend(task.result().answers)
        combined.timed_out |= task.result().timed_out
    return combined


async def _wait_for_replica(call: Any, timeout_s: float) -> BroadcastResult:
    try:
        async with asyncio.timeout(timeout_s):
            return BroadcastResult([await call.get_async()])
    except TimeoutError:
        return BroadcastResult(timed_out=True)
    except (RayError, RayServeException):
        return BroadcastResult()
