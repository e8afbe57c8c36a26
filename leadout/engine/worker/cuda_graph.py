"""Replays passes as CUDA graphs, because launching a model's kernels takes longer than running them.

A pass's layers are one graph, padded to a bucket of tokens. Its head and sampler are another, padded to a
bucket of samples. How the tokens divide among sequences is only data, so one graph serves decoding,
verification at any block size, drafting and prefill.
"""

from functools import cache, partial

import torch
from torch import Tensor

from leadout.engine.kv_cache.spec import RECURRENT
from leadout.engine.worker.buckets import bucket_for, buckets_up_to, capture_each
from leadout.engine.worker.executor import Executor, ModelOnDevice, PassOutput, Samples
from leadout.engine.worker.graph_buffers import GraphBuffers
from leadout.engine.worker.logits_processor import ApplyPenalties, LogitsProcessor
from leadout.engine.worker.pass_buffers import PassBuffers, PassShape
from leadout.engine.worker.processor_graphs import ProcessorGraphs
from leadout.kernels.step import PassInputs


class GraphExecutor(Executor):
    """Runs passes by replaying CUDA graphs, which it captures as it is built.

    Only a pass that scores more of a prompt than `capacity` has samples for runs eagerly.
    """

    def __init__(self, loaded: ModelOnDevice, capacity: PassShape) -> None:
        super().__init__(loaded)
        self.capacity = capacity
        self.token_buckets = buckets_up_to(capacity.tokens)
        self._sample_buckets = buckets_up_to(capacity.samples)
        self._views = cache(self._narrow)
        self._buffers = GraphBuffers(
            loaded.stream, loaded.model, capacity, self.kinds, loaded.vocab_size, len(loaded.aux_layers)
        )
        self._processor_graphs: ProcessorGraphs | None = None
        sample_buckets = [size for size in self._sample_buckets if size]
        chunks = {chunk for size in sample_buckets for chunk in self._chunks(size)}
        self._all_chunks = sorted(chunks, key=lambda chunk: (len(chunk), chunk.start))

        # The graphs are captured on nothing but padding, which leaves the cache alone.
        self._buffers.passes.inputs.sampling.top_ps.fill_(1)
        for kind, slots in self._buffers.passes.slots.items():
            slots.fill_(0 if kind == RECURRENT else -1)
        # A pass whose hidden states nobody wants, as in bypass, has graphs that do not gather them.
        variants = (True, False) if loaded.aux_layers else (False,)
        with loaded.group.capturing():
            self._layer_graphs = {
                with_aux: capture_each(loaded.stream, partial(self._run_layers, with_aux), self.token_buckets)
                for with_aux in variants
            }
            self._head_graphs = capture_each(loaded.stream, self._run_head, sample_buckets)
            self._logits_graphs = capture_each(loaded.stream, self._store_logits, self._all_chunks)

    @property
    def fixed_output(self) -> PassOutput:
        """The whole of the buffers in which a replayed pass leaves its output."""
        buffers = self._buffers
        samples = Samples(buffers.tokens, buffers.confidences)
        return PassOutput(buffers.passes.inputs, samples, buffers.aux_hidden_states)

    def capture_processors(self, apply_penalties: ApplyPenalties) -> None:
        """Capture the logits processors for one input batch. Only rank 0 runs them."""
        if self._all_chunks:
            self._processor_graphs = ProcessorGraphs(
                self.loaded, self._buffers, self._all_chunks, apply_penalties
            )

    def buffers_for(self, shape: PassShape) -> PassBuffers:
        """Return the graphs' fixed buffers, cut to the smallest buckets that hold `shape`, if any do."""
        if not shape.fits_in(self.capacity):
            return super().buffers_for(shape)
        tokens = bucket_for(shape.tokens, self.token_buckets)
        return self._views(tokens, bucket_for(shape.samples, self._sample_buckets))

    def _forward(
        self, shape: PassShape, buffers: PassBuffers, returns_hidden_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        if not shape.fits_in(self.capacity):
            return super()._forward(shape, buffers, returns_hidden_states)
        with_aux = returns_hidden_states and bool(self.loaded.aux_layers)
        self._layer_graphs[with_aux][len(buffers.inputs.token_ids)]()
        return self._buffers.hidden, self._buffers.aux_hidden_states if with_aux else None

    def _sample(self, shape: PassShape, hidden: Tensor, inputs: PassInputs) -> Samples:
        if not shape.fits_in(self.capacity):
            return super()._sample(shape, hidden, inputs)
        size = len(inputs.logits_indices)
        self._head_graphs[size]()
        return Samples(self._buffers.tokens[:size], self._buffers.confidences[:size])

    def _sample_with(
        self, processor: LogitsProcessor, shape: PassShape, hidden: Tensor, inputs: PassInputs
    ) -> Samples:
        if not shape.fits_in(self.capacity):
            return super()._sample_with(processor, shape, hidden, inputs)
        buffers = self._buffers
        tokens = buffers.tokens[: shape.samples]
        confidences = buffers.confidences[: shape.samples]
        graphs = self._processor_graphs
        # A subclass does something that the graphs do not.
        is_plain = type(processor) is LogitsProcessor
        if not graphs or not is_plain or graphs.apply_penalties is not processor.apply_penalties:
            samples = super()._sample_with(processor, shape, hidden, inputs)
            return Samples(
                tokens.copy_(samples.tokens), confidences.copy_(samples.confidences), samples.logprobs
            )

        for chunk in self._chunks(shape.samples):
            graphs.run(self._replay_logits(chunk, inputs), processor.samples)
        return Samples(tokens, confidences, buffers.logprobs[: shape.samples])

    def _chunk_logits(self, shape: PassShape, hidden: Tensor, inputs: PassInputs, chunk: range) -> Tensor:
        if not shape.fits_in(self.capacity):
            return super()._chunk_logits(shape, hidden, inputs, chunk)
        self._replay_logits(chunk, inputs)
        return self._buffers.raw_logits[: len(chunk)].clone()

    def _replay_logits(self, chunk: range, inputs: PassInputs) -> range:
        """Put the logits of a chunk of samples in `raw_logits`. Returns the chunk with its padding."""
        padded = range(chunk.start, min(chunk.start + self._chunk_size, len(inputs.logits_indices)))
        self._logits_graphs[padded]()
        return padded

    def _narrow(self, tokens: int, samples: int) -> PassBuffers:
        """Return views of the fixed buffers for a bucket of tokens and a bucket of samples.

        They have room for no more sequences than tokens, since a pass counts at least one token for each.
        """
        return self._buffers.passes.narrowed(tokens, min(tokens, self.capacity.sequences), samples)

    def _run_layers(self, with_aux: bool, tokens: int) -> None:
        """Run the layers on the fixed buffers, for a bucket of `tokens`. A layer graph records this."""
        hidden, aux = self.run_model(self._views(tokens, 0), with_aux)
        if self.capacity.samples:
            self._buffers.hidden[:tokens] = hidden
        if aux:
            torch.cat(aux, dim=1, out=self._buffers.aux_hidden_states[:tokens])

    def _run_head(self, samples: int) -> None:
        """Run the head and the sampler for a bucket of `samples`. This is what a head graph records."""
        inputs = self._views(self.capacity.tokens, samples).inputs
        tokens, confidences, _ = self._run_head_and_sampler(self._buffers.hidden, inputs)
        self._buffers.tokens[:samples] = tokens
        self._buffers.confidences[:samples] = confidences

    def _store_logits(self, chunk: range) -> None:
        """Run the head for a chunk of samples, and leave the logits for the logits processors."""
        indices = self._buffers.passes.inputs.logits_indices[chunk.start : chunk.stop]
        self._buffers.raw_logits[: len(chunk)] = self._logits(self._buffers.hidden, indices)


def executor_for(loaded: ModelOnDevice, capacity: PassShape, enforce_eager: bool) -> Executor:
    """An executor with graphs, if the device, the kernels and the model all allow them."""
    can_capture = loaded.stream.captures_graphs and loaded.kernels.capturable and loaded.model.capturable
    if can_capture and not enforce_eager:
        return GraphExecutor(loaded, capacity)
    return Executor(loaded)
