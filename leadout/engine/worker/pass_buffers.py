"""The size of a pass, and the tensors that hold its inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from leadout.engine import prediction
from leadout.engine.config import EngineSettings
from leadout.engine.kv_cache.spec import RECURRENT
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import Batch, SamplingMetadata, StateSlot
from leadout.kernels.step import PassInputs

_ALIGNMENT = 16  # words. Triton compiles another kernel for a pointer that is less aligned than usual.


class PassShape(NamedTuple):
    """Upper bounds on the contents of one pass."""

    tokens: int
    sequences: int
    samples: int
    pages: int  # of one sequence

    @classmethod
    def largest(cls, settings: EngineSettings, max_model_len: int, whole_blocks: bool) -> "PassShape":
        """Return the largest pass that an engine with these settings can give a model.

        `whole_blocks` is true of a model that takes a whole block in one pass: the target, or a drafter such
        as DFlash.
        """
        sequences = min(settings.max_num_seqs, settings.token_budget)
        if whole_blocks:
            draft_tokens = sequences * settings.largest_block
            if settings.largest_block < prediction.MIN_BLOCK_SIZE:
                draft_tokens += prediction.EXTRA_TOKENS_PER_STEP
            tokens = settings.token_budget + draft_tokens
        else:
            # A drafter gives each sequence a token even when a prompt has spent the budget.
            draft_tokens = 0
            tokens = settings.token_budget + sequences
        tokens = min(tokens, sequences * max_model_len)
        samples = min(sequences + draft_tokens, tokens)
        return cls(tokens, sequences, samples, math.ceil(max_model_len / PAGE_SIZE))

    def fits_in(self, capacity: "PassShape") -> bool:
        return all(needed <= available for needed, available in zip(self, capacity, strict=True))


@dataclass(frozen=True)
class PassBuffers:
    """Every input of a pass. The step kernels fill them in, and the model reads them."""

    inputs: PassInputs
    slots: dict[int, Tensor]  # [tokens] for each kind of layer. Recurrent layers do not read theirs.
    page_tables: dict[int, Tensor]  # [sequences, pages] likewise, or a `StateSlot` for each sequence
    packed: Tensor  # the memory of `inputs` and `slots`, so that one message takes them to another rank
    hidden_states: Tensor | None  # [tokens, hidden size], for a drafter that takes them

    @classmethod
    def allocate(
        cls, shape: PassShape, kinds: Sequence[int], device: torch.device, hidden_size: int = 0
    ) -> "PassBuffers":
        """Allocate zeroed buffers of exactly this shape.

        `kinds` are the model's kinds of layer, and `hidden_size` is its `input_hidden_size`.
        """
        sizes = [shape.sequences + 1] + [shape.samples] * 6 + [shape.tokens] * (3 + len(kinds))
        sizes_and_gaps = [length for size in sizes for length in (size, -size % _ALIGNMENT)]
        packed = torch.zeros(sum(sizes_and_gaps), dtype=torch.int64, device=device)
        starts, *fields = packed.split_with_sizes(sizes_and_gaps)[::2]
        logits_indices, temperatures, top_ks, top_ps, seeds, sample_positions = fields[:6]
        token_ids, positions, hidden_state_indices, *slots = fields[6:]
        sampling = SamplingMetadata(
            _as_floats(temperatures), top_ks, _as_floats(top_ps), seeds, sample_positions
        )
        inputs = PassInputs(token_ids, positions, hidden_state_indices, starts, logits_indices, sampling)
        page_tables = {
            kind: packed.new_zeros(
                shape.sequences, len(StateSlot._fields) if kind == RECURRENT else shape.pages
            )
            for kind in kinds
        }
        hidden_states = torch.zeros(shape.tokens, hidden_size, device=device) if hidden_size else None
        return cls(inputs, dict(zip(kinds, slots, strict=True)), page_tables, packed, hidden_states)

    @property
    def nbytes(self) -> int:
        tensors = [self.packed, *self.page_tables.values(), self.hidden_states]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    def gather_hidden_states(self, source: Tensor) -> None:
        """Copy each token's hidden state from the buffer that `hidden_state_indices` points into."""
        torch.index_select(source, 0, self.inputs.hidden_state_indices, out=self.hidden_states)

    def narrowed(self, tokens: int, sequences: int, samples: int) -> "PassBuffers":
        """Views of the start of each buffer."""
        inputs = PassInputs(
            self.inputs.token_ids[:tokens],
            self.inputs.positions[:tokens],
            self.inputs.hidden_state_indices[:tokens],
            self.inputs.starts[: sequences + 1],
            self.inputs.logits_indices[:samples],
            SamplingMetadata(*(field[:samples] for field in self.inputs.sampling)),
        )
        slots = {kind: kind_slots[:tokens] for kind, kind_slots in self.slots.items()}
        page_tables = {kind: table[:sequences] for kind, table in self.page_tables.items()}
        hidden_states = None if self.hidden_states is None else self.hidden_states[:tokens]
        return PassBuffers(inputs, slots, page_tables, self.packed, hidden_states)

    def batch(self, kind: int) -> Batch:
        """The batch as one kind of layer sees it."""
        inputs = self.inputs
        return Batch(
            inputs.token_ids, inputs.positions, self.slots[kind], inputs.starts, self.page_tables[kind]
        )


def _as_floats(words: Tensor) -> Tensor:
    """View the first half of an int64 tensor's memory as a float32 tensor of the same length."""
    return words.view(torch.float32)[: len(words)]
