"""Logits processors and logprobs: all that a request may ask for beyond a plain sample.

They read a sequence's tokens on the device, so none waits for the host. Each row of logits is treated by
itself, and by operations that do not depend on the rows beside it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from leadout.engine.request import LogitsOptions, TokenLogprobs
from leadout.engine.sampling_params import MAX_LOGPROBS
from leadout.engine.worker.stream import Stream

_MAX_REPETITION_PENALTY = 1e15
_BAN = -1e24  # finite, so that a grammar that allows only an end token overrules min_tokens
_ALIGNMENT = 16  # floats. The order of a sum on a GPU depends on how its row is aligned.


class SampleOptions(NamedTuple):
    """What one row of logits needs, beyond its `SamplingMetadata`."""

    row: int = 0  # of the input batch
    max_position: int = 0  # of the token being sampled
    logits_options: LogitsOptions | None = None
    temperature: float = 0.0
    grammar_mask: bytes | None = None  # a bit for each token, set if it is allowed
    num_logprobs: int | None = None  # alternatives to list, if the token's logprob is wanted
    scored_token: int = -1  # a token of the prompt, whose logprob is wanted in place of the sampled one's


class _Processed(NamedTuple):
    """A row of logits that has `LogitsOptions`."""

    index: int  # type: ignore[assignment]  # within the chunk of logits
    sample: SampleOptions
    options: LogitsOptions


class LogitsProcessor:
    """Applies the options of one pass's samples, a chunk of rows at a time. It runs as work on the stream."""

    def __init__(self, stream: Stream, token_ids: Tensor | None, samples: Sequence[SampleOptions]) -> None:
        """Take the options of each of a pass's samples.

        `token_ids` is the input batch's, [rows, width]. It may be None if no sample has `logits_options`.
        """
        self._stream = stream
        self._token_ids = token_ids
        self._samples = samples

    def apply(self, raw_logits: Tensor, positions: Tensor, rows: slice) -> Tensor:
        """The logits to sample from, [rows, vocabulary]. `positions` are those of the tokens being sampled.

        The order is vLLM's: bias, repetition, the other penalties, bans, the grammar, and min_p.
        """
        samples = self._samples[rows]
        processed = [
            _Processed(index, sample, sample.logits_options)
            for index, sample in enumerate(samples)
            if sample.logits_options
        ]
        masks = {index: sample.grammar_mask for index, sample in enumerate(samples) if sample.grammar_mask}
        if not processed and not masks:
            return raw_logits

        # One more column takes the updates for padding, and for tokens that this model does not have.
        logits = pad(raw_logits, (0, 1))
        self._add_bias(logits, [row for row in processed if row.options.bias])
        self._apply_penalties(logits, positions, [row for row in processed if _has_penalty(row.options)])
        self._ban_early_ends(logits, positions, [row for row in processed if row.options.min_tokens])
        self._ban_bad_words(logits, positions, [row for row in processed if row.options.bad_words])
        logits = logits[:, :-1]
        self._apply_masks(logits, masks)
        self._apply_min_p(logits, [row for row in processed if row.options.min_p])
        return logits

    def logprobs(self, raw_logits: Tensor, sampled: Tensor, rows: slice) -> Tensor:
        """Compute a row of logprobs for each sample in `rows` that wants them, for `read_logprobs` to unpack.

        A row holds the token, its logprob, its rank, the top tokens, and then their logprobs. It is float64,
        which holds token ids exactly.
        """
        samples = self._samples[rows]
        wanted = [index for index, sample in enumerate(samples) if sample.num_logprobs is not None]
        # Always as many alternatives, or the batch would decide how ties fall.
        num_alternatives = min(MAX_LOGPROBS, raw_logits.shape[1])
        if not wanted:
            return raw_logits.new_empty(0, 3 + 2 * num_alternatives, dtype=torch.float64)
        indices, scored_tokens = self._upload([wanted, [samples[index].scored_token for index in wanted]])
        aligned = pad(raw_logits[indices], (0, -raw_logits.shape[1] % _ALIGNMENT), value=-math.inf)
        logprobs = aligned.log_softmax(dim=1)
        tokens = torch.where(scored_tokens < 0, sampled[indices], scored_tokens)[:, None]
        own_logprobs = logprobs.gather(1, tokens)
        ranks = 1 + (logprobs > own_logprobs).sum(dim=1, keepdim=True)
        top_logprobs, top_tokens = logprobs.topk(num_alternatives)
        columns = tokens, own_logprobs, ranks, top_tokens, top_logprobs
        return torch.cat([column.double() for column in columns], dim=1)

    def _add_bias(self, logits: Tensor, rows: list[_Processed]) -> None:
        if not rows:
            return
        places = [_place(logits, row.index, token) for row in rows for token in row.options.bias]
        biases = [bias for row in rows for bias in row.options.bias.values()]
        logits.view(-1).index_add_(0, self._upload(places), self._upload(biases, np.float32))

    def _apply_penalties(self, logits: Tensor, positions: Tensor, rows: list[_Processed]) -> None:
        """Penalise the tokens that each sequence has so far, its draft tokens before this sample included."""
        if not rows:
            return
        assert self._token_ids is not None
        spare_column = logits.shape[1] - 1
        integers = [(row.index, row.sample.row, row.options.prompt_length) for row in rows]
        indices, batch_rows, prompt_lengths = self._upload(integers).T
        factors = [(_repetition(row.options), row.options.frequency, row.options.presence) for row in rows]
        repetition, frequency, presence = self._upload(factors, np.float32).split(1, dim=1)

        history = self._token_ids[:, : max(row.sample.max_position for row in rows)][batch_rows].long()
        places = torch.arange(history.shape[1], device=logits.device)
        is_seen = places < positions[indices, None]
        tokens = torch.where(is_seen, history.clamp_(max=spare_column), spare_column)
        is_generated = (places >= prompt_lengths[:, None]).to(logits.dtype)
        counts = logits.new_zeros(len(rows), logits.shape[1]).scatter_add_(1, tokens, is_generated)
        counts = counts.gather(1, tokens)

        # A token that occurs several times is given the same new value each time.
        seen = logits[indices[:, None], tokens]
        repeated = torch.where(seen > 0, seen / repetition, seen * repetition)
        logits[indices[:, None], tokens] = repeated - (frequency * counts + presence * counts.sign())

    def _ban_early_ends(self, logits: Tensor, positions: Tensor, rows: list[_Processed]) -> None:
        """Ban the end tokens where the reply is shorter than `min_tokens`."""
        bans = [
            (row.index, _place(logits, row.index, token), row.options.prompt_length + row.options.min_tokens)
            for row in rows
            for token in row.options.end_tokens
        ]
        if bans:
            indices, places, min_lengths = self._upload(bans).T
            _ban(logits, places, positions[indices] < min_lengths)

    def _ban_bad_words(self, logits: Tensor, positions: Tensor, rows: list[_Processed]) -> None:
        """Ban the last token of each bad word whose other tokens end the reply so far."""
        if not rows:
            return
        assert self._token_ids is not None
        words = [(row, word) for row in rows for word in row.options.bad_words]
        bans = [
            (row.index, row.sample.row, row.options.prompt_length, _place(logits, row.index, word[-1]))
            for row, word in words
        ]
        indices, batch_rows, prompt_lengths, places = self._upload(bans).T
        # The tokens before each word's last, from the nearest back, and then -1.
        longest = max(len(word) for _, word in words)
        prefixes = self._upload(
            [[*reversed(word[:-1]), *[-1] * (longest - len(word) + 1)] for _, word in words]
        )

        earlier = positions[indices, None] - 1 - torch.arange(longest, device=logits.device)
        tokens = self._token_ids[batch_rows[:, None], earlier.clamp(min=0)]
        matches = (tokens == prefixes) & (earlier >= prompt_lengths[:, None])
        _ban(logits, places, (matches | (prefixes < 0)).all(dim=1))

    def _apply_masks(self, logits: Tensor, masks: dict[int, bytes]) -> None:
        """Set the logits that a grammar refuses to -inf. `masks` has a bit for each token, by row."""
        if not masks:
            return
        indices = self._upload(list(masks))
        packed = self._stream.upload(np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()]))
        bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        is_refused = bits.flatten(1)[:, : logits.shape[1]] == 0
        logits[indices] = logits[indices].masked_fill_(is_refused, -math.inf)

    def _apply_min_p(self, logits: Tensor, rows: list[_Processed]) -> None:
        """Drop the tokens whose probability is below `min_p` times the best one's."""
        if not rows:
            return
        max_gaps = [math.inf] * len(logits)
        for row in rows:
            max_gaps[row.index] = -row.sample.temperature * math.log(row.options.min_p)
        floors = logits.amax(dim=1) - self._upload(max_gaps, np.float32)
        logits.masked_fill_(logits < floors[:, None], -math.inf)

    def _upload(self, values: object, dtype: type = np.int64) -> Tensor:
        return self._stream.upload(np.array(values, dtype))


def read_logprobs(row: list[float], num_alternatives: int) -> TokenLogprobs:
    """Unpack one row of `LogitsProcessor.logprobs` on the host."""
    token, logprob, rank, *rest = row
    top_tokens = map(int, rest[: len(rest) // 2])
    alternatives = zip(top_tokens, rest[len(rest) // 2 :], strict=True)
    best_first = sorted(alternatives, key=lambda alternative: (-alternative[1], alternative[0]))
    return TokenLogprobs(int(token), logprob, int(rank), best_first[:num_alternatives])


def _has_penalty(options: LogitsOptions) -> bool:
    return options.repetition != 1 or options.frequency != 0 or options.presence != 0


def _repetition(options: LogitsOptions) -> float:
    """The repetition penalty, held to where a logit cannot overflow."""
    return min(max(options.repetition, 1 / _MAX_REPETITION_PENALTY), _MAX_REPETITION_PENALTY)


def _place(logits: Tensor, row: int, token: int) -> int:
    """A token's index in the flattened logits. One that the model lacks goes to the row's spare column."""
    width = logits.shape[1]
    return row * width + min(token, width - 1)


def _ban(logits: Tensor, places: Tensor, is_banned: Tensor) -> None:
    """Add a large negative number to the flattened logits at `places`, wherever `is_banned`."""
    logits.view(-1).index_add_(0, places, is_banned.to(logits.dtype) * _BAN)
