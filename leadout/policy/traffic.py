"""What the planner has seen of the traffic, from which it tells what a token gained is worth."""

import math

import numpy as np

from leadout.policy.allocation import StepModel

_INITIAL_TYPICAL_REPLY = 128.0
_REQUESTS_REMEMBERED = 10
_STEP_DECAY = 0.99
_ENOUGH_DECODE_STEPS = 0.2  # as a share of all steps. With fewer, prefill is what limits the batch.
# When a request ends and nothing replaces it, this share of its time is saved. The slowest holds the rest.
_OWN_SHARE = 0.7
_MAX_WEIGHT = 1.5  # since the others' senders are waiting too
_LENGTH_SPREAD = 1.5  # times the square root of the tokens left: how far requests drift apart by their ends
_BAD_LUCK = 0.45  # how far a reply's acceptance strays from its mean, times the square root of its tokens
_MIN_TOKENS_FOR_LUCK = 16


class Traffic:
    """Keeps recent statistics of replies' lengths, of arrivals, and of the steps that prompts fill."""

    def __init__(self) -> None:
        self.typical_reply = _INITIAL_TYPICAL_REPLY
        self.num_replies = 0
        self._refill = 1.0  # the share of requests that join a batch which is already decoding
        # Fading sums over the steps that decode.
        self._steps = 1.0
        self._decode_only_steps = 1.0
        self._tokens = 1.0
        self._shared_decodes = 0.0  # in passes that prompts filled

    def note_reply(self, tokens: int) -> None:
        """Update the typical length of a reply with one that has ended."""
        self.num_replies += 1
        error = max(tokens, 1) - self.typical_reply
        self.typical_reply += error / min(self.num_replies, _REQUESTS_REMEMBERED)

    def note_arrival(self, joins_decodes: bool) -> None:
        """Count a request that came while others were decoding, or else one that came with its batch."""
        sample = 1.0 if joins_decodes else 0.0
        self._refill += (sample - self._refill) / _REQUESTS_REMEMBERED

    def note_step(self, num_decodes: int, num_tokens: int, is_filled: bool) -> None:
        """Count a step whose decodes generated `num_tokens`, in a pass that prompts may have filled."""
        self._steps = _STEP_DECAY * self._steps + 1
        self._tokens = _STEP_DECAY * self._tokens + num_tokens
        self._decode_only_steps *= _STEP_DECAY
        self._shared_decodes *= _STEP_DECAY
        if is_filled:
            self._shared_decodes += num_decodes
        else:
            self._decode_only_steps += 1

    def likely_left(self, generated: np.ndarray, max_left: np.ndarray) -> np.ndarray:
        """Estimate how many more tokens each reply will have."""
        typical = self.typical_reply
        return np.minimum(np.maximum(np.maximum(typical - generated, typical / 2), generated), max_left)

    def weights(self, max_left: np.ndarray) -> np.ndarray:
        """Return what a token gained by each request is worth, where 1 is the usual.

        If requests that end are replaced, all tokens are worth the same. If not, the batch lasts until its
        slowest reply ends, so a request's tokens are worth more the likelier it is to be that one.
        """
        if len(max_left) == 1:
            return np.ones(1)
        left = np.minimum(max_left, 2 * self.typical_reply)
        longest = left.max()
        chances = np.exp((left - longest) / (_LENGTH_SPREAD * longest**0.5))
        share_of_slowest = (1 - self._refill) * (1 - _OWN_SHARE)
        weights = 1 - share_of_slowest + chances * (share_of_slowest * len(left) / chances.sum())
        return np.minimum(weights, _MAX_WEIGHT)

    def luck_of_slowest(self, max_left: np.ndarray) -> float:
        """Return the factor by which to lower acceptance, in a batch that lasts until its slowest reply ends.

        That reply will be the one with the worst luck, which is worse the more there are, and the shorter.
        """
        if len(max_left) == 1:
            return 1.0
        left = max(min(max_left.max(), 2 * self.typical_reply), _MIN_TOKENS_FOR_LUCK)
        deviations = math.sqrt(2 * math.log(len(max_left)))  # of the worst of so many normal samples
        return 1 - (1 - self._refill) * _BAD_LUCK * deviations / math.sqrt(left)

    def token_seconds(self, steady: StepModel, decode_only_s: float) -> float:
        """What a token gained beside a prompt's chunk is worth, if in a `steady` step it is `decode_only_s`.

        It normally spares the batch some later step of its own. But where prompts fill every pass anyway, it
        spares only its own row in one of them.
        """
        shared_s = min(steady.shared_token_seconds, decode_only_s)
        relief = min(self._decode_only_steps / self._steps / _ENOUGH_DECODE_STEPS, 1.0)
        return shared_s + relief * (decode_only_s - shared_s)

    def shared_fraction(self, likely_left: np.ndarray, steady: StepModel) -> np.ndarray:
        """The fraction of each reply's remaining tokens that bypass would decode beside others' prompts."""
        recently = self._shared_decodes / self._tokens if steady.tokens > 1 else 0.0
        return np.minimum(np.maximum(steady.prefill_steps / np.maximum(likely_left, 1), recently), 1.0)
