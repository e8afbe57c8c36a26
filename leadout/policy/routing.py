"""Which target a request goes to, and how many targets it may lose before it is given up."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

_MIN_PREFIX_TOKENS = 16
_MAX_PREFIXES = 100_000
_FAILURES_BEFORE_QUARANTINE = 2
_MAX_FAILURES_AT_ONE_TOKEN = 3
_MAX_FAILURES = 5


class LoadTable:
    """Which target has each of one Router's requests, and which got each recent prompt prefix.

    It is safe to share between threads.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._prefixes_by_request: dict[str, list[int]] = {}
        self._target_by_request: dict[str, str] = {}
        self._depth_by_target: Counter[str] = Counter()
        self._target_by_prefix: OrderedDict[int, str] = OrderedDict()  # least recently used first

    @contextmanager
    def open(self, request_id: str, prompt: Sequence[int], salt: str) -> Iterator[None]:
        """Track a request for as long as the block lasts."""
        self._prefixes_by_request[request_id] = _prefix_hashes(prompt, salt)
        try:
            yield
        finally:
            with self._lock:
                del self._prefixes_by_request[request_id]
                self._move(request_id, None)

    def __len__(self) -> int:
        """The number of open requests, whether or not a target has them."""
        return len(self._prefixes_by_request)

    def target_of(self, request_id: str) -> str | None:
        """The target that a request counts against, if any."""
        return self._target_by_request.get(request_id)

    def rank(
        self, request_id: str, targets: Iterable[str], extra_load: Mapping[str, float] | None = None
    ) -> list[str]:
        """Order targets for a request: the shortest queue first, and among equals the longest cached prefix.

        `extra_load` is added to a target's queue depth. The request counts against the best target at once,
        so that a burst spreads evenly.
        """
        extra = extra_load or {}
        with self._lock:
            self._move(request_id, None)
            matches = self._prefix_matches(request_id)

            def sort_key(target: str) -> tuple[float, int]:
                depth = self._depth_by_target[target] + extra.get(target, 0)
                return depth, -matches.get(target, 0)

            ranked = sorted(targets, key=sort_key)
            # The request may have been aborted while another thread was about to rank for it.
            if ranked and request_id in self._prefixes_by_request:
                self._move(request_id, ranked[0])
            return ranked

    def assign(self, request_id: str, target: str) -> None:
        """Record the target that really took a request, and will now cache its prompt."""
        with self._lock:
            self._move(request_id, target)
            for prefix in self._prefixes_by_request[request_id]:
                self._target_by_prefix[prefix] = target
                self._target_by_prefix.move_to_end(prefix)
            while len(self._target_by_prefix) > _MAX_PREFIXES:
                self._target_by_prefix.popitem(last=False)

    def unassign(self, request_id: str) -> None:
        """Stop counting a request against any target."""
        with self._lock:
            self._move(request_id, None)

    def _prefix_matches(self, request_id: str) -> dict[str, int]:
        """For each target that got a prefix of this request's prompt, a score that grows with its length."""
        matches = {}
        for score, prefix in enumerate(self._prefixes_by_request.get(request_id, []), start=1):
            if prefix in self._target_by_prefix:
                matches[self._target_by_prefix[prefix]] = score
        return matches

    def _move(self, request_id: str, target: str | None) -> None:
        """Count a request against `target` in place of its previous one, or against none. Hold the lock."""
        previous = self._target_by_request.pop(request_id, None)
        if previous is not None:
            self._depth_by_target[previous] -= 1
            if not self._depth_by_target[previous]:
                del self._depth_by_target[previous]
        if target is not None:
            self._target_by_request[request_id] = target
            self._depth_by_target[target] += 1


class CoolDowns:
    """Tracks the targets that failed within the last `duration_s`, so that requests can avoid them.

    A failed target's queue empties, which would otherwise make it every request's first choice. One thread
    may start cool-downs while others read them.
    """

    def __init__(self, duration_s: float) -> None:
        self._duration_s = duration_s
        self._ends_at: dict[str, float] = {}

    def start(self, target: str, now: float) -> None:
        """Begin a target's cool-down, and forget those that are over."""
        ends_at = {name: end for name, end in self._ends_at.items() if end > now}
        ends_at[target] = now + self._duration_s
        self._ends_at = ends_at

    def is_active(self, target: str, now: float) -> bool:
        return self._ends_at.get(target, now) > now


class FailureHistory:
    """The targets that one request has lost, and whether the request seems to be the cause."""

    def __init__(self) -> None:
        self.total = 0
        self._at_same_token = 0
        self._num_tokens = 0

    def record(self, num_tokens: int) -> None:
        """Record that a target was lost when the reply was `num_tokens` long."""
        self.total += 1
        if num_tokens == self._num_tokens:
            self._at_same_token += 1
        else:
            self._at_same_token = 1
        self._num_tokens = num_tokens

    @property
    def quarantined(self) -> bool:
        """Whether the request must start apart from others that have failed as often.

        Otherwise a poison request would take the same bystanders with it at each try.
        """
        return self.total >= _FAILURES_BEFORE_QUARANTINE

    @property
    def is_poison(self) -> bool:
        """Whether the request has lost so many targets that it must be given up."""
        return self._at_same_token >= _MAX_FAILURES_AT_ONE_TOKEN or self.total >= _MAX_FAILURES


def _prefix_hashes(prompt: Sequence[int], salt: str) -> list[int]:
    """Hash a prompt's first 16, 32, 64... tokens."""
    hashes = []
    length = _MIN_PREFIX_TOKENS
    while length <= len(prompt):
        hashes.append(hash((salt, *prompt[:length])))
        length *= 2
    return hashes
