"""What passes between a Router and a Target.

`Target.generate` takes a Handover, and streams a Receipt and then lists of steps. While a suspect waits
for its turn, the Receipt is preceded by None every few seconds.
"""

from typing import Literal, NamedTuple

from leadout.engine.request import Request
from leadout.loader.hub import Source
from leadout.policy.admission import Decision, Policy

HEARTBEAT_S = 10.0  # a Target with no steps for a request sends an empty list this often

Refusal = Literal["full", "unfit"]


class GenerateRequest(NamedTuple):
    """The Router's policy travels with the request, since only the Target knows what all Routers sent it."""

    request: Request
    policy: Policy
    block_size: int | None  # the request's own
    most_waiting: int | None  # None for a request that was admitted before
    model: tuple[Source, object]  # and its precision: in a rolling restart, a Target may have another config
    router: str
    suspect: bool  # it may be what killed its earlier targets
    rate: float  # the items a second that this Router can take from this Target, over all its requests


class Acknowledgement(NamedTuple):
    target: str
    outcome: Decision | Refusal
