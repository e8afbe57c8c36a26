"""The messages on the link between a Target and the Trainer."""

from dataclasses import dataclass

import numpy as np

from leadout.learning.collector import ServedReply
from leadout.policy.payoff import ServiceCounts


@dataclass(frozen=True)
class Activity:
    """From a Target, when a link opens and whenever it changes: whether it has any request."""

    node: str
    is_busy: bool


@dataclass(frozen=True)
class HiddenStates:
    """From a Target: more of the next reply's hidden states. They go in parts, so as to stall no stream."""

    pieces: list[np.ndarray]


@dataclass(frozen=True)
class ReplyEnd:
    """From a Target: the reply whose hidden states have just been sent. The next waits for `ReplyTaken`."""

    reply: ServedReply


@dataclass(frozen=True)
class ServiceReport:
    """From a Target: what a version of the drafter has done since the last report, and what a step costs."""

    version: int
    counts: ServiceCounts
    step_seconds: list[float]  # of one stream, at each block size from 0


@dataclass(frozen=True)
class WantsReplies:
    """From the Trainer, when a link opens and whenever it changes: whether to collect replies for it."""

    is_wanted: bool


@dataclass(frozen=True)
class ReplyTaken:
    """From the Trainer: it is ready for another reply."""


TargetMessage = Activity | HiddenStates | ReplyEnd | ServiceReport
TrainerMessage = WantsReplies | ReplyTaken
