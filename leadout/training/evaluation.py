"""Measures a drafter's acceptance on held-out examples, as the server would see it.

Each reply is replayed from anchor to anchor. Draft tokens are sampled by the serving kernels, over the whole
LM head and with the request's own noise, and a draft token is accepted if it is the reply's next token.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from leadout.kernels.backends import kernels_for
from leadout.kernels.interface import SamplingMetadata
from leadout.training.feature_cache import Example
from leadout.training.methods import TrainableDrafter

_ANCHORS_PER_PASS = 128
_METADATA_DTYPES = (
    torch.float32,
    torch.int64,
    torch.float32,
    torch.int64,
    torch.int64,
)  # of `SamplingMetadata`


@dataclass
class AcceptanceStats:
    """Counts over speculative steps. The field names are stored in a run's checkpoint."""

    accepted: list[int]  # for each draft position, the steps in which its draft token was accepted
    steps: int = 0

    def __add__(self, other: "AcceptanceStats") -> "AcceptanceStats":
        accepted = [first + second for first, second in zip(self.accepted, other.accepted, strict=True)]
        return AcceptanceStats(accepted, self.steps + other.steps)

    @property
    def num_tokens(self) -> int:
        return self.steps + sum(self.accepted)

    def add_step(self, num_accepted: int) -> None:
        self.steps += 1
        for position in range(num_accepted):
            self.accepted[position] += 1

    def speed_up(self, step_seconds: Sequence[float], block_size: int) -> float:
        """The speed over bypass at a block size. `step_seconds` has a step's time at each size from 0."""
        return self.tokens_per_step(block_size) * step_seconds[0] / step_seconds[block_size]

    def best_block_size(self, step_seconds: Sequence[float]) -> int:
        """The block size with the highest `speed_up`, which is 0 if none pays."""
        return max(range(len(self.accepted) + 1), key=partial(self.speed_up, step_seconds))

    def best_speed_up(self, step_seconds: Sequence[float]) -> float:
        return self.speed_up(step_seconds, self.best_block_size(step_seconds))

    def tokens_per_step(self, block_size: int | None = None) -> float:
        """The mean acceptance length, with the target's own token, if blocks are cut to `block_size`."""
        return 1 + sum(self.accepted[:block_size]) / max(self.steps, 1)


class _Replay:
    """Steps through one example's reply as speculative decoding would, a draft token at a time."""

    def __init__(self, example: Example, drafter: TrainableDrafter) -> None:
        self.example = example
        self.position = example.anchors.start  # of the last token that is known
        self.draft_index = 0  # the position in its block of the next draft token
        self.finished = False
        self._drafter = drafter
        self.stats = AcceptanceStats([0] * drafter.block_size)
        self._computed_anchors = range(0)
        self._hidden_states = torch.empty(0)  # [computed anchors, block size, hidden size]
        self._start_step()

    @property
    def hidden_state(self) -> Tensor:
        """The drafter's hidden state, [hidden size], from which the next draft token is sampled."""
        anchor = self.position - self.draft_index
        return self._hidden_states[anchor - self._computed_anchors.start, self.draft_index]

    def verify(self, draft_token: int) -> None:
        """Accept or reject the next draft token, and move on to the one after."""
        if draft_token == self.example.tokens[self.position + 1]:
            self.stats.accepted[self.draft_index] += 1
            self.position += 1
            self.draft_index += 1
            if self.draft_index < self._drafter.block_size and self._can_draft():
                return
        self.position += 1  # the target supplies the token that ends a step
        self._start_step()

    def _can_draft(self) -> bool:
        """Whether the next token can be a draft token. A reply's last token is always the target's own."""
        return self.position + 1 < self.example.anchors.stop

    def _start_step(self) -> None:
        """Begin the step that is anchored at the current position, or finish if there is nothing to draft."""
        end = self.example.anchors.stop
        self.draft_index = 0
        if self.position < end:
            self.stats.steps += 1
        if not self._can_draft():
            self.finished = True
        elif self.position not in self._computed_anchors:
            self._computed_anchors = range(self.position, min(self.position + _ANCHORS_PER_PASS, end))
            anchors = torch.tensor(self._computed_anchors)
            self._hidden_states = self._drafter.forward([self.example], [anchors])


class Evaluator:
    """Measures the acceptance of a drafter in training, by replaying examples as speculative decoding."""

    def __init__(self, drafter: TrainableDrafter) -> None:
        self._drafter = drafter
        self._kernels = kernels_for(drafter.device, drafter.target.checkpoint.dtype)
        self._packed_heads = {head: self._kernels.pack(head.cpu()) for head in set(drafter.lm_heads)}

    @torch.no_grad()
    def evaluate(self, examples: Sequence[Example]) -> list[AcceptanceStats]:
        """Return each example's acceptance. They advance together, to share each read of the LM head."""
        all_replays = [_Replay(example, self._drafter) for example in examples]
        while True:
            replays = [replay for replay in all_replays if not replay.finished]
            if not replays:
                return [replay.stats for replay in all_replays]
            draft_tokens = self._sample(replays, self._compute_logits(replays))
            for replay, draft_token in zip(replays, draft_tokens, strict=True):
                replay.verify(draft_token)

    def _compute_logits(self, replays: Sequence[_Replay]) -> Tensor:
        """Each replay's next logits, [replays, target vocabulary], with -inf outside the draft vocabulary."""
        drafter = self._drafter
        rows_by_head: dict[Tensor, list[int]] = defaultdict(list)
        for row, replay in enumerate(replays):
            rows_by_head[drafter.lm_heads[replay.draft_index]].append(row)
        logits = torch.full((len(replays), len(drafter.in_vocabulary)), -torch.inf, device=drafter.device)
        for head, rows in rows_by_head.items():
            hidden_states = torch.stack([replays[row].hidden_state for row in rows])
            head_logits = drafter.scale_logits(self._kernels.linear(hidden_states, self._packed_heads[head]))
            logits[torch.tensor(rows)[:, None], drafter.vocabulary] = head_logits[
                :, : len(drafter.vocabulary)
            ]
        return logits

    def _sample(self, replays: Sequence[_Replay], logits: Tensor) -> list[int]:
        """Sample each replay's next draft token, with the noise that the target had at that position."""
        rows = [
            (*replay.example.sampling, replay.example.num_omitted + replay.position + 1) for replay in replays
        ]
        columns = zip(*rows, strict=True)
        fields = [
            torch.tensor(column, dtype=dtype, device=logits.device)
            for column, dtype in zip(columns, _METADATA_DTYPES, strict=True)
        ]
        return self._kernels.sample(logits, SamplingMetadata(*fields))[0].tolist()
