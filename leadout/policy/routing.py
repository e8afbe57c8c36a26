"""Which target a request goes to, and how many targets it may lose before it is given up."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

PREFIX_STRIDE = 64  # tokens between two of a prompt's hashes
_MAX_PREFIXES = 1 << 15  # for one target, which is 2 million tokens
_TYPICAL_REPLY_TOKENS = 256
_PREFILL_WEIGHT = 2  # a request waits for its own prefill, and so do the target's other requests
_FAILURES_BEFORE_QUARANTINE = 2
_MAX_FAILURES_AT_ONE_TOKEN = 3
_MAX_FAILURES = 5


class QueueLoad(NamedTuple):
    """The work that a target has in hand."""

    depth: int = 0
    num_to_prefill: int = 0  # prompt tokens of the requests that have had no output yet


class PrefixMatch(NamedTuple):
    """How much of a prompt a target is thought to have cached."""

    num_tokens: int = 0
    # The tokens that this request alone would save. A prefix that n prompts have gone on from in different
    # ways counts 1/n, since prefilling it on another target would serve as many there.
    own_tokens: float = 0.0


def routing_cost(load: QueueLoad, match: PrefixMatch, max_tokens: int) -> float:
    """What it costs to send a request to a target, in tokens of work, less what is the same for all targets.

    Each request that is there already adds a token to every step of the reply, and on average half of the
    prompts in hand has been prefilled.
    """
    wait = load.num_to_prefill / 2 + load.depth * min(max(max_tokens, 1), _TYPICAL_REPLY_TOKENS)
    return wait - _PREFILL_WEIGHT * match.own_tokens


def prefix_hashes(prompt: Sequence[int], salt: str) -> list[int]:
    """Hash a prompt's first 64, 128, 192... tokens. Integers hash alike in every process, unlike text."""
    hashes = []
    parent = hash(tuple(map(ord, salt)))
    for end in range(PREFIX_STRIDE, len(prompt) + 1, PREFIX_STRIDE):
        parent = hash((parent, *prompt[end - PREFIX_STRIDE : end]))
        hashes.append(parent)
    return hashes


class PrefixIndex:
    """The prompt prefixes that one target has admitted lately, and so probably has in its prefix cache."""

    def __init__(self) -> None:
        self._capacity = _MAX_PREFIXES
        # How many different continuations each prefix has had. The least recently used is first.
        self._branches: OrderedDict[int, int] = OrderedDict()

    def __len__(self) -> int:
        return len(self._branches)

    def resize(self, cache_tokens: int) -> None:
        """From now on, remember no more than a cache of this size can hold."""
        self._capacity = min(cache_tokens // PREFIX_STRIDE, _MAX_PREFIXES)

    def record(self, prefixes: Sequence[int]) -> None:
        """Note that the target has admitted a prompt with these `prefix_hashes`."""
        # A prompt that is sent again shares its whole length with the earlier one.
        has_new_branch = bool(prefixes) and prefixes[-1] in self._branches
        # From the end, so that a prefix is remembered for longer than what follows it, as in the cache.
        for prefix in reversed(prefixes):
            is_new = prefix not in self._branches
            branches = self._branches.pop(prefix, 0)
            self._branches[prefix] = branches + 1 if has_new_branch else branches
            has_new_branch = is_new
        while len(self._branches) > self._capacity:
            self._branches.popitem(last=False)

    def match(self, prefixes: Sequence[int]) -> PrefixMatch:
        """Find how much of the prompt with these `prefix_hashes` is cached."""
        matched = []
        for prefix in prefixes:
            if prefix not in self._branches:
                break
            matched.append(self._branches[prefix])
        own_tokens = 0.0
        if matched and not matched[-1]:
            # It continues a whole earlier prompt, whose reply is cached too, though it has no hashes.
            own_tokens += _TYPICAL_REPLY_TOKENS
        num_sharing = 1
        for branches in reversed(matched):
            num_sharing = max(num_sharing, branches)
            own_tokens += PREFIX_STRIDE / num_sharing
        return PrefixMatch(len(matched) * PREFIX_STRIDE, own_tokens)


class CoolDowns:
    """Tracks the targets that failed within the last `duration_s`, so that requests can avoid them.

    A failed target's queue empties, which would otherwise make it every request's first choice.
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
