"""Bias, penalties, min_p, grammars and logprobs: all that a request may ask for beyond a plain draw.

Each row of logits is treated by itself, and by operations that do not depend on the rows beside it.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from leadout.engine.request import LogitsOptions, TokenLogprobs
from leadout.engine.sampling_params import MOST_ALTERNATIVES

# A ban is finite, so that a grammar that allows only an end token overrules min_tokens.
_EXTREME, _BAN = 1e15, 1e24
_ALIGNMENT = 16  # floats. The order of a sum on a GPU depends on how its row is aligned.

Upload = Callable[[object, torch.dtype], Tensor]


class Rule(NamedTuple):
    """For one draw."""

    tokens: np.ndarray | None = None  # whose logits are changed
    changes: np.ndarray | None = None  # for each of those: add, then shrink by a factor, then subtract
    depth: float = math.inf  # tokens whose logits are further than this below the best are dropped
    mask: bytes | None = None  # a bit for each token, set if it is allowed
    alternatives: int | None = None  # to list in the token's `Score`, if it is to have one
    given: int = -1  # a token of the prompt, which is scored in place of the one drawn


class Tally:
    """The tokens that a request has seen or biased, kept up as it grows so that a step need not count."""

    def __init__(
        self, logits_options: LogitsOptions, temperature: float, vocabulary: int, offset: int = 0
    ) -> None:
        """`offset` is the number of the request's tokens that come before those it is shown."""
        self._steering, self._offset, self._read = logits_options, offset, 0
        self._depth = -temperature * math.log(logits_options.min_p) if logits_options.min_p else math.inf
        self._slots: dict[int, int] = {}
        self._tokens, self._in_prompt, self._in_reply = array("q"), array("f"), array("f")
        bias = {token: value for token, value in logits_options.bias.items() if token < vocabulary}
        self._biased, self._biases = self._place(bias), [*bias.values()]
        self._ends = self._place(token for token in logits_options.end_tokens if token < vocabulary)

    def rules(self, tokens: Sequence[int], guesses: Sequence[int], draws: int) -> Iterator[Rule]:
        """For the last `draws` of the places after `tokens` and after each guess."""
        logits_options, guessed = self._steering, self._place(guesses)
        if logits_options.repetition != 1 or logits_options.frequency or logits_options.presence:
            self._catch_up(tokens)
        changed, in_prompt = np.array(self._tokens), np.array(self._in_prompt)
        repetition = min(max(logits_options.repetition, 1 / _EXTREME), _EXTREME)
        for count in range(len(guesses) + 1 - draws, len(guesses) + 1):
            in_reply, changes = np.array(self._in_reply), np.zeros((3, len(changed)), np.float32)
            np.add.at(in_reply, guessed[:count], 1)
            changes[0, self._biased] = self._biases
            changes[1] = np.where(in_prompt + in_reply, repetition, 1)
            changes[2] = logits_options.frequency * in_reply + logits_options.presence * np.sign(in_reply)
            if self._offset + len(tokens) + count - logits_options.prompt_length < logits_options.min_tokens:
                changes[2, self._ends] = _BAN
            yield Rule(changed, changes, self._depth)

    def _catch_up(self, tokens: Sequence[int]) -> None:
        for at, slot in enumerate(self._place(tokens[self._read :]), self._offset + self._read):
            (self._in_prompt if at < self._steering.prompt_length else self._in_reply)[slot] += 1
        self._read = len(tokens)

    def _place(self, tokens: Iterable[int]) -> list[int]:
        slots = []
        for token in tokens:
            slots.append(self._slots.setdefault(token, len(self._tokens)))
            if slots[-1] == len(self._tokens):
                self._tokens.append(token)
                self._in_prompt.append(0)
                self._in_reply.append(0)
        return slots


def steer(raw: Tensor, rules: Sequence[Rule], upload: Upload) -> Tensor:
    """The logits to draw from. The order is vLLM's: grammar, bias, repetition, the other penalties, min_p."""
    logits, vocabulary = raw.clone(memory_format=torch.contiguous_format), raw.shape[1]
    if places := [
        row * vocabulary + rule.tokens for row, rule in enumerate(rules) if rule.tokens is not None
    ]:
        changes = np.concatenate([rule.changes for rule in rules if rule.changes is not None], axis=1)
        flat = upload(np.concatenate(places), torch.int64)
        bias, factor, penalty = upload(changes, raw.dtype)
        biased = logits.view(-1)[flat] + bias
        logits.view(-1)[flat] = torch.where(biased > 0, biased / factor, biased * factor) - penalty
    if masks := {row: np.frombuffer(rule.mask, np.uint8) for row, rule in enumerate(rules) if rule.mask}:
        rows, packed = upload([*masks], torch.int64), upload(np.stack([*masks.values()]), torch.uint8)
        bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=raw.device) & 1
        logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, :vocabulary] == 0, -math.inf)
    if any(rule.depth < math.inf for rule in rules):
        floors = logits.amax(1) - upload([rule.depth for rule in rules], raw.dtype)
        logits.masked_fill_(logits < floors[:, None], -math.inf)
    return logits


def score(raw: Tensor, drawn: Tensor, rules: Sequence[Rule], upload: Upload) -> Tensor:
    """A row for each rule that wants a score, as `read_score` takes it. float64 holds token ids exactly."""
    wanted = {row: rule.given for row, rule in enumerate(rules) if rule.alternatives is not None}
    most = min(MOST_ALTERNATIVES, raw.shape[1])  # always, or the batch would decide how ties fall
    if not wanted:
        return raw.new_empty(0, 3 + 2 * most, dtype=torch.float64)
    rows, given = upload([[*wanted], [*wanted.values()]], torch.int64)
    logprobs = pad(raw[rows], (0, -raw.shape[1] % _ALIGNMENT), value=-math.inf).log_softmax(1)
    tokens = torch.where(given < 0, drawn[rows], given)[:, None]
    own, (best, alternatives) = logprobs.gather(1, tokens), logprobs.topk(most)
    ranks = 1 + (logprobs > own).sum(1, keepdim=True)
    return torch.cat([each.double() for each in (tokens, own, ranks, alternatives, best)], dim=1)


def read_score(row: list[float], alternatives: int) -> TokenLogprobs:
    token, logprob, rank, *rest = row
    top = zip(map(int, rest[: len(rest) // 2]), rest[len(rest) // 2 :], strict=True)
    return TokenLogprobs(
        int(token), logprob, int(rank), sorted(top, key=lambda each: (-each[1], each[0]))[:alternatives]
    )
