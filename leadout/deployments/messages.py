"""The messages between a Router and a Target.

A Target answers a `GenerateRequest` with a `Refusal`, or with an `Acknowledgement` and then `Outputs` until
the reply ends. It sends a `Heartbeat` whenever it has had nothing else to send for a while.
"""

from dataclasses import dataclass
from typing import Literal

from leadout.api.backend import Heartbeat, Outputs
from leadout.engine.request import Request
from leadout.policy.admission import Decision, Policy

# "full": the Target's queue is at its limit.
# "unfit": it serves another model, its context is too short, or its engine has hung.
RefusalReason = Literal["full", "unfit"]


@dataclass(frozen=True)
class GenerateRequest:
    """One request, with what a Target needs to admit it.

    The Target applies the Router's policy and queue limit, because only it knows what all Routers sent it.
    """

    request: Request
    policy: Policy
    block_size: int | None  # the client's own choice, if it made one
    max_waiting: int | None  # None if the request must not be refused for a full queue
    target_identity: object  # the model that the Router serves. In a rolling restart, a Target's may differ
    router: str
    quarantined: bool  # it may be what crashed its earlier Targets
    messages_per_second: float  # what this Router can take from this Target, over all its requests


@dataclass(frozen=True)
class Acknowledgement:
    """The Target has admitted the request."""

    target: str
    decision: Decision


@dataclass(frozen=True)
class Refusal:
    """The Target will not run the request. Nothing follows this."""

    target: str
    reason: RefusalReason


TargetMessage = Acknowledgement | Refusal | Outputs | Heartbeat
