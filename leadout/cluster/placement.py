"""Which share of a GPU each replica asks Ray for. Ray then shows it that card alone."""

from dataclasses import replace
from typing import NamedTuple

from leadout.engine.settings import EngineSettings
from leadout.errors import StartupError

# Over a half, so that two targets never share a card; and small, so that drafters never crowd one out.
_SHARING_TARGET, _SHARING_DRAFTER = 0.6, 0.1


class Shares(NamedTuple):
    target: float
    drafter: float


def place(settings: EngineSettings, gpus: float, targets: int = 1, drafters: int = 1) -> EngineSettings:
    """Settles `placement: auto`: a drafter gets a card of its own if every replica can have one."""
    speculative = settings.speculative_config
    if speculative is None or not speculative.in_own_actor or speculative.placement != "auto":
        return settings
    spare = gpus >= targets + drafters
    return replace(
        settings, speculative_config=replace(speculative, placement="dedicated" if spare else "shared")
    )


def gpu_shares(settings: EngineSettings, gpus: float) -> Shares:
    """`settings` have been placed. A cluster with no GPU runs everything on its CPUs."""
    if not gpus:
        return Shares(0, 0)
    if settings.speculative_config is None or not settings.has_drafter_actor:
        return Shares(1, 0)
    if settings.speculative_config.placement == "dedicated":
        return Shares(1, 1)
    return Shares(_SHARING_TARGET, _SHARING_DRAFTER)


def require_gpus(shares: Shares, gpus: float, targets: int, drafters: int) -> None:
    """Serve would wait for the missing cards for ever."""
    needed = targets + (drafters if shares.drafter == 1 else 0)
    if gpus and needed > gpus:
        advice = "Lower the replica counts" + (", or set placement: shared" if shares.drafter == 1 else "")
        raise StartupError(f"The replicas need {needed} GPUs, and there are {gpus:g}. {advice}.")
