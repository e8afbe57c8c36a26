"""Keeps a running replica's drafter on the weights that it should have."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from leadout.config.settings import DrafterControl
from leadout.deployments.drafter_store import DrafterStore
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.weight_update import WeightUpdate
from leadout.learning.following import DrafterWeights, WeightChooser

POLL_PERIOD_S = 2.0

# Overwrites the drafter's weights between steps, or with None takes the drafter out of use.
Install = Callable[[WeightUpdate | None], Awaitable[None]]


class WeightState(NamedTuple):
    """What a replica says of its drafter's weights."""

    id: str | None  # None while they are being replaced, or if none could be loaded
    version: int | None
    faults: dict[str, str]  # why other weights could not be loaded, by their id


class WeightFollower:
    """Polls for the wanted weights, checks their files on another thread, and has them installed."""

    def __init__(self, resolved: ResolvedConfig, runner: ModelRunner, install: Install) -> None:
        """Start on the weights that the replica has loaded. `runner` is any on the drafter's device."""
        self._resolved = resolved
        self._runner = runner
        self._install = install
        self._chooser = WeightChooser(resolved)
        self._control = DrafterControl()
        deployed = DrafterWeights.deployed(resolved)
        was_left_unread = resolved.has_blank_drafter and deployed.source is not None
        self._weights = None if was_left_unread else deployed

    @property
    def state(self) -> WeightState:
        if self._weights is None:
            return WeightState(None, None, self._chooser.faults)
        return WeightState(self._weights.id, self._weights.version, self._chooser.faults)

    async def run(self, store: DrafterStore) -> None:
        """Follow the store and the disk for ever, if this drafter's weights can change at all."""
        while self._resolved.has_live_weights:
            # Without the cluster's head, the last control stands.
            with suppress(Exception):
                posted = await asyncio.to_thread(store.read_control)
                self._control = posted or self._control
            await self.follow(self._control)
            await asyncio.sleep(POLL_PERIOD_S)

    async def follow(self, control: DrafterControl) -> None:
        """Move to the most wanted weights that can be loaded. No failure here reaches a request."""
        while True:
            try:
                wanted = await asyncio.to_thread(self._chooser.choose, control)
            except OSError as error:
                self._chooser.report_once(f"The drafter's versions cannot be listed: {error}")
                return
            if wanted is None or wanted == self._weights:  # None once all have lately failed
                return
            try:
                update = await asyncio.to_thread(self._open, wanted)
                self._weights = None
                await self._install(update)
            except Exception as error:
                self._chooser.note_failure(wanted, error)
            else:
                self._weights = wanted
                return

    def _open(self, weights: DrafterWeights) -> WeightUpdate | None:
        """Check the files, which also brings them into memory before any step has to wait for them."""
        checkpoint = weights.checkpoint(self._resolved)
        if checkpoint is None:
            return None
        weights.verify()
        runner = self._runner
        return WeightUpdate(
            checkpoint, runner.loaded.kernels, runner.stream, self._resolved.rounds_activations
        )
