"""How each method's network is started, driven and saved. The networks are those that serve."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.kernels.interface import Matrix
from leadout.models.drafters.network import TargetEmbeddings
from leadout.models.interface import Inputs, LayerCache
from leadout.models.layers.rope import rope_table
from leadout.training.cache import Example
from leadout.training.folder import Folder
from leadout.training.target import Target, capped
from leadout.training.trainable import TRUNK, Pages, Parameters, Tree

_TOKENIZER_FILES = ("tokenizer*", "vocab.json", "merges.txt", "*tokens*.json", "*.jinja")


class Design(NamedTuple):
    method: str
    config: dict[str, Any]  # as it is published
    network: Checkpoint  # as the server reads that
    target: Checkpoint
    start: Checkpoint | None
    guesses: int
    examples_per_step: int


class Learner(ABC):
    """Embeddings and heads stay fixed: training one would cost more than all the rest."""

    heads: list[Tensor]  # for each guess
    _stream_size = 0.3  # of what a fresh layer adds to the residual stream

    def __init__(self, design: Design, target: Target) -> None:
        self.design, self.target, self.guesses = design, target, design.guesses
        self.device, self._config = target.kernels.device, design.network.config
        self.vocabulary: Tensor = torch.arange(
            len(target.head), device=self.device
        )  # the id for each row of a head
        start = design.start.weights(target.kernels, TensorParallelGroup()) if design.start else None  # type: ignore[arg-type]
        self.weights = Parameters(target.kernels, self._fix(), start, self._fresh)
        self._network([])
        self.vocabulary = self.vocabulary[: len(self.heads[0])]
        self.known = torch.zeros(len(target.head), dtype=torch.bool)
        self.known[self.vocabulary.cpu()] = True
        self._rows = torch.zeros(len(target.head), dtype=torch.int64, device=self.device)
        self._rows[self.vocabulary] = torch.arange(len(self.vocabulary), device=self.device)
        # Features differ in size by orders of magnitude. A fresh `fc` learns from them evened out.
        self._sizes: Tensor | float = 1.0 if design.start else target.feature_sizes[:-1].flatten()

    @abstractmethod
    def hidden(self, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
        """[anchors, guesses, width]: what each guess is drawn from, if those before it were right."""

    @abstractmethod
    def _fix(self) -> dict[str, Tensor]:
        """Sets `heads`, and returns the tensors that are saved but do not learn."""

    def logits(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        """Of those tokens alone."""
        rows = {head: Matrix(head[self._rows[tokens]].float(), len(tokens)) for head in set(self.heads)}
        if len(rows) == 1:
            return self.finish(self.target.kernels.linear(hidden, rows[self.heads[0]]))
        each = zip(hidden.unbind(1), self.heads, strict=True)
        return torch.stack([self.target.kernels.linear(x, rows[head]) for x, head in each], dim=1)

    def finish(self, logits: Tensor) -> Tensor:
        return logits

    def save(self, folder: Folder) -> None:
        tensors, dtype = self.weights.named() | self.weights.fixed, self.design.network.dtype
        if "fc.weight" in tensors:
            tensors["fc.weight"] = tensors["fc.weight"] / self._sizes
        # A tensor under several names stays one, and a part of a stack leaves the rest behind.
        copies = {
            each: each.to("cpu", dtype if each.is_floating_point() else each.dtype, copy=True)
            for each in set(tensors.values())
        }
        self._write(folder, {name: copies[each] for name, each in tensors.items()})
        config = json.dumps(self.design.config, indent=2)
        folder.write(folder.path / "config.json", lambda path: path.write_text(config))

    def _write(self, folder: Folder, tensors: dict[str, Tensor]) -> None:
        folder.write(
            folder.path / "model.safetensors", lambda path: save_file(tensors, path, {"format": "pt"})
        )

    def _fresh(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name in ("norm.weight", "model.norm.weight"):  # so that the head meets what it is used to
            return self.target.feature_sizes[-1].cpu() / 2
        if len(shape) == 1:
            return torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)
        adds_to_stream = name.endswith(("o_proj.weight", "down_proj.weight", "linear.weight"))
        return torch.randn(shape) * shape[1] ** -0.5 * (self._stream_size if adds_to_stream else 1)

    def _given(self, name: str, otherwise: Tensor) -> Tensor:
        return self.target.table(self.design.start, name) if self.design.start else otherwise

    def _network(self, examples: Sequence[Example]) -> Any:
        context = max((len(each.tokens) for each in examples), default=0) + self.guesses
        network: Any = self.design.network.build(self._config, self.weights, context)
        network.target_embeddings = TargetEmbeddings(
            *(Matrix(each, len(each)) for each in (self.target.embedding, self.target.head))
        )
        return network

    def _features(self, network: Any, examples: Sequence[Example]) -> Tensor:
        taps = torch.cat([each.features[:, :-1] for each in examples]).to(self.device)
        return network.projection(taps.flatten(1).float() / self._sizes)


class _Passes:
    """Lays out the passes of one step, and holds the keys and values that they leave."""

    def __init__(self, network: Any, examples: Sequence[Example], anchors: Sequence[Tensor]) -> None:
        self._device = network.kernels.device
        self._pages = [(each.heads, Pages()) for each in network.cache_shapes]
        self._examples, self._anchors = examples, anchors

    def trunk(self, shift: int = 0, features: Tensor | None = None) -> Inputs:
        """Each position that has features, with the token `shift` later."""
        positions = [torch.arange(len(each.features)) for each in self._examples]
        return self._inputs(positions, [torch.full_like(each, TRUNK) for each in positions], shift, features)

    def branches(self, offsets: Tensor, shift: int = 0, features: Tensor | None = None) -> Inputs:
        """The positions at those offsets from each anchor."""
        positions = [(each[:, None] + offsets).flatten() for each in self._anchors]
        forks = [each.repeat_interleave(len(offsets)) for each in self._anchors]
        return self._inputs(positions, forks, shift, features)

    def trunk_rows(self, offsets: Tensor) -> Tensor:
        """[anchors, offsets]. An offset past an example's end gives its last row."""
        rows, start = [], 0
        for example, anchors in zip(self._examples, self._anchors, strict=True):
            rows.append(start + (anchors[:, None] + offsets).clamp(max=len(example.features) - 1))
            start += len(example.features)
        return torch.cat(rows).to(self._device)

    def _inputs(
        self, positions: list[Tensor], forks: list[Tensor], shift: int, features: Tensor | None
    ) -> Inputs:
        tokens = [
            torch.tensor(example.tokens)[(at + shift).clamp(max=len(example.features))]
            for example, at in zip(self._examples, positions, strict=True)
        ]
        ids, *flat = (torch.cat(each).to(self._device) for each in (tokens, positions, forks))
        tree: Any = Tree([*map(len, positions)], *flat)
        return Inputs(ids, tree.positions, [LayerCache(tree, each) for each in self._pages], features)


class _DFlash(Learner):
    def hidden(self, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
        network, rows = self._network(examples), self.guesses + 1
        passes = _Passes(network, examples, anchors)
        network.precompute_context_kv(passes.trunk(features=self._features(network, examples)))
        blocks = passes.branches(torch.arange(rows))
        blocks.token_ids.view(-1, rows)[:, 1:] = network.mask_token
        return network.forward(blocks)[0].unflatten(0, (-1, rows))[:, 1:]

    def finish(self, logits: Tensor) -> Tensor:
        return capped(logits * getattr(self._config, "output_multiplier", 1.0), self._config)

    def _fix(self) -> dict[str, Tensor]:
        self.heads, self._stream_size = [self.target.head] * self.guesses, self.target.embedding_size
        return {}

    def _fresh(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Masks are all alike until they attend, so the biases start each head a fixed distance back.

        Left to find such heads for itself, a network needs many times the steps.
        """
        part, size = name.rpartition("self_attn.")[2], self._config.head_dim
        if part not in ("q_proj.bias", "k_proj.bias"):
            gains = {"q_proj.weight": 0.5, "k_proj.weight": 0.5, "q_norm.weight": 1.2, "k_norm.weight": 1.2}
            return super()._fresh(name, shape) * gains.get(part, 1)
        distances = (1 + torch.arange(shape[0] // size) % (self.guesses + 1)) * (part == "q_proj.bias")
        cos, sin = rope_table(self._config, self.guesses + 2)[distances].chunk(2, dim=1)
        quick = torch.arange(size // 2) < size // 6  # the slowly turning pairs are left for content
        return 3 * torch.cat([cos * quick, -sin * quick], dim=1).flatten()


class _Eagle3(Learner):
    def hidden(self, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
        """Unrolled as it drafts: after the first guess it reads its own state, and not the target's."""
        network = self._network(examples)
        passes = _Passes(network, examples, anchors)
        hidden, (state,) = network.forward(
            passes.trunk(1, self._features(network, examples)), network.aux_layers
        )
        before = passes.trunk_rows(torch.tensor([-1]))[:, 0]
        guesses, state = [hidden[before]], state[before]
        for offset in torch.arange(self.guesses - 1)[:, None]:
            hidden, (state,) = network.forward(passes.branches(offset, 1, state), network.aux_layers)
            guesses.append(hidden)
        return torch.stack(guesses, dim=1)

    def _fix(self) -> dict[str, Tensor]:
        target, start, size = self.target, self.design.start, self._config.draft_vocab_size
        rows, fixed = self.vocabulary[:size], dict[str, Tensor]()
        if self._config.maps_tokens:
            commonest = target.by_frequency[:size].sort().values.to(self.device)
            self.vocabulary = rows + start.fetch_weights().read("d2t").to(self.device) if start else commonest
            members = torch.zeros(len(target.head), dtype=torch.bool).index_fill_(
                0, self.vocabulary.cpu(), True
            )
            fixed = {"d2t": self.vocabulary - rows, "t2d": members}
        if self._config.own_embedding:
            fixed["embed_tokens.weight"] = self._given("embed_tokens.weight", target.embedding)
        self.heads = [self._given("lm_head.weight", target.head[self.vocabulary])] * self.guesses
        return fixed | {"lm_head.weight": self.heads[0]}

    def _write(self, folder: Folder, tensors: dict[str, Tensor]) -> None:
        if "transformer_layer_config" not in self.design.config and self._config.num_hidden_layers == 1:
            tensors = {name.replace("layers.0.", "midlayer."): each for name, each in tensors.items()}
        super()._write(folder, tensors)


class _Medusa(Learner):
    _stream_size = 1.0  # it has to undo the target's own prediction

    def hidden(self, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
        network, pairs = self._network([]), zip(examples, anchors, strict=True)
        final = torch.cat([example.features[at - 1, -1] for example, at in pairs]).to(self.device).float()
        return torch.stack([network.hidden(final, head) for head in range(self.guesses)], dim=1)

    def _fix(self) -> dict[str, Tensor]:
        names = [f"{head}.{self._config.medusa_num_layers}.weight" for head in range(self.guesses)]
        self.heads = [self._given(name, self.target.head) for name in names]
        return dict(zip(names, self.heads, strict=True))

    def _write(self, folder: Folder, tensors: dict[str, Tensor]) -> None:
        folder.write(folder.path / "medusa_lm_head.pt", lambda path: torch.save(tensors, path))


class _DraftModel(Learner):
    def hidden(self, examples: Sequence[Example], anchors: Sequence[Tensor]) -> Tensor:
        network = self._network(examples)
        passes = _Passes(network, examples, anchors)
        (inputs := passes.trunk()).token_ids.clamp_(
            max=self._config.vocab_size - 1
        )  # the target's may be padded
        return network.forward(inputs)[0][passes.trunk_rows(torch.arange(self.guesses))]

    def _fix(self) -> dict[str, Tensor]:
        fixed = {"model.embed_tokens.weight": self._given("model.embed_tokens.weight", self.target.embedding)}
        if not self._config.tie_word_embeddings:
            fixed["lm_head.weight"] = self._given("lm_head.weight", self.target.head)
        self.heads, self._stream_size = [[*fixed.values()][-1]] * self.guesses, self.target.embedding_size
        return fixed

    def _write(self, folder: Folder, tensors: dict[str, Tensor]) -> None:
        source = (self.design.start or self.design.target).source.folder()
        for file in {file for pattern in _TOKENIZER_FILES for file in source.glob(pattern)}:
            folder.write(folder.path / file.name, partial(shutil.copyfile, file))
        super()._write(folder, tensors)


LEARNERS: dict[str, type[Learner]] = {
    "dflash": _DFlash,
    "eagle3": _Eagle3,
    "medusa": _Medusa,
    "draft_model": _DraftModel,
}
