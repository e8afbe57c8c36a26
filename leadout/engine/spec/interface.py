"""What the engine asks of a drafter, whether it is in this process or in another."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from leadout.engine.kv_cache.pages import Context
from leadout.engine.request import LogitsOptions, Sampling
from leadout.policy.allocation import StopThresholds
from leadout.policy.costs import CostCurve


class Features(NamedTuple):
    """What the target made of a stretch of tokens. It ends just before the last of its ask's."""

    start: int  # among the ask's tokens
    rows: Tensor
    context: Context | None = None  # the target's own, for a drafter in its process


class Ask(NamedTuple):
    request_id: str
    tokens: list[int]  # all of them so far; between asks they only grow
    sampling: Sampling
    salt: str
    block_size: int  # with 0, it only reads
    patience: StopThresholds | None = None  # without it, the drafter never stops early
    offset: int = 0  # the target's position for the first of `tokens`, which decides the noise
    logits_options: LogitsOptions | None = None  # a drafter that applies it too is right more often
    features: Features | None = None  # for a drafter that reads them


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    confidences: Sequence[float] = ()  # from 0 to 1; the planner learns what they are worth


class Drafter(Protocol):
    """Its state is only a cache: it may forget any request, and go on from the next ask."""

    @property
    def costs(self) -> CostCurve:
        """Of making one more guess, by the number of tokens in that pass. The drafter keeps it current."""

    def propose(self, asks: Sequence[Ask]) -> list[Draft]:
        """Up to `block_size` guesses for each. Fewer, or none, is always allowed."""

    def release(self, request_id: str) -> None: ...
