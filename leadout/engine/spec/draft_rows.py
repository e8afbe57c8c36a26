"""The input batch's rows in a Drafter actor, whose sequences may outnumber them."""

from collections import OrderedDict

from leadout.engine.sequence import Sequence


class DraftRows:
    """Lends rows to sequences. When none is free, the least recently used sequence loses its own."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: OrderedDict[Sequence, None] = OrderedDict()  # least recently used first
        self._free = list(range(size))

    def assign(self, sequence: Sequence) -> None:
        """Give a sequence a row, unless it has one. A new row is not `is_uploaded`."""
        if sequence not in self._holders:
            if not self._free:
                self.free(next(iter(self._holders)))
            sequence.row = self._free.pop()
            self._holders[sequence] = None
        self._holders.move_to_end(sequence)

    def free(self, sequence: Sequence) -> None:
        """Take back a sequence's row, if it has one."""
        if sequence not in self._holders:
            return
        del self._holders[sequence]
        self._free.append(sequence.row)
        sequence.is_uploaded = False
        if sequence.draft.cache:
            sequence.draft.cache.mark_not_uploaded()
