"""The fixed tensors that one model's CUDA graphs read and write."""

import math
from collections.abc import Sequence

import torch

from leadout.engine.worker.executor import logits_chunk_size
from leadout.engine.worker.logits_processor import logprobs_width
from leadout.engine.worker.pass_buffers import PassBuffers, PassShape
from leadout.engine.worker.stream import Stream
from leadout.models.interface import Model


class GraphBuffers:
    """Room for the inputs and results of a pass of up to `capacity`.

    All graphs share one memory pool, so whatever one graph leaves for another must lie here.
    """

    def __init__(
        self,
        stream: Stream,
        model: Model,
        capacity: PassShape,
        kinds: Sequence[int],
        vocab_size: int,
        num_aux_layers: int,
    ) -> None:
        float32 = torch.float32
        self.passes = PassBuffers.allocate(capacity, kinds, stream.device, model.input_hidden_size)
        self.hidden = stream.zeros(
            capacity.tokens if capacity.samples else 0, model.hidden_size, dtype=float32
        )
        # A drafter's aux hidden states are its own next input.
        aux_width = num_aux_layers * (model.input_hidden_size or model.hidden_size)
        self.aux_hidden_states = stream.zeros(capacity.tokens, aux_width, dtype=float32)
        self.tokens = stream.zeros(capacity.samples)
        self.confidences = stream.zeros(capacity.samples, dtype=float32)
        self.logprobs = stream.zeros(capacity.samples, logprobs_width(vocab_size), dtype=torch.float64)

        # The logits processors take one chunk of samples at a time.
        chunk_size = min(logits_chunk_size(vocab_size), capacity.samples)
        self.raw_logits = stream.zeros(chunk_size, vocab_size, dtype=float32)
        self.penalty_rows = stream.zeros(chunk_size)
        self.max_gaps = stream.zeros(chunk_size, dtype=float32)
        self.mask_indices = stream.zeros(chunk_size)
        self.masks = stream.zeros(chunk_size + 1, math.ceil(vocab_size / 8), dtype=torch.uint8)
