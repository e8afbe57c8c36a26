"""EAGLE-3 in training: one layer, unrolled over its own hidden states as it is when it drafts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from leadout.training.feature_cache import Example
from leadout.training.methods.base import DrafterFolder, TrainableDrafter
from leadout.training.methods.tree_inputs import TreeInputs


class TrainableEagle3(TrainableDrafter):
    """Trains EAGLE-3, with a pass for each draft position that takes the last pass's hidden states."""

    def forward(self, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
        network = self._build_network(examples)
        inputs = TreeInputs(network, examples, anchors)
        # A row pairs a hidden state with the next token, so an anchor is the input of the row before it.
        trunk = inputs.trunk(token_shift=1, hidden_states=self._project_hidden_states(network, examples))
        output, (feedback,) = network.forward(trunk, network.aux_layers)
        anchor_rows = inputs.trunk_rows(torch.tensor([-1]))[:, 0]
        outputs = [output[anchor_rows]]
        feedback = feedback[anchor_rows]
        for offset in range(self.block_size - 1):
            branches = inputs.branches(torch.tensor([offset]), token_shift=1, hidden_states=feedback)
            output, (feedback,) = network.forward(branches, network.aux_layers)
            outputs.append(output)
        return torch.stack(outputs, dim=1)

    def _set_up_frozen_weights(self) -> dict[str, Tensor]:
        frozen: dict[str, Tensor] = {}
        if self._config.maps_tokens:
            frozen |= self._set_up_draft_vocabulary()
        if self._config.own_embedding:
            frozen["embed_tokens.weight"] = self._load_frozen("embed_tokens.weight", self.target.embedding)
        lm_head = self._load_frozen("lm_head.weight", self.target.lm_head[self.vocabulary])
        frozen["lm_head.weight"] = lm_head
        self.lm_heads = [lm_head] * self.block_size
        return frozen

    def _set_up_draft_vocabulary(self) -> dict[str, Tensor]:
        """Narrow `vocabulary` to the initial drafter's, or else to the most frequent tokens.

        Returns `d2t`, the offset from each draft id to the target's, and `t2d`, a mask of the target's ids.
        """
        size = self._config.draft_vocab_size
        draft_ids = self.vocabulary[:size]
        if self.design.initial:
            self.vocabulary = draft_ids + self.design.initial.fetch_weights().read("d2t").to(self.device)
        else:
            self.vocabulary = self.target.tokens_by_frequency[:size].sort().values.to(self.device)
        in_vocabulary = torch.zeros(len(self.target.lm_head), dtype=torch.bool)
        in_vocabulary[self.vocabulary.cpu()] = True
        return {"d2t": self.vocabulary - draft_ids, "t2d": in_vocabulary}

    def _write_weights(self, folder: DrafterFolder, tensors: dict[str, Tensor]) -> None:
        is_speculators_layout = "transformer_layer_config" in self.design.config
        if not is_speculators_layout and self._config.num_hidden_layers == 1:  # SpecForge's name for it
            tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        super()._write_weights(folder, tensors)
