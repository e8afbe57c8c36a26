"""Drafts with Medusa's heads, which keep nothing from one step to the next."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.engine.spec.interface import Ask, Draft
from leadout.engine.worker.passes import draws_of
from leadout.models.drafters.medusa import Medusa
from leadout.policy.costs import CostCurve


class HeadsDrafter:
    def __init__(self, network: Medusa, most_requests: int) -> None:
        """Its costs are those of one head, by the requests in a pass."""
        self._network = network

        def time_pass(tokens: int, cached: int) -> float:
            rows, began = min(tokens, most_requests), time.perf_counter()
            self._draw(
                torch.zeros(rows, network.hidden_size, device=network.kernels.device),
                [(0, 0, 1, 0, 0)] * rows,
            )
            return (time.perf_counter() - began) * tokens / rows

        time_pass(1, 0)
        self.costs = CostCurve.measure(time_pass, 0)

    def propose(self, asks: Sequence[Ask]) -> list[Draft]:
        states = {at: ask.features.rows[-1] for at, ask in enumerate(asks) if ask.features and ask.block_size}
        drafts = [Draft()] * len(asks)
        if not states:
            return drafts
        heads = max(asks[at].block_size for at in states)
        draws = [
            (*asks[at].sampling, asks[at].offset + len(asks[at].tokens) + head)
            for at in states
            for head in range(heads)
        ]
        for at, tokens, confidences in zip(
            states, *self._draw(torch.stack([*states.values()]), draws), strict=True
        ):
            drafts[at] = Draft(tokens[: asks[at].block_size], confidences[: asks[at].block_size])
        return drafts

    def release(self, request_id: str) -> None:
        pass

    @torch.inference_mode()
    def _draw(self, states: Tensor, draws: Sequence[Sequence[float]]) -> list[list[list]]:
        """Tokens, then confidences, by state and head."""
        kernels = self._network.kernels
        logits = self._network.logits_by_head(states, len(draws) // len(states)).flatten(0, 1)
        fields = draws_of(
            draws, lambda column, dtype: torch.tensor(column, dtype=dtype, device=kernels.device)
        )
        return [each.view(len(states), -1).tolist() for each in kernels.sample(logits, fields)]
