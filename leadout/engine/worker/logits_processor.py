"""Logits processors and logprobs: all that a request may ask for beyond a plain sample.

They read a sequence's tokens on the device, so none waits for the host. Each row of logits is treated by
itself, and by operations that do not depend on the rows beside it. `processor_graphs.py` captures the same
operations as CUDA graphs.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from leadout.engine.request import LogitsOptions, TokenLogprobs
from leadout.engine.sampling_params import MAX_LOGPROBS
from leadout.engine.worker.stream import Stream

_ALIGNMENT = 16  # floats. The order of a sum on a GPU depends on how its row is aligned.

# `StepKernels.apply_penalties` on one input batch. It takes the rows, the positions and the logits.
ApplyPenalties = Callable[[Tensor, Tensor, Tensor], None]


class SampleOptions(NamedTuple):
    """What one row of logits needs, beyond its `SamplingMetadata`."""

    row: int = 0  # of the input batch, whose penalty state holds `logits_options`
    logits_options: LogitsOptions | None = None
    temperature: float = 0.0
    grammar_mask: bytes | None = None  # a bit for each token, set if it is allowed
    num_logprobs: int | None = None  # alternatives to list, if the token's logprob is wanted
    scored_token: int = -1  # a token of the prompt, whose logprob is wanted in place of the sampled one's

    @property
    def penalty_row(self) -> int:
        """The row of the penalty state to apply, or -1 for none."""
        return self.row if self.logits_options else -1

    @property
    def max_gap(self) -> float:
        """How far below the best logit `min_p` allows a token's to be."""
        if self.logits_options and self.logits_options.min_p:
            return -self.temperature * math.log(self.logits_options.min_p)
        return math.inf


class LogitsProcessor:
    """Applies the options of one pass's samples, a chunk of rows at a time. It runs as work on the stream."""

    def __init__(
        self, stream: Stream, apply_penalties: ApplyPenalties | None, samples: Sequence[SampleOptions]
    ) -> None:
        """Take the options of each sample. `apply_penalties` may be None if none has `logits_options`."""
        self._stream = stream
        self.apply_penalties = apply_penalties
        self.samples = samples

    def apply(self, raw_logits: Tensor, positions: Tensor, rows: slice) -> Tensor:
        """The logits to sample from, [rows, vocabulary]. `positions` are those of the tokens being sampled.

        The order is vLLM's: bias, repetition, the other penalties, bans, the grammar, and min_p.
        """
        samples = self.samples[rows]
        has_options = any(sample.logits_options for sample in samples)
        has_masks = any(sample.grammar_mask for sample in samples)
        if not has_options and not has_masks:
            return raw_logits

        logits = raw_logits.clone(memory_format=torch.contiguous_format)
        if has_options:
            assert self.apply_penalties is not None
            self.apply_penalties(self._upload([sample.penalty_row for sample in samples]), positions, logits)
        if has_masks:
            masks, mask_indices = pack_masks(samples, logits.shape[1])
            apply_masks(logits, self._stream.upload(masks), self._upload(mask_indices))
        max_gaps = [sample.max_gap for sample in samples]
        if min(max_gaps) < math.inf:
            apply_min_p(logits, self._upload(max_gaps, np.float32))
        return logits

    def logprobs(self, raw_logits: Tensor, sampled: Tensor, rows: slice) -> Tensor:
        """Return a row of `compute_logprobs` for each sample in `rows`. It is zeros unless it is wanted."""
        samples = self.samples[rows]
        result = raw_logits.new_zeros(len(samples), logprobs_width(raw_logits.shape[1]), dtype=torch.float64)
        wanted = logprob_requests(samples)
        if len(wanted):
            indices, scored_tokens = self._stream.upload(wanted).T
            result[indices] = compute_logprobs(raw_logits[indices], sampled[indices], scored_tokens)
        return result

    def _upload(self, values: object, dtype: type = np.int64) -> Tensor:
        return self._stream.upload(np.array(values, dtype))


def pack_masks(samples: Sequence[SampleOptions], vocab_size: int) -> tuple[np.ndarray, list[int]]:
    """Return the samples' grammar masks, [masks, bytes], and each sample's index among them.

    The first mask allows every token, and serves the samples that have no grammar.
    """
    width = math.ceil(vocab_size / 8)
    masks = [np.full(width, 0xFF, np.uint8)]
    indices = []
    for sample in samples:
        indices.append(len(masks) if sample.grammar_mask else 0)
        if sample.grammar_mask:
            masks.append(np.frombuffer(sample.grammar_mask, np.uint8, width))
    return np.stack(masks), indices


def apply_masks(logits: Tensor, masks: Tensor, mask_indices: Tensor) -> None:
    """Set the logits that a grammar refuses to -inf. The other arguments come from `pack_masks`."""
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    bits = masks.index_select(0, mask_indices)[:, :, None] >> shifts & 1
    logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


def apply_min_p(logits: Tensor, max_gaps: Tensor) -> None:
    """Drop the tokens whose logit is further below their row's best than its `max_gaps`, [rows]."""
    floors = logits.amax(dim=1) - max_gaps
    logits.masked_fill_(logits < floors[:, None], -math.inf)


def logprob_requests(samples: Sequence[SampleOptions]) -> np.ndarray:
    """The index and the `scored_token` of each sample whose logprobs are wanted, [wanted, 2]."""
    wanted = [
        (index, sample.scored_token)
        for index, sample in enumerate(samples)
        if sample.num_logprobs is not None
    ]
    return np.array(wanted, np.int64).reshape(len(wanted), 2)


def logprobs_width(vocab_size: int) -> int:
    """The length of a row of `compute_logprobs`."""
    return 3 + 2 * min(MAX_LOGPROBS, vocab_size)


def compute_logprobs(raw_logits: Tensor, sampled: Tensor, scored_tokens: Tensor) -> Tensor:
    """Compute the logprobs of each row of logits, for `read_logprobs` to unpack.

    A row holds the token, its logprob, its rank, the top tokens, and then their logprobs. It is float64,
    which holds token ids exactly.
    """
    vocab_size = raw_logits.shape[1]
    logprobs = pad(raw_logits, (0, -vocab_size % _ALIGNMENT), value=-math.inf).log_softmax(dim=1)
    tokens = torch.where(scored_tokens < 0, sampled, scored_tokens)[:, None]
    own_logprobs = logprobs.gather(1, tokens)
    ranks = 1 + (logprobs > own_logprobs).sum(dim=1, keepdim=True, dtype=torch.int32)
    # Always as many alternatives, or the batch would decide how ties fall.
    top_logprobs, top_tokens = logprobs.topk(min(MAX_LOGPROBS, vocab_size))
    columns = tokens, own_logprobs, ranks, top_tokens, top_logprobs
    return torch.cat([column.double() for column in columns], dim=1)


def read_logprobs(row: list[float], num_alternatives: int) -> TokenLogprobs:
    """Unpack one row of `compute_logprobs` on the host."""
    token, logprob, rank, *rest = row
    top_tokens = map(int, rest[: len(rest) // 2])
    alternatives = zip(top_tokens, rest[len(rest) // 2 :], strict=True)
    best_first = sorted(alternatives, key=lambda alternative: (-alternative[1], alternative[0]))
    return TokenLogprobs(int(token), logprob, int(rank), best_first[:num_alternatives])
