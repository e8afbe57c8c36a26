"""`method: medusa`. A head for each position reads the target's last hidden state, and nothing is cached."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.spec.model_proposer import InlineProposer
from leadout.engine.step_plan import ProposalRequest
from leadout.engine.worker.buckets import ListWork, buckets_up_to
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.weight_update import WeightUpdate
from leadout.kernels.interface import SamplingMetadata
from leadout.models.drafters.medusa import Medusa
from leadout.policy.costs import CostCurve


class MedusaProposer(InlineProposer):
    """Drafts with Medusa's heads, each of which predicts one position from the target's last hidden state.

    Its `costs` give the time of one head, by the number of requests.
    """

    hidden_states: HiddenStateBuffer

    def __init__(self, network: Medusa, batch: InputBatch, hidden_states: HiddenStateBuffer) -> None:
        super().__init__(batch)
        self._network = network
        self.hidden_states = hidden_states
        self._drafts_by_num_heads = {
            num_heads: ListWork(batch.stream, partial(self._draft, num_heads))
            for num_heads in range(batch.largest_block, 0, -1)
        }
        if batch.uses_graphs:
            for work in self._drafts_by_num_heads.values():
                work.capture(buckets_up_to(batch.num_rows))
        self._time_one_head(1, 0)  # compiles the kernels
        self.costs = CostCurve.measure(self._time_one_head, 0)

    def submit(self, requests: list[ProposalRequest]) -> None:
        rows = np.array([request.sequence.row for request in requests], np.int64)
        num_heads = max(request.block_size for request in requests)
        self._drafts_by_num_heads[num_heads].submit(rows)
        for request in requests:
            request.num_drafted = request.block_size

    def update_weights(self, update: WeightUpdate) -> Iterator[None]:
        return update.overwrite_model(self._network)

    def _draft(self, num_heads: int, rows: Tensor) -> None:
        """Sample `num_heads` draft tokens for each of these rows, and write them to the input batch."""
        state = self.batch.state
        positions, tokens, confidences = self._sample(rows, num_heads)
        state.token_ids[rows[:, None], positions] = tokens.int()
        state.draft_token_ids[rows, :num_heads] = tokens
        state.draft_confidences[rows, :num_heads] = confidences
        state.num_draft_tokens.index_fill_(0, rows, num_heads)

    def _sample(self, rows: Tensor, num_heads: int) -> tuple[Tensor, Tensor, Tensor]:
        """The positions, tokens and confidences of the rows' blocks, each [rows, heads]."""
        state = self.batch.state
        ring_size = self.hidden_states.ring_size
        lengths = state.num_tokens[rows]
        # The newest token has not been through the target, so the last hidden state is the one before it.
        last_states = self.hidden_states.tensor[rows * ring_size + (lengths - 2) % ring_size]
        logits = self._network.logits_by_head(last_states, num_heads).flatten(0, 1)
        positions = lengths[:, None] + torch.arange(num_heads, device=rows.device)
        sample_rows = rows[:, None].expand_as(positions).flatten()
        settings = (state.temperatures, state.top_ks, state.top_ps, state.seeds)
        temperatures, top_ks, top_ps, seeds = (setting[sample_rows] for setting in settings)
        metadata = SamplingMetadata(temperatures, top_ks, top_ps, seeds, positions.flatten())
        tokens, confidences = self._network.kernels.sample(logits, metadata)
        return positions, tokens.view_as(positions), confidences.view_as(positions)

    def _time_one_head(self, num_requests: int, cached: int) -> float:
        """Return the seconds that one head takes for `num_requests`. It has no use for `cached`."""
        stream = self.batch.stream
        rows = np.arange(min(num_requests, self.batch.num_rows))
        started_at = time.perf_counter()
        self._drafts_by_num_heads[1].submit(rows)
        stream.download(list)()
        return (time.perf_counter() - started_at) * num_requests / len(rows)
