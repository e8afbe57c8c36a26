"""The drafter's best few tokens at a position, under the noise that the target samples with there."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.engine.worker.logits_processor import ApplyPenalties, LogitsProcessor, SampleOptions
from leadout.engine.worker.stream import Stream
from leadout.kernels.interface import Kernels, SamplingMetadata

EXCLUDED = -1e24  # the logit of a token that may not be chosen. It is finite, so that some token can be


class LogitsKeeper(LogitsProcessor):
    """A logits processor that also keeps the processed logits of a pass's samples, from `first_kept` on."""

    def __init__(
        self,
        stream: Stream,
        apply_penalties: ApplyPenalties | None,
        samples: Sequence[SampleOptions],
        first_kept: int,
    ) -> None:
        super().__init__(stream, apply_penalties, samples)
        self._first_kept = first_kept
        self._chunks: list[Tensor] = []

    def apply(self, raw_logits: Tensor, positions: Tensor, rows: slice) -> Tensor:
        logits = super().apply(raw_logits, positions, rows)
        if rows.stop > self._first_kept:
            self._chunks.append(logits[max(self._first_kept - rows.start, 0) :])
        return logits

    def kept(self) -> Tensor:
        """A copy of the logits that were kept, [samples, vocabulary]."""
        return torch.cat(self._chunks)


def top_choices(
    kernels: Kernels, logits: Tensor, sampling: SamplingMetadata, num_choices: int
) -> tuple[Tensor, Tensor]:
    """Sample `num_choices` different tokens from each row of `logits`, which it overwrites.

    Every sample of a row adds the same noise, so these are its best tokens under that noise, in order.
    Returns them and their confidences, both [rows, num_choices]. A confidence is a share of the probability
    that the better tokens leave.
    """
    tokens = []
    confidences = []
    for _ in range(num_choices):
        token, confidence = kernels.sample(logits, sampling)
        logits.scatter_(1, token[:, None], EXCLUDED)
        tokens.append(token)
        confidences.append(confidence)
    return torch.stack(tokens, dim=1), torch.stack(confidences, dim=1)
