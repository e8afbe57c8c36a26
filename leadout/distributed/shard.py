"""The slice of a tensor dimension that one tensor-parallel rank holds."""

from typing import NamedTuple


class Shard(NamedTuple):
    """The indices `start:stop` of a dimension whose full length is `total`."""

    total: int
    start: int
    stop: int

    @classmethod
    def whole(cls, total: int) -> "Shard":
        """All of a dimension, for one that is replicated on every rank."""
        return cls(total, 0, total)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def indices(self) -> slice:
        return slice(self.start, self.stop)

    def times(self, width: int) -> "Shard":
        """The same shard with each index widened to `width`, as from heads to a projection's rows."""
        return Shard(self.total * width, self.start * width, self.stop * width)
