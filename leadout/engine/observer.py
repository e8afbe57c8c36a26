"""The interface through which training gets the target's hidden states out of the engine."""

from abc import ABC, abstractmethod

from torch import Tensor

from leadout.engine.sequence import Sequence
from leadout.engine.step_plan import ScheduledSequence


class HiddenStateObserver(ABC):
    """Is given the hidden states of the tokens that the target computes and keeps, for chosen sequences."""

    def note_added(self, sequence: Sequence) -> None:
        """Take note of a new sequence."""
        return

    def wants(self, scheduled: ScheduledSequence) -> bool:
        """Whether to download a sequence's hidden states from the step that is being launched."""
        return True

    @abstractmethod
    def observe(self, sequence: Sequence, start: int, hidden_states: Tensor) -> None:
        """Take the hidden states from position `start` on: float32 [tokens, layers * hidden size].

        After a preemption, positions may come again. Those that the prefix cache supplies never come.
        """

    def note_ended(self, sequence: Sequence) -> None:
        """Take note that a sequence has finished, or was cancelled."""
        return
