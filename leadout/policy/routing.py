"""Which target a request goes to, and how many it may lose before it is given up."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

_SHORTEST_PREFIX = 16
_MOST_PREFIXES = 100_000
_MOST_STRIKES, _MOST_LOSSES = 3, 5


class LoadTable:
    """Where this Router's requests are, and where recent prefixes went. Safe to share between threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._prefixes: dict[str, list[int]] = {}  # of each open request
        self._homes: dict[str, str] = {}
        self._depths: Counter[str] = Counter()
        self._prefix_homes: OrderedDict[int, str] = OrderedDict()

    @contextmanager
    def open(self, request_id: str, prompt: Sequence[int], salt: str) -> Iterator[None]:
        self._prefixes[request_id] = _prefixes_of(prompt, salt)
        try:
            yield
        finally:
            with self._lock:
                del self._prefixes[request_id]
                self._move(request_id, None)

    def __len__(self) -> int:
        return len(self._prefixes)

    def home(self, request_id: str) -> str | None:
        return self._homes.get(request_id)

    def rank(
        self, request_id: str, targets: Iterable[str], handicaps: Mapping[str, float] | None = None
    ) -> list[str]:
        """Best first: the shortest queue, and among equals the longest cached prefix.

        An open request counts against the best at once, so that a burst spreads evenly.
        A target's handicap is added to its queue: other Routers' requests, or infinity after a failure.
        """
        extra = handicaps or {}
        with self._lock:
            self._move(request_id, None)
            prefixes = self._prefixes.get(request_id, [])
            matches = {self._prefix_homes.get(prefix): length for length, prefix in enumerate(prefixes, 1)}
            ranked = sorted(
                targets, key=lambda each: (self._depths[each] + extra.get(each, 0), -matches.get(each, 0))
            )
            if request_id in self._prefixes:
                self._move(request_id, ranked[0])
            return ranked

    def unsettle(self, request_id: str) -> None:
        with self._lock:
            self._move(request_id, None)

    def settle(self, request_id: str, target: str) -> None:
        """Records where a request really went."""
        with self._lock:
            if self._homes.get(request_id) != target:
                self._move(request_id, target)
            for prefix in self._prefixes[request_id]:
                self._prefix_homes[prefix] = target
                self._prefix_homes.move_to_end(prefix)
            while len(self._prefix_homes) > _MOST_PREFIXES:
                self._prefix_homes.popitem(last=False)

    def _move(self, request_id: str, target: str | None) -> None:
        if (old := self._homes.pop(request_id, None)) is not None:
            self._depths[old] -= 1
            if not self._depths[old]:
                del self._depths[old]
        if target is not None:
            self._homes[request_id] = target
            self._depths[target] += 1


@dataclass
class Losses:
    """When a request that keeps losing its target is taken to be the cause."""

    total: int = 0
    _strikes: int = 0  # losses in a row at the same point of the reply
    _reached: int = 0

    def note(self, tokens: int) -> None:
        """A target was lost, with the reply this long."""
        self.total += 1
        self._strikes = self._strikes + 1 if tokens == self._reached else 1
        self._reached = tokens

    @property
    def suspect(self) -> bool:
        """Suspects start one at a time, or a culprit would take the others with it at each try."""
        return self.total >= _MOST_STRIKES - 1

    @property
    def guilty(self) -> bool:
        return self._strikes >= _MOST_STRIKES or self.total >= _MOST_LOSSES


def _prefixes_of(prompt: Sequence[int], salt: str) -> list[int]:
    """Hashes of its first 16, 32, 64... tokens."""
    lengths = (
        _SHORTEST_PREFIX << doubling for doubling in range((len(prompt) // _SHORTEST_PREFIX).bit_length())
    )
    return [hash((salt, *prompt[:length])) for length in lengths]
