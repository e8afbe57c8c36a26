"""The logits processors, the sampler after them and the logprobs, as CUDA graphs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from leadout.engine.worker.buckets import ListWork, buckets_up_to, capture_each
from leadout.engine.worker.executor import ModelOnDevice
from leadout.engine.worker.graph_buffers import GraphBuffers
from leadout.engine.worker.logits_processor import (
    ApplyPenalties,
    SampleOptions,
    apply_masks,
    apply_min_p,
    compute_logprobs,
    logprob_requests,
    pack_masks,
)
from leadout.kernels.interface import SamplingMetadata


class ProcessorGraphs:
    """Does what a `LogitsProcessor` does, for the chunk of logits that is in `GraphBuffers.raw_logits`.

    A graph runs every processor. One that a sample does not ask for leaves its logits as they are.
    """

    def __init__(
        self,
        loaded: ModelOnDevice,
        buffers: GraphBuffers,
        chunks: Sequence[range],
        apply_penalties: ApplyPenalties,
    ) -> None:
        """Capture a graph for each of `chunks`, which are ranges of a pass's samples."""
        self.apply_penalties = apply_penalties
        self._loaded = loaded
        self._buffers = buffers
        buffers.penalty_rows.fill_(-1)
        buffers.mask_indices.zero_()
        buffers.masks.fill_(0xFF)
        self._sample_graphs = capture_each(loaded.stream, self._process_and_sample, chunks)
        self._logprobs = ListWork(loaded.stream, self._compute_logprobs)
        self._logprobs.capture(buckets_up_to(len(buffers.raw_logits)), entry_shape=[2])

    def run(self, chunk: range, samples: Sequence[SampleOptions]) -> None:
        """Sample one chunk, and compute any logprobs. `samples` has the options of all the pass's samples."""
        stream = self._loaded.stream
        buffers = self._buffers
        options = list(samples[chunk.start : chunk.stop])
        options += [SampleOptions()] * (len(chunk) - len(options))
        masks, mask_indices = pack_masks(options, self._loaded.vocab_size)
        for buffer, array in (
            (buffers.penalty_rows, np.array([sample.penalty_row for sample in options], np.int64)),
            (buffers.max_gaps, np.array([sample.max_gap for sample in options], np.float32)),
            (buffers.mask_indices, np.array(mask_indices, np.int64)),
            (buffers.masks, masks),
        ):
            stream.upload_to(buffer[: len(array)], array)
        self._sample_graphs[chunk]()

        wanted = logprob_requests(options)
        if len(wanted):
            wanted[:, 0] += chunk.start
            self._logprobs.run(wanted)

    def _process_and_sample(self, chunk: range) -> None:
        buffers = self._buffers
        size = len(chunk)
        rows = slice(chunk.start, chunk.stop)
        sampling = SamplingMetadata(*(field[rows] for field in buffers.passes.inputs.sampling))
        logits = buffers.raw_logits[:size].clone()
        self.apply_penalties(buffers.penalty_rows[:size], sampling.positions, logits)
        apply_masks(logits, buffers.masks, buffers.mask_indices[:size])
        apply_min_p(logits, buffers.max_gaps[:size])
        tokens, confidences = self._loaded.kernels.sample(logits, sampling)
        buffers.tokens[rows] = tokens
        buffers.confidences[rows] = confidences

    def _compute_logprobs(self, wanted: Tensor) -> None:
        """Fill in some rows of `logprobs`. `wanted` is as from `logprob_requests`, for the whole pass."""
        buffers = self._buffers
        indices, scored_tokens = wanted.T
        in_chunk = torch.remainder(indices, len(buffers.raw_logits))
        logprobs = compute_logprobs(buffers.raw_logits[in_chunk], buffers.tokens[indices], scored_tokens)
        buffers.logprobs.index_copy_(0, indices, logprobs)
