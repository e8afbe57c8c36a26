"""Replays passes as CUDA graphs, because launching a model's kernels takes longer than running them.

A pass is two graphs: the layers, padded to a bucket of tokens, and the head with the sampler, padded to a
bucket of samples. How the tokens divide among sequences is only data, so one graph serves decoding,
verification at any block size, drafting and prefill.
"""

from bisect import bisect_left
from functools import cache, partial

import torch
from torch import Tensor

from leadout.engine.kv_cache.spec import RECURRENT
from leadout.engine.worker.executor import Executor, ModelOnDevice, Samples
from leadout.engine.worker.pass_buffers import PassBuffers, PassShape
from leadout.kernels.step import PassInputs

_BUCKETS = (
    1,
    2,
    4,
    8,
    *range(16, 128, 16),
    *range(128, 256, 32),
    *range(256, 1024, 64),
    *range(1024, 2049, 256),
)


class GraphExecutor(Executor):
    """Runs passes by replaying CUDA graphs, which it captures as it is built.

    A pass that is too large for every graph runs eagerly.
    """

    def __init__(self, loaded: ModelOnDevice, capacity: PassShape) -> None:
        super().__init__(loaded)
        self._token_buckets = _buckets_up_to(capacity.tokens)
        self._sample_buckets = _buckets_up_to(capacity.samples)
        self._capacity = capacity._replace(tokens=self._token_buckets[-1], samples=self._sample_buckets[-1])
        self._views = cache(self._narrow)

        device = loaded.kernels.device
        max_tokens = self._capacity.tokens
        self._buffers = PassBuffers.allocate(self._capacity, self.kinds, device)
        self._input_hidden_states = torch.zeros(max_tokens, loaded.model.input_hidden_size, device=device)
        self._hidden = torch.zeros(max_tokens, loaded.model.hidden_size, device=device)
        self._aux_hidden_states: Tensor | None = None  # as wide as the first pass shows that it must be
        self._tokens = torch.zeros(self._capacity.samples, dtype=torch.int64, device=device)
        self._confidences = torch.zeros(self._capacity.samples, device=device)

        # The graphs are captured on nothing but padding, which leaves the cache alone. The largest go first,
        # so that the rest fit in the memory that they took.
        self._buffers.inputs.sampling.top_ps.fill_(1)
        for kind, slots in self._buffers.slots.items():
            slots.fill_(0 if kind == RECURRENT else -1)
        with torch.inference_mode():
            self._layer_graphs = {
                size: loaded.stream.capture(partial(self._run_layers, size))
                for size in reversed(self._token_buckets)
            }
            self._head_graphs = {
                size: loaded.stream.capture(partial(self._run_head, size))
                for size in reversed(self._sample_buckets)
                if size
            }

    def _buffers_for(self, shape: PassShape) -> PassBuffers:
        """Return the graphs' fixed buffers, cut to the smallest buckets that hold `shape`, if any do."""
        if not shape.fits_in(self._capacity):
            return super()._buffers_for(shape)
        tokens = self._token_buckets[bisect_left(self._token_buckets, shape.tokens)]
        samples = self._sample_buckets[bisect_left(self._sample_buckets, shape.samples)]
        return self._views(tokens, samples)

    def _forward(
        self,
        shape: PassShape,
        buffers: PassBuffers,
        hidden_states: Tensor | None,
        returns_hidden_states: bool,
    ) -> tuple[Tensor, Tensor | None]:
        if not shape.fits_in(self._capacity):
            return super()._forward(shape, buffers, hidden_states, returns_hidden_states)
        indices = buffers.inputs.hidden_state_indices
        if hidden_states is not None:
            torch.index_select(hidden_states, 0, indices, out=self._input_hidden_states[: len(indices)])
        self._layer_graphs[len(indices)]()
        return self._hidden, self._aux_hidden_states

    def _sample(self, shape: PassShape, hidden: Tensor, inputs: PassInputs) -> Samples:
        if not shape.fits_in(self._capacity):
            return super()._sample(shape, hidden, inputs)
        size = len(inputs.logits_indices)
        self._head_graphs[size]()
        return Samples(self._tokens[:size], self._confidences[:size])

    def _narrow(self, tokens: int, samples: int) -> PassBuffers:
        """Return views of the fixed buffers for a bucket of tokens and a bucket of samples.

        They have room for no more sequences than tokens, since a pass counts at least one token for each.
        """
        return self._buffers.narrowed(tokens, min(tokens, self._capacity.sequences), samples)

    def _run_layers(self, tokens: int) -> None:
        """Run the layers on the fixed buffers, for a bucket of `tokens`. A layer graph records this."""
        model = self.loaded.model
        hidden_states = self._input_hidden_states[:tokens] if model.input_hidden_size else None
        inputs = self._model_inputs(self._views(tokens, 0), hidden_states)
        hidden, aux = model.forward(inputs, self.loaded.aux_layers)
        if self._capacity.samples:
            self._hidden[:tokens] = hidden
        if aux:
            if self._aux_hidden_states is None:
                width = sum(states.shape[1] for states in aux)
                self._aux_hidden_states = hidden.new_zeros(self._capacity.tokens, width, dtype=torch.float32)
            torch.cat(aux, dim=1, out=self._aux_hidden_states[:tokens])

    def _run_head(self, samples: int) -> None:
        """Run the head and the sampler for a bucket of `samples`. This is what a head graph records."""
        inputs = self._views(0, samples).inputs
        logits = self._logits(self._hidden, inputs.logits_indices)
        tokens, confidences = self.loaded.kernels.sample(logits, inputs.sampling)
        self._tokens[:samples] = tokens
        self._confidences[:samples] = confidences


def executor_for(loaded: ModelOnDevice, capacity: PassShape, enforce_eager: bool) -> Executor:
    """An executor with graphs, if the device, the kernels and the model all allow them."""
    can_capture = loaded.stream.captures_graphs and loaded.kernels.capturable and loaded.model.capturable
    if can_capture and not enforce_eager:
        return GraphExecutor(loaded, capacity)
    return Executor(loaded)


def _buckets_up_to(largest: int) -> list[int]:
    """Return the sizes to capture graphs for, ending with `largest` or the last of `_BUCKETS`.

    A larger pass needs no graph: the device is busy for longer than Python takes to launch its work.
    """
    largest = min(largest, _BUCKETS[-1])
    return [*(size for size in _BUCKETS if size < largest), largest]
