"""Medusa in training: a head for each draft position, all on the target's final hidden state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.training.feature_cache import Example
from leadout.training.methods.base import DrafterFolder, TrainableDrafter


class TrainableMedusa(TrainableDrafter):
    """Trains the residual blocks of Medusa's heads. Their LM heads stay frozen."""

    def forward(self, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
        network = self._build_network([])
        # The heads take the hidden state that the anchor was sampled from.
        final_hidden_states = [
            example.hidden_states[example_anchors - 1, -1]
            for example, example_anchors in zip(examples, anchors, strict=True)
        ]
        inputs = torch.cat(final_hidden_states).to(self.device).float()
        return torch.stack([network.hidden(inputs, head) for head in range(self.block_size)], dim=1)

    def _set_up_frozen_weights(self) -> dict[str, Tensor]:
        names = [f"{head}.{self._config.medusa_num_layers}.weight" for head in range(self.block_size)]
        frozen = {name: self._load_frozen(name, self.target.lm_head) for name in names}
        self.lm_heads = list(frozen.values())
        return frozen

    def _residual_init_scale(self) -> float:
        return 1.0  # a head has to undo the target's own prediction

    def _write_weights(self, folder: DrafterFolder, tensors: dict[str, Tensor]) -> None:
        folder.write_atomically(folder.path / "medusa_lm_head.pt", lambda path: torch.save(tensors, path))
