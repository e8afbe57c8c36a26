"""Decides which weights a replica's drafter should have: the config's, a learnt version, or applied ones."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from leadout.config.settings import DrafterControl
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings
from leadout.engine.fingerprint import file_digest
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.learning.versions import DamagedVersionError, VersionStore
from leadout.loader.hub import Source

logger = logging.getLogger(__name__)

_RETRY_S = 30.0  # for weights that could not be loaded, as a shared disk may only have been slow


class DrafterWeights(NamedTuple):
    """One set of weights that a running drafter can take."""

    version: int  # of a learnt drafter, and otherwise 0
    source: Source | None  # None for the blank that a drafter is grown from
    digests: dict[str, str]  # the SHA-256 of each local file, by its path

    @classmethod
    def deployed(cls, resolved: ResolvedConfig) -> "DrafterWeights":
        """The weights that the application was built on."""
        speculative = resolved.settings.speculative_config
        source = resolved.drafter.source if resolved.drafter and speculative and speculative.model else None
        return cls(0, source, (resolved.fingerprint or {}).get("drafter", {}))

    def replacement(self, control: DrafterControl) -> "DrafterWeights | None":
        """The weights that `leadout apply` has put in the place of these, if any."""
        applied = control.applied_weights
        if applied is None or applied.replaces != self.id:
            return None
        return DrafterWeights(0, Source(applied.model, applied.commit), applied.digests)

    @property
    def id(self) -> str:
        """A short name that is equal on all replicas with these weights."""
        location = (self.source.name, self.source.commit) if self.source else None
        return hashlib.sha256(json.dumps([location, self.digests], sort_keys=True).encode()).hexdigest()[:16]

    def checkpoint(self, resolved: ResolvedConfig) -> Checkpoint | None:
        """The checkpoint to read them from, or None for the blank."""
        assert resolved.drafter is not None
        return resolved.drafter.with_source(self.source) if self.source else None

    def verify(self) -> None:
        """Raise a LeadoutError unless the files are the ones that were meant."""
        for path, digest in self.digests.items():
            if file_digest(Path(path)) != digest:
                raise LeadoutError(f"{path} is damaged, or has changed.")


class WeightChooser:
    """Chooses one replica's weights, and remembers those that it could not load."""

    def __init__(self, resolved: ResolvedConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self._deployed = DrafterWeights.deployed(resolved)
        self._versions = VersionStore(resolved) if resolved.settings.learn else None
        self._clock = clock
        self._control = DrafterControl()
        self._retry_at: dict[str, float] = {}  # by the weights' id
        self._reported: set[str] = set()
        self.faults: dict[str, str] = {}  # why weights could not be loaded, by their id

    def choose(self, control: DrafterControl) -> DrafterWeights | None:
        """Return the most wanted weights that have not lately failed to load, if there are any."""
        if control != self._control:  # the operator may have mended the files, and be trying again
            self._control = control
            self._retry_at.clear()
            self.faults = {}
        for weights in self._in_order_of_preference(control):
            if self._clock() >= self._retry_at.get(weights.id, 0.0):
                return weights
        return None

    def note_failure(self, weights: DrafterWeights, error: Exception) -> None:
        """Pass over some weights for a while. Their failure is logged once."""
        self._retry_at[weights.id] = self._clock() + _RETRY_S
        self.faults[weights.id] = str(error)
        self.report_once(f"The drafter cannot take its new weights, and serving goes on: {error}")

    def report_once(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            logger.warning("%s", message)

    def _in_order_of_preference(self, control: DrafterControl) -> Iterator[DrafterWeights]:
        if self._versions:
            yield from self._learnt(self._versions, control.learning.pin)
        yield self._deployed.replacement(control) or self._deployed

    def _learnt(self, versions: VersionStore, pin: int | None) -> Iterator[DrafterWeights]:
        """The versions on disk, the newest first. A pin that names none of them is ignored."""
        numbers = versions.numbers()
        if pin == 0 or pin in numbers:
            numbers = [number for number in numbers if number <= pin]
        for number in reversed(numbers):
            try:
                version = versions.read(number)
            except DamagedVersionError:  # which the Trainer reports
                continue
            digests = {str(version.folder / name): digest for name, digest in version.digests.items()}
            yield DrafterWeights(number, Source(str(version.folder)), digests)


def with_current_version(settings: EngineSettings) -> EngineSettings:
    """Replace a drafter that learns with the newest version that it has on this machine."""
    speculative = settings.speculative_config
    if speculative is None or speculative.learn is None:
        return settings
    chooser = WeightChooser(ResolvedConfig.resolve(settings).with_fingerprint())
    weights = chooser.choose(DrafterControl())
    if weights is None or weights.source is None:
        return replace(settings, speculative_config=None)
    current = replace(speculative, model=weights.source.name, revision=weights.source.commit, learn=None)
    return replace(settings, speculative_config=current)
