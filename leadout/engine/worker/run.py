"""Which of a sequence's tokens a pass takes, in terms that hold whatever the step in flight accepts."""

from typing import NamedTuple

from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.sequence import Sequence


class Run(NamedTuple):
    """Consecutive tokens of one sequence, for one pass of one model.

    If the sequence has n tokens when the pass runs, they go from min(max_start, n + start_offset) up to
    min(max_end, n + end_offset). Any from n on are its draft tokens. `kernels/step.py` resolves this.
    """

    sequence: Sequence
    cache: SequenceCache  # the model's own for this sequence
    max_start: int
    start_offset: int
    max_end: int
    end_offset: int
    num_samples: int  # taken after its last tokens
    position_offset: int = 0  # token i is at position i - position_offset of `cache`

    @classmethod
    def of_chunk(
        cls,
        sequence: Sequence,
        cache: SequenceCache,
        start: int,
        end: int,
        num_samples: int = 0,
        position_offset: int = 0,
    ) -> "Run":
        """Return the run of a prefill chunk: the tokens from `start` up to `end`, which the host has seen."""
        return cls(sequence, cache, start, -1, end, 0, num_samples, position_offset)

    @classmethod
    def of_newest(
        cls,
        sequence: Sequence,
        cache: SequenceCache,
        offsets: range,
        limit: int,
        num_samples: int,
        position_offset: int = 0,
        max_start: int | None = None,
    ) -> "Run":
        """Return the run of the tokens at `offsets` from the sequence's end, stopping short of index `limit`.

        The newest token is at offset -1, and the first draft token at 0.

        With a `max_start`, the run begins there if that is earlier, so that a drafter can catch up.
        """
        max_length = len(sequence.tokens) + sequence.num_in_flight
        if max_start is None:
            max_start = max_length + offsets.start
        max_end = min(max_length + offsets.stop, limit)
        return cls(
            sequence, cache, max_start, offsets.start, max_end, offsets.stop, num_samples, position_offset
        )

    @property
    def max_tokens(self) -> int:
        """The most tokens that it can turn out to have. It is exact if the sequence has no step in flight."""
        from_max_start = self.max_end - self.max_start
        min_start = len(self.sequence.tokens) + self.start_offset
        from_offset = min(self.end_offset - self.start_offset, self.max_end - min_start)
        return max(from_max_start, from_offset, 0)
