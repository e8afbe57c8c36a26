"""Starts a replica on the very files that its model was deployed with, and waits out passing faults.

Serve gives up on a deployment after two failed starts, and KubeRay never submits it again. So a replica whose
files are out of reach, or are not the right ones, stays in its constructor, says why, and tries again.
"""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ray import serve

from leadout.cluster.resolved_config_store import ReplicaModels
from leadout.deployments.drafter_store import DrafterStore
from leadout.deployments.start_faults import StartFaults
from leadout.engine.fingerprint import Part
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import StartupError
from leadout.learning.following import DrafterWeights

_FIRST_PAUSE_S = 1.0
_LONGEST_PAUSE_S = 15.0


def retry_pauses() -> Iterator[float]:
    """Yield the seconds to wait after each failed attempt, without end."""
    pause_s = _FIRST_PAUSE_S
    while True:
        yield pause_s
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def starting_on_deployed_files(replica_class: type) -> type:
    """Subclass a replica whose first argument is the resolved config, to make it wait for its files."""

    class Replica(replica_class):
        # Serve awaits a constructor that is a coroutine.
        async def __init__(self, models: ReplicaModels, *args: Any) -> None:  # type: ignore[misc]
            resolved, needed_parts = await wait_for_files(models.resolved_config(), models.parts)
            with resolved.unchanged_files(needed_parts):
                super().__init__(resolved, *args)

    Replica.__name__ = replica_class.__name__
    return Replica


async def wait_for_files(
    resolved: ResolvedConfig, parts: Sequence[Part]
) -> tuple[ResolvedConfig, Sequence[Part]]:
    """Wait until these parts of the models' files are on this node, and are the ones that were deployed.

    Returns what to load, and the parts that it reads, as `_without_replaced_drafter` does.
    """
    context = serve.get_replica_context()
    faults = StartFaults(context.app_name)
    last_cause = None
    for pause_s in retry_pauses():
        try:
            # On a thread, so that Serve can still stop this replica.
            to_load = await asyncio.to_thread(_without_replaced_drafter, resolved, parts, context.app_name)
            await asyncio.to_thread(_fetch_and_check, *to_load)
            break
        except StartupError as error:
            cause = str(error)
        if cause != last_cause:
            # Our logging is not set up yet, and Serve has redirected sys.stderr to a file.
            print(f"A {context.deployment} waits to start: {cause}", file=sys.__stderr__, flush=True)
            last_cause = cause
        await asyncio.to_thread(faults.report, context.deployment, context.replica_id.unique_id, cause)
        await asyncio.sleep(pause_s)
    await asyncio.to_thread(faults.clear, context.deployment)
    return to_load


def _without_replaced_drafter(
    resolved: ResolvedConfig, parts: Sequence[Part], application: str
) -> tuple[ResolvedConfig, Sequence[Part]]:
    """Leave the drafter blank if `leadout apply` has replaced its weights, since its files may have gone.

    The replica then takes the new weights as a running one does.
    """
    if "drafter" not in parts or resolved.drafter is None or not resolved.has_live_weights:
        return resolved, parts
    control = DrafterStore(application).read_control()
    if control is None or DrafterWeights.deployed(resolved).replacement(control) is None:
        return resolved, parts
    return replace(resolved, drafter=resolved.drafter.blank()), [part for part in parts if part != "drafter"]


def _fetch_and_check(resolved: ResolvedConfig, parts: Sequence[Part]) -> None:
    """Download what a hub model still lacks, and compare a local model's files with the deployed ones."""
    resolved.target.source.folder()
    for checkpoint in resolved.checkpoints_to_fetch:
        part = "weights" if checkpoint is resolved.target else "drafter"
        if part in parts:
            checkpoint.source.weight_files(checkpoint.weights_mapper.selects)
    resolved.require_files(parts)
