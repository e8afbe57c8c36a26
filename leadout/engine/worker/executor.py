"""Runs one pass of a model on its device, on every rank: from flat inputs to sampled tokens."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.kv_cache.spec import LayerStorage, layer_kind
from leadout.engine.worker.logits_processor import LogitsProcessor, SampleOptions
from leadout.engine.worker.pass_buffers import PassBuffers, PassShape
from leadout.engine.worker.stream import Stream
from leadout.kernels.interface import Kernels, SamplingMetadata
from leadout.kernels.step import PassInputs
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
    logprobs: Tensor | None = None  # from `LogitsProcessor.logprobs`


class PassOutput(NamedTuple):
    """The tensors of a pass. The executor's next pass may overwrite them."""

    inputs: PassInputs
    samples: Samples
    aux_hidden_states: Tensor | None  # [tokens, aux layers * width], if they were asked for


class CacheCopies(NamedTuple):
    """Pages, or recurrent state slots, to copy within a model's cache."""

    by_kind: dict[int, np.ndarray]  # for each kind of layer, [2, copies]: the sources, and their destinations


class Executor:
    """Runs a model's passes eagerly, launching each kernel from Python.

    Its methods run as work on the stream.
    """

    def __init__(self, loaded: ModelOnDevice) -> None:
        self.loaded = loaded
        self._layer_kinds = [layer_kind(layer.shape) for layer in loaded.storage]
        self.kinds = sorted(set(self._layer_kinds))
        allocate = partial(PassBuffers.allocate, kinds=self.kinds, device=loaded.kernels.device)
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
        buffers = self._buffers_for(shape)
        fill(buffers)
        self._broadcast(shape, buffers, processor is not None)
        hidden, aux_hidden_states = self._forward(shape, buffers, hidden_states, returns_hidden_states)
        if not shape.samples:
            samples = Samples(buffers.inputs.logits_indices, buffers.inputs.sampling.temperatures)
        elif processor:
            samples = self._sample_with(processor, hidden, buffers.inputs, shape.samples)
        else:
            samples = self._sample(shape, hidden, buffers.inputs)
        return PassOutput(buffers.inputs, samples, aux_hidden_states)

    def copy_cache(self, copies: CacheCopies) -> None:
        """Copy pages and recurrent state slots in every layer, on every rank."""
        group = self.loaded.group
        if group.rank == 0:
            group.broadcast(copies)
        indices = {kind: self.loaded.stream.upload(array) for kind, array in copies.by_kind.items()}
        for kind, layer in zip(self._layer_kinds, self.loaded.storage, strict=True):
            sources, destinations = indices[kind]
            for tensor in layer.tensors:
                # torch cannot index every 8-bit float type.
                indexable = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
                indexable.index_copy_(0, destinations, indexable.index_select(0, sources))

    def follow(self) -> NoReturn:
        """On a rank other than 0: run every pass that rank 0 does. Raises EOFError once that has gone."""
        stream = self.loaded.stream
        while True:
            message = self.loaded.group.receive()
            if isinstance(message, CacheCopies):
                stream.submit(partial(self.copy_cache, message))
                continue
            shape, has_processor = message
            # Only rank 0's samples count. But the head gathers from every rank, so each takes the same path.
            processor = (
                LogitsProcessor(stream, None, [SampleOptions()] * shape.samples) if has_processor else None
            )
            stream.submit(partial(self.run, shape, lambda buffers: None, processor=processor))

    def _buffers_for(self, shape: PassShape) -> PassBuffers:
        return self._recent_buffers(shape)

    def _broadcast(self, shape: PassShape, buffers: PassBuffers, has_processor: bool) -> None:
        """Give the other ranks this pass's shape from the host, and its inputs from device to device."""
        group = self.loaded.group
        if group.size == 1:
            return
        if group.rank == 0:
            group.broadcast((shape, has_processor))
        for tensor in (buffers.packed, *buffers.page_tables.values()):
            group.broadcast_tensor(tensor)

    def _forward(
        self,
        shape: PassShape,
        buffers: PassBuffers,
        hidden_states: Tensor | None,
        returns_hidden_states: bool,
    ) -> tuple[Tensor, Tensor | None]:
        """Run the layers. Returns the final hidden states, and those of the aux layers if they are wanted."""
        if hidden_states is not None:
            hidden_states = hidden_states.index_select(0, buffers.inputs.hidden_state_indices)
        aux_layers = self.loaded.aux_layers if returns_hidden_states else ()
        hidden, aux = self.loaded.model.forward(self._model_inputs(buffers, hidden_states), aux_layers)
        return hidden, torch.cat(aux, dim=1) if aux else None

    def _model_inputs(self, buffers: PassBuffers, hidden_states: Tensor | None) -> Inputs:
        """Pair each layer's cache with the batch of its kind, as the model's `forward` takes them."""
        batches = {kind: buffers.batch(kind) for kind in self.kinds}
        cache = [
            LayerCache(batches[kind], layer.tensors)
            for kind, layer in zip(self._layer_kinds, self.loaded.storage, strict=True)
        ]
        return Inputs(buffers.inputs.token_ids, buffers.inputs.positions, cache, hidden_states)

    def _sample(self, shape: PassShape, hidden: Tensor, inputs: PassInputs) -> Samples:
        logits = self._logits(hidden, inputs.logits_indices)
        return Samples(*self.loaded.kernels.sample(logits, inputs.sampling))

    def _sample_with(
        self, processor: LogitsProcessor, hidden: Tensor, inputs: PassInputs, num_samples: int
    ) -> Samples:
        """Sample from processed logits, a bounded number of rows at a time."""
        chunk = max(_MAX_LOGITS // self.loaded.vocab_size // _ROW_ALIGNMENT, 1) * _ROW_ALIGNMENT
        parts = []
        for first in range(0, num_samples, chunk):
            rows = slice(first, min(first + chunk, num_samples))
            sampling = SamplingMetadata(*(field[rows] for field in inputs.sampling))
            raw_logits = self._logits(hidden, inputs.logits_indices[rows])
            logits = processor.apply(raw_logits, sampling.positions, rows)
            tokens, confidences = self.loaded.kernels.sample(logits, sampling)
            parts.append((tokens, confidences, processor.logprobs(raw_logits, tokens, rows)))
        return Samples(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def _logits(self, hidden: Tensor, indices: Tensor) -> Tensor:
        return self.loaded.model.logits(hidden.index_select(0, indices))[:, : self.loaded.vocab_size]
