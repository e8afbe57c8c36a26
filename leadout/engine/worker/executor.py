"""Runs one pass of a model on its device, on every rank: from flat inputs to sampled tokens."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.kv_cache.spec import LayerStorage, layer_kind
from leadout.engine.worker.logits_processor import LogitsProcessor
from leadout.engine.worker.pass_buffers import PassBuffers, PassShape
from leadout.engine.worker.stream import Stream
from leadout.kernels.interface import Kernels, SamplingMetadata
from leadout.kernels.step import PassInputs, RowTable
from leadout.models.interface import Inputs, LayerCache, Model

_RECENT_SHAPES = 8  # whose input buffers are kept, since decoding repeats a few
_MAX_LOGITS = 1 << 24  # computed at once for a logits processor, which may score a whole prompt
_ROW_ALIGNMENT = 16  # of such a chunk, so that Triton sees no pointer that is less aligned than usual


class ModelOnDevice(NamedTuple):
    """A loaded model, with what it needs to run."""

    model: Model
    kernels: Kernels
    stream: Stream
    group: TensorParallelGroup
    storage: Sequence[LayerStorage]  # the cache of each layer that has one
    vocab_size: int  # logits beyond it are cut off
    aux_layers: Sequence[int] = ()  # whose hidden states a pass can return


class Samples(NamedTuple):
    """The sampler's output. Padding may follow the real rows."""

    tokens: Tensor  # [samples]
    confidences: Tensor  # [samples]
    logprobs: Tensor | None = None  # [samples, width] from `compute_logprobs`, in the rows that asked


class PassOutput(NamedTuple):
    """The tensors of a pass. The executor's next pass may overwrite them."""

    inputs: PassInputs
    samples: Samples
    aux_hidden_states: Tensor | None  # [tokens, aux layers * width], if they were asked for


class PassAnnouncement(NamedTuple):
    """What rank 0 tells the other ranks of a pass, so that each runs the same collectives."""

    shape: PassShape
    has_processor: bool
    returns_hidden_states: bool


class CacheCopies(NamedTuple):
    """Pages, or recurrent state slots, to copy within a model's cache."""

    by_kind: dict[int, np.ndarray]  # for each kind of layer, [copies, 2]: a source, and its destination


class Executor:
    """Runs a model's passes eagerly, launching each kernel from Python.

    Its methods run as work on the stream.
    """

    def __init__(self, loaded: ModelOnDevice) -> None:
        self.loaded = loaded
        self._layer_kinds = [layer_kind(layer.shape) for layer in loaded.storage]
        self.kinds = sorted(set(self._layer_kinds))
        self._chunk_size = logits_chunk_size(loaded.vocab_size)
        allocate = partial(
            PassBuffers.allocate,
            kinds=self.kinds,
            device=loaded.kernels.device,
            hidden_size=loaded.model.input_hidden_size,
        )
        self._recent_buffers = lru_cache(_RECENT_SHAPES)(allocate)

    def run(
        self,
        shape: PassShape,
        fill: Callable[[PassBuffers], object],
        hidden_states: Tensor | None = None,
        processor: LogitsProcessor | None = None,
        returns_hidden_states: bool = False,
    ) -> PassOutput:
        """Run the layers and the sampler for one pass. `fill` writes the pass's inputs to its buffers.

        `hidden_states` is the buffer that a drafter's inputs point into.
        """
        buffers = self.buffers_for(shape)
        fill(buffers)
        if hidden_states is not None:
            buffers.gather_hidden_states(hidden_states)
        return self.run_filled(shape, processor, returns_hidden_states)

    def run_filled(
        self, shape: PassShape, processor: LogitsProcessor | None, returns_hidden_states: bool
    ) -> PassOutput:
        """Run the layers and the sampler for a pass whose inputs are already in `buffers_for(shape)`."""
        buffers = self.buffers_for(shape)
        group = self.loaded.group
        if group.rank == 0:
            group.broadcast(PassAnnouncement(shape, processor is not None, returns_hidden_states))
        hidden, aux_hidden_states = self._forward(shape, buffers, returns_hidden_states)
        if not shape.samples:
            samples = Samples(buffers.inputs.logits_indices, buffers.inputs.sampling.temperatures)
        elif processor:
            samples = self._sample_with(processor, shape, hidden, buffers.inputs)
        else:
            samples = self._sample(shape, hidden, buffers.inputs)
        return PassOutput(buffers.inputs, samples, aux_hidden_states)

    def copy_cache(self, copies: CacheCopies) -> None:
        """Copy pages and recurrent state slots in every layer, on every rank."""
        group = self.loaded.group
        if group.rank == 0:
            group.broadcast(copies)
        for kind, array in copies.by_kind.items():
            if len(array):
                self.loaded.kernels.step.copy_rows(self._row_tables[kind], self.loaded.stream.upload(array))

    @cached_property
    def _row_tables(self) -> dict[int, RowTable]:
        """The cache's tensors, for each kind of layer."""
        tensors: dict[int, list[Tensor]] = {kind: [] for kind in self.kinds}
        for kind, layer in zip(self._layer_kinds, self.loaded.storage, strict=True):
            tensors[kind] += layer.tensors
        return {kind: RowTable.of(tensors[kind], self.loaded.stream.upload) for kind in self.kinds}

    def follow(self) -> NoReturn:
        """On a rank other than 0: run every pass that rank 0 does. Raises EOFError once that has gone."""
        stream = self.loaded.stream
        while True:
            message = self.loaded.group.receive()
            if isinstance(message, CacheCopies):
                stream.submit(partial(self.copy_cache, message))
                continue
            stream.submit(partial(self._follow_pass, message))

    def buffers_for(self, shape: PassShape) -> PassBuffers:
        """Return the buffers from which a pass of this shape reads its inputs."""
        return self._recent_buffers(shape)

    def run_model(self, buffers: PassBuffers, with_aux: bool = False) -> tuple[Tensor, list[Tensor]]:
        """Give every rank the inputs that rank 0 has in `buffers`, and launch the layers on them.

        Returns the final hidden states, and those of each aux layer if they are wanted.
        """
        for tensor in (buffers.packed, *buffers.page_tables.values()):
            self.loaded.group.broadcast_tensor(tensor)
        batches = {kind: buffers.batch(kind) for kind in self.kinds}
        cache = [
            LayerCache(batches[kind], layer.tensors)
            for kind, layer in zip(self._layer_kinds, self.loaded.storage, strict=True)
        ]
        inputs = Inputs(buffers.inputs.token_ids, buffers.inputs.positions, cache, buffers.hidden_states)
        return self.loaded.model.forward(inputs, self.loaded.aux_layers if with_aux else ())

    def _follow_pass(self, announcement: PassAnnouncement) -> None:
        """Run this rank's part of a pass. Only rank 0's samples count, but the head gathers from all."""
        shape = announcement.shape
        buffers = self.buffers_for(shape)
        hidden, _ = self._forward(shape, buffers, announcement.returns_hidden_states)
        if announcement.has_processor:
            for chunk in self._chunks(shape.samples):
                self._chunk_logits(shape, hidden, buffers.inputs, chunk)
        elif shape.samples:
            self._sample(shape, hidden, buffers.inputs)

    def _forward(
        self, shape: PassShape, buffers: PassBuffers, returns_hidden_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Run the layers. Returns the final hidden states, and those of the aux layers if they are wanted."""
        hidden, aux = self.run_model(buffers, returns_hidden_states)
        return hidden, torch.cat(aux, dim=1) if aux else None

    def _sample(self, shape: PassShape, hidden: Tensor, inputs: PassInputs) -> Samples:
        return self._run_head_and_sampler(hidden, inputs)

    def _run_head_and_sampler(self, hidden: Tensor, inputs: PassInputs) -> Samples:
        model = self.loaded.model
        indices = inputs.logits_indices
        if model.in_order_sampler:
            vocab_size = self.loaded.vocab_size
            return Samples(
                *model.in_order_sampler(hidden, inputs.token_ids, indices, inputs.sampling, vocab_size)
            )
        return Samples(*self.loaded.kernels.sample(self._logits(hidden, indices), inputs.sampling))

    def _sample_with(
        self, processor: LogitsProcessor, shape: PassShape, hidden: Tensor, inputs: PassInputs
    ) -> Samples:
        """Sample from processed logits, a bounded number of rows at a time."""
        parts = []
        for chunk in self._chunks(shape.samples):
            rows = slice(chunk.start, chunk.stop)
            sampling = SamplingMetadata(*(field[rows] for field in inputs.sampling))
            raw_logits = self._chunk_logits(shape, hidden, inputs, chunk)
            logits = processor.apply(raw_logits, sampling.positions, rows)
            tokens, confidences = self.loaded.kernels.sample(logits, sampling)
            parts.append((tokens, confidences, processor.logprobs(raw_logits, tokens, rows)))
        return Samples(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def _chunks(self, num_samples: int) -> list[range]:
        """Divide a pass's samples into the chunks that the logits processors take at once."""
        starts = range(0, num_samples, self._chunk_size)
        return [range(start, min(start + self._chunk_size, num_samples)) for start in starts]

    def _chunk_logits(self, shape: PassShape, hidden: Tensor, inputs: PassInputs, chunk: range) -> Tensor:
        """Compute the logits of one chunk of samples, [rows, vocabulary]."""
        return self._logits(hidden, inputs.logits_indices[chunk.start : chunk.stop])

    def _logits(self, hidden: Tensor, indices: Tensor) -> Tensor:
        return self.loaded.model.logits(hidden.index_select(0, indices))[:, : self.loaded.vocab_size]


def logits_chunk_size(vocab_size: int) -> int:
    """The most rows of logits that the logits processors take at once."""
    return max(_MAX_LOGITS // vocab_size // _ROW_ALIGNMENT, 1) * _ROW_ALIGNMENT
