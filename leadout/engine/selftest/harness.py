"""Drives one attention layer or one Gated DeltaNet layer on any back end, with no engine around it.

Memory that a kernel should not read holds NaN, so that reading it shows in the result.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import AttentionParams, Batch, DeltaShape, DeltaWeights, Kernels, StateSlot


class AttentionHarness:
    """Caches some sequences on scattered pages, and then attends from any of their tokens.

    `qkv` has [length, heads + 2 * KV heads, head size] for each sequence. Pages and RoPE's angles are seeded,
    so two harnesses on different back ends can be compared.
    """

    def __init__(
        self,
        kernels: Kernels,
        qkv: Sequence[Tensor],
        kv_heads: int,
        cache_dtype: torch.dtype,
        params: AttentionParams | None = None,
        rotary_dim: int | None = None,
    ) -> None:
        head_size = qkv[0].shape[2]
        if params is None:
            params = AttentionParams(head_size**-0.5)
        if params.sinks is not None:
            params = params._replace(sinks=params.sinks.to(kernels.device))
        if rotary_dim is None:
            rotary_dim = head_size
        self._kernels = kernels
        self._params = params
        self._lengths = [len(sequence) for sequence in qkv]

        generator = torch.Generator().manual_seed(0)
        pages_per_sequence = math.ceil(max(self._lengths) / PAGE_SIZE)
        num_pages = len(qkv) * pages_per_sequence
        self._page_tables = torch.randperm(num_pages, generator=generator).view(-1, pages_per_sequence)
        self._nan_page = num_pages  # one more, which is never written
        self._pages = kernels.allocate_pages(num_pages + 1, kv_heads, head_size, cache_dtype)
        for cache in self._pages:
            cache.view(torch.uint8).fill_(255)  # NaN in every format

        batch = self._make_batch(dict(enumerate(self._lengths)), skip_last=0, padding=1)
        angles = 7 * torch.rand(len(batch.slots), rotary_dim // 2, generator=generator)
        cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(kernels.device)
        padding_token = qkv[0][:1]
        rows = torch.cat([*qkv, padding_token]).to(kernels.device)
        queries = kernels.rope_and_cache(rows, cos_sin, batch, self._pages)
        *self.queries, self._padding_query = queries.split([*self._lengths, 1])

    def attend(self, query_lengths: Mapping[int, int], skip_last: int = 0, padding: int = 0) -> Tensor:
        """Attend from the last tokens of some sequences, given as {sequence: number of tokens}.

        Each sequence is taken to end `skip_last` tokens early. The batch gets `padding` padding tokens, and
        as many empty sequences.
        """
        queries = []
        for sequence, count in query_lengths.items():
            end = self._lengths[sequence] - skip_last
            queries.append(self.queries[sequence][end - count : end])
        queries += [self._padding_query] * padding

        batch = self._make_batch(query_lengths, skip_last, padding)
        window = self._params.window
        if window:
            for row in range(len(query_lengths)):
                first_position = int(batch.positions[batch.starts[row]])
                pages_before_window = max(first_position - window + 1, 0) // PAGE_SIZE
                batch.page_tables[row, :pages_before_window] = self._nan_page
        return self._kernels.attend(torch.cat(queries), batch, self._pages, self._params)

    def _make_batch(self, query_lengths: Mapping[int, int], skip_last: int, padding: int) -> Batch:
        positions = []
        slots = []
        for sequence, count in query_lengths.items():
            end = self._lengths[sequence] - skip_last
            span = torch.arange(end - count, end)
            positions.append(span)
            slots.append(self._page_tables[sequence, span // PAGE_SIZE] * PAGE_SIZE + span % PAGE_SIZE)
        all_positions = pad(torch.cat(positions), [0, padding])
        batch = Batch(
            token_ids=torch.zeros_like(all_positions),
            positions=all_positions,
            slots=pad(torch.cat(slots), [0, padding], value=-1),
            starts=_starts(list(query_lengths.values()), padding),
            page_tables=pad(self._page_tables[list(query_lengths)], [0, padding, 0, padding]),
        )
        return _to_device(batch, self._kernels.device)


class DeltaHarness:
    """A Gated DeltaNet layer with seeded weights, state slots 0 and 1, and snapshot slot 2."""

    def __init__(self, kernels: Kernels, shape: DeltaShape, max_draft_tokens: int = 3) -> None:
        generator = torch.Generator().manual_seed(0)
        convolution = torch.randn(shape.channels, shape.conv_kernel_size, generator=generator)
        decay_rates = torch.randn(shape.value_heads, generator=generator).exp() / 9
        decay_biases = torch.randn(shape.value_heads, generator=generator)
        device = kernels.device
        self._kernels = kernels
        self._weights = DeltaWeights(convolution.to(device), decay_rates.to(device), decay_biases.to(device))
        self.states = kernels.allocate_states(shape, 2, 1, max_draft_tokens)
        for state in self.states:
            state.fill_(torch.nan)

    def run(self, sequences: Sequence[tuple[StateSlot, Tensor]], padding: int = 0) -> Tensor:
        """Run one pass. Each sequence is its `StateSlot` and its inputs, [tokens, channels + 2 * heads]."""
        device = self._kernels.device
        inputs = [rows for _, rows in sequences]
        # An extra column makes `x` a strided view, as it is in a model.
        x = pad(torch.cat(inputs), [0, 1, 0, padding]).to(device)[:, :-1]
        state_slots = torch.tensor([state_slot for state_slot, _ in sequences])
        unused = torch.zeros(len(x), dtype=torch.int64)
        batch = Batch(
            token_ids=unused,
            positions=unused,
            slots=unused,
            starts=_starts([len(rows) for rows in inputs], padding),
            page_tables=pad(state_slots, [0, 0, 0, padding]),
        )
        return self._kernels.gated_delta(x, self._weights, _to_device(batch, device), self.states)


def _starts(query_lengths: list[int], padding: int) -> Tensor:
    """Return `Batch.starts` for sequences with these numbers of tokens, followed by empty ones."""
    return torch.tensor(list(accumulate(query_lengths + [0] * padding, initial=0)))


def _to_device(batch: Batch, device: torch.device) -> Batch:
    return Batch(*(field.to(device) for field in batch))
