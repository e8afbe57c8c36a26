"""What the methods have in common in training."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import save_file
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.kernels.interface import Matrix
from leadout.models.drafters.network import TargetEmbeddings
from leadout.training.design import DrafterDesign
from leadout.training.feature_cache import Example
from leadout.training.frozen_target import FrozenTarget
from leadout.training.weights import TrainableWeights


class DrafterFolder(Protocol):
    """A folder that a drafter can be saved in."""

    path: Path

    def write_atomically(self, path: Path, save: Callable[[Path], object]) -> None:
        """Have `save` write a file, which a reader finds at `path` whole or not at all."""


class TrainableDrafter(ABC):
    """A drafter in training. Its embedding and LM heads are frozen: one would cost more than all the rest."""

    lm_heads: list[Tensor]  # for each draft position, [draft vocabulary, hidden size]; often all the same

    def __init__(self, design: DrafterDesign, target: FrozenTarget) -> None:
        self.design = design
        self.target = target
        self.block_size = design.block_size
        self.device = target.kernels.device
        self._config = design.drafter.config
        target_vocab_size = len(target.lm_head)
        # The target's token id for each row of an LM head. `_set_up_frozen_weights` may choose other ones.
        self.vocabulary: Tensor = torch.arange(target_vocab_size, device=self.device)

        initial_weights = None
        if design.initial:
            initial_weights = design.initial.weights(target.kernels, TensorParallelGroup())  # type: ignore[arg-type]
        frozen_weights = self._set_up_frozen_weights()
        self.weights = TrainableWeights(target.kernels, frozen_weights, initial_weights, self._init_weight)
        self._build_network([])  # this creates the parameters

        self.vocabulary = self.vocabulary[: len(self.lm_heads[0])]
        # For each of the target's tokens, whether the drafter can propose it, and its row in an LM head.
        self.in_vocabulary = torch.zeros(target_vocab_size, dtype=torch.bool)
        self.in_vocabulary[self.vocabulary.cpu()] = True
        self._head_rows = torch.zeros(target_vocab_size, dtype=torch.int64, device=self.device)
        self._head_rows[self.vocabulary] = torch.arange(len(self.vocabulary), device=self.device)

        # The channels of the target's hidden states differ by orders of magnitude. A new input projection is
        # trained on them divided by their RMS, and that division is folded into its weights as it is saved.
        self._input_scale: Tensor | float = 1.0 if design.initial else target.hidden_state_rms[:-1].flatten()

    @abstractmethod
    def forward(self, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
        """Draft a block after each anchor, with teacher forcing. `anchors` has a tensor for each example.

        Returns the hidden state that each draft token is sampled from: [anchors, block size, hidden size].
        """

    @abstractmethod
    def _set_up_frozen_weights(self) -> dict[str, Tensor]:
        """Set `lm_heads`, and return by name the tensors that are saved with the drafter but not trained."""

    def compute_logits(self, hidden_states: Tensor, token_ids: Tensor) -> Tensor:
        """The logits for `token_ids` only: [anchors, block size, hidden size] to [..., len(token_ids)]."""
        linear = self.target.kernels.linear
        rows = self._head_rows[token_ids]
        narrowed = {head: Matrix(head[rows].float(), len(rows)) for head in set(self.lm_heads)}
        if len(narrowed) == 1:
            return self.scale_logits(linear(hidden_states, narrowed[self.lm_heads[0]]))
        logits = [
            linear(at_position, narrowed[head])
            for at_position, head in zip(hidden_states.unbind(1), self.lm_heads, strict=True)
        ]
        return self.scale_logits(torch.stack(logits, dim=1))

    def scale_logits(self, logits: Tensor) -> Tensor:
        """Apply any multiplier or soft cap that follows the LM head."""
        return logits

    def save(self, folder: DrafterFolder) -> None:
        """Write the drafter's weights and config.json, in its method's published layout."""
        tensors = self.weights.state_dict()
        if "fc.weight" in tensors:
            tensors["fc.weight"] = tensors["fc.weight"] / self._input_scale
        # A view must not take its whole fused parameter along, and a tensor with several names stays one.
        copies = {}
        for tensor in set(tensors.values()):
            dtype = self.design.drafter.dtype if tensor.is_floating_point() else tensor.dtype
            copies[tensor] = tensor.to("cpu", dtype, copy=True)
        self._write_weights(folder, {name: copies[tensor] for name, tensor in tensors.items()})
        config = json.dumps(self.design.config, indent=2)
        folder.write_atomically(folder.path / "config.json", lambda path: path.write_text(config))

    @torch.no_grad()
    def load(self, checkpoint: Checkpoint) -> None:
        """Take the trainable weights from a saved drafter of the same design."""
        files = checkpoint.fetch_weights()
        for name, view in self.weights.unfused().items():
            view.copy_(files.read(name))
            if name == "fc.weight":
                view.mul_(self._input_scale)

    def _write_weights(self, folder: DrafterFolder, tensors: dict[str, Tensor]) -> None:
        weights_path = folder.path / "model.safetensors"
        folder.write_atomically(weights_path, lambda path: save_file(tensors, path, {"format": "pt"}))

    def _init_weight(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The initial value of one of a new drafter's tensors."""
        if name in ("norm.weight", "model.norm.weight"):
            # So that the frozen LM head gets inputs of about the magnitude that it was trained on.
            return self.target.hidden_state_rms[-1].cpu() / 2
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        weight = torch.randn(shape) * shape[1] ** -0.5
        if name.endswith(("o_proj.weight", "down_proj.weight", "linear.weight")):
            return weight * self._residual_init_scale()
        return weight

    def _residual_init_scale(self) -> float:
        """The magnitude of what a new layer adds to the residual stream."""
        return 0.3

    def _load_frozen(self, name: str, default: Tensor) -> Tensor:
        """The initial drafter's matrix of this name, or `default` for a new drafter."""
        if self.design.initial:
            return self.target.load_matrix(self.design.initial, name)
        return default

    def _build_network(self, examples: Sequence[Example]) -> Any:
        """Build the serving network on the trainable weights, with a RoPE table that covers the examples."""
        max_length = max((len(example.tokens) for example in examples), default=0) + self.block_size
        network: Any = self.design.drafter.build(self._config, self.weights, max_length)
        embedding = self.target.embedding
        lm_head = self.target.lm_head
        network.target_embeddings = TargetEmbeddings(
            Matrix(embedding, len(embedding)), Matrix(lm_head, len(lm_head))
        )
        return network

    def _project_hidden_states(self, network: Any, examples: Sequence[Example]) -> Tensor:
        """Project the target's auxiliary hidden states for the network: [trunk rows, hidden size]."""
        aux_hidden_states = torch.cat([example.hidden_states[:, :-1] for example in examples]).to(self.device)
        return network.projection(aux_hidden_states.flatten(1).float() / self._input_scale)
