"""The messages on the link between a Router and a Target, which carries all their requests.

A Target answers a `GenerateRequest` with a `Refusal`, or with an `Acknowledgement` and then outputs until the
reply ends. When the link closes, the Target aborts all of that Router's requests.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from leadout.engine.request import EngineOutput, Request
from leadout.policy.admission import Decision, Policy
from leadout.policy.routing import QueueLoad

# A Router with more than this to read is behind. Reading that many takes it a few tens of milliseconds.
MAX_UNREAD_OUTPUTS = 1024

# "full": the Target's queue is at its limit, and the client has its share of it.
# "unfit": it serves another model, its context is too short, its engine has hung, or it is draining.
RefusalReason = Literal["full", "unfit"]


@dataclass(frozen=True)
class GenerateRequest:
    """From a Router: one request, with what a Target needs to admit it.

    The Target applies the Router's policy and queue limit, because only it knows what all Routers sent it.
    """

    request: Request
    policy: Policy
    block_size: int | None  # the client's own choice, if it made one
    max_waiting: int | None  # None if the request must not be refused for a full queue
    target_identity: object  # the model that the Router serves. In a rolling restart, a Target's may differ
    quarantined: bool  # it may be what crashed its earlier Targets
    prefixes: Sequence[int]  # the prompt's `prefix_hashes`, for the other Routers
    num_to_prefill: int  # as the Router expects, given what this Target has cached


@dataclass(frozen=True)
class AbortRequest:
    """From a Router: stop this request, if it has not ended."""

    request_id: str


@dataclass(frozen=True)
class OutputsRead:
    """From a Router: it has worked through this many more engine outputs."""

    count: int


@dataclass(frozen=True)
class Acknowledgement:
    """From a Target: it has admitted the request."""

    request_id: str
    decision: Decision


@dataclass(frozen=True)
class Refusal:
    """From a Target: it will not run the request."""

    request_id: str
    reason: RefusalReason


@dataclass(frozen=True)
class Deferral:
    """From a Target: a quarantined request must wait for its turn. Its acknowledgement comes then."""

    request_id: str


@dataclass(frozen=True)
class StepOutputs:
    """From a Target: what one step gave this Router's requests, by their ids."""

    outputs: dict[str, EngineOutput]


@dataclass(frozen=True)
class TargetState:
    """From a Target, when a link opens and whenever it changes: what a Router cannot count itself."""

    load_of_other_routers: QueueLoad
    cache_tokens: int  # the most that its prefix cache can hold
    hung: bool


@dataclass(frozen=True)
class PrefixesCached:
    """From a Target: it has admitted another Router's prompt with these `prefix_hashes`."""

    prefixes: Sequence[int]


RouterMessage = GenerateRequest | AbortRequest | OutputsRead
Answer = Acknowledgement | Refusal | Deferral
TargetMessage = Answer | StepOutputs | TargetState | PrefixesCached
