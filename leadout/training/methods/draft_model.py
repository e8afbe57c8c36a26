"""A draft model in training: a small causal language model, which takes nothing but tokens."""

import shutil
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from leadout.training.feature_cache import Example
from leadout.training.methods.base import DrafterFolder, TrainableDrafter
from leadout.training.methods.tree_inputs import TreeInputs

_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "*tokens*.json", "*.jinja")


class TrainableDraftModel(TrainableDrafter):
    """Trains a draft model. One causal pass over each example gives the blocks of all its anchors."""

    def forward(self, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
        network = self._build_network(examples)
        inputs = TreeInputs(network, examples, anchors)
        trunk = inputs.trunk()
        trunk.token_ids.clamp_(max=self._config.vocab_size - 1)  # the target's vocabulary may be padded
        hidden_states, _ = network.forward(trunk)
        return hidden_states[inputs.trunk_rows(torch.arange(self.block_size))]

    def _set_up_frozen_weights(self) -> dict[str, Tensor]:
        embedding = self._load_frozen("model.embed_tokens.weight", self.target.embedding)
        frozen = {"model.embed_tokens.weight": embedding}
        lm_head = embedding
        if not self._config.tie_word_embeddings:
            lm_head = self._load_frozen("lm_head.weight", self.target.lm_head)
            frozen["lm_head.weight"] = lm_head
        self.lm_heads = [lm_head] * self.block_size
        return frozen

    def _residual_init_scale(self) -> float:
        return self.target.embedding_rms

    def _write_weights(self, folder: DrafterFolder, tensors: dict[str, Tensor]) -> None:
        """Write the tokenizer's files too, so that the folder is a complete model."""
        source = (self.design.initial or self.design.target).source.folder()
        tokenizer_files = {file for pattern in _TOKENIZER_FILES for file in source.glob(pattern)}
        for file in tokenizer_files:
            folder.write_atomically(folder.path / file.name, partial(shutil.copyfile, file))
        super()._write_weights(folder, tensors)
