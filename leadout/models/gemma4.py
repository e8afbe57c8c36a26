"""Gemma 4. Its sliding and global layers have heads of different sizes, and rotations of their own."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.loader.weights import Weights
from leadout.models.decoder import Decoder
from leadout.models.interface import Inputs, LayerCache
from leadout.models.layers.attention import Attention, window_of
from leadout.models.layers.basic import AddNorm, Embedding, GatedMlp, Linear, Norm, amended, gating_of
from leadout.models.layers.moe import Experts
from leadout.models.layers.rope import rope_table


def layer_config(config: Any, index: int) -> Any:
    """As one layer sees it."""
    kind, listed = config.layer_types[index], getattr(config, "per_layer_config", None) or {}
    own: dict[str, Any] = next((keys for at, keys in listed.items() if int(at) == index), {})
    if kind == "full_attention" and not hasattr(config, "per_layer_config"):  # an older transformers
        own = {"head_dim": getattr(config, "global_head_dim", config.head_dim)}
        if config.attention_k_eq_v and getattr(config, "num_global_key_value_heads", None):
            own["num_key_value_heads"] = config.num_global_key_value_heads
    own = own | {"rope_parameters": config.rope_parameters[kind], "hidden_act": config.hidden_activation}
    return amended(config, **own)


class GemmaAttention(Attention):
    """Values have a norm too, with no weight. Without a projection of their own, they are the raw keys."""

    def __init__(self, weights: Weights, name: str, config: Any, window: int, parts: str) -> None:
        super().__init__(weights, name, config, window, norms=True, parts=parts)
        self.sight, self.keys_are_values = self.sight._replace(scale=1.0), parts == "qk"
        if self.cache_shape and (norms := self.norm_weights) is not None:
            self.norm_weights = torch.cat([norms, norms.new_ones(self.kv_heads, self.head_size)])

    def project(self, x: Tensor) -> Tensor:
        heads = super().project(x)
        return torch.cat([heads, heads[:, self.heads :]], dim=1) if self.keys_are_values else heads


class SideExperts:
    """They run beside the dense MLP, with norms of their own."""

    def __init__(self, weights: Weights, name: str, config: Any) -> None:
        self.kernels, self.eps, hidden = weights.kernels, float(config.rms_norm_eps), config.hidden_size
        self.experts = Experts(weights, f"{name}.experts", config, gating_of(config))
        self.router = Linear.whole(weights, f"{name}.router.proj", self.experts.count, hidden)
        self.router_scale = weights.vector({f"{name}.router.scale": Shard.whole(hidden)})[None] * hidden**-0.5
        self.scales = weights.vector({f"{name}.router.per_expert_scale": Shard.whole(self.experts.count)})
        self.after_dense = Norm(weights, f"{name}.post_feedforward_layernorm_1", config)
        self.before = Norm(weights, f"{name}.pre_feedforward_layernorm_2", config)
        self.after = Norm(weights, f"{name}.post_feedforward_layernorm_2", config)

    def __call__(self, dense: Tensor, stream: Tensor) -> Tensor:
        logits = self.router(self.kernels.norm(stream[:, None], self.router_scale, self.eps).flatten(1))
        routes = self.kernels.route(logits, self.experts.chosen, True)
        routes = routes._replace(weights=routes.weights * self.scales[routes.experts])
        return self.after_dense(dense) + self.after(self.experts(self.before(stream), routes))


class GemmaLayer:
    def __init__(self, weights: Weights, name: str, config: Any, index: int) -> None:
        config, self.kind = layer_config(config, index), config.layer_types[index]
        shares = index >= config.num_hidden_layers - config.num_kv_shared_layers
        parts = (
            "q" if shares else "qk" if config.attention_k_eq_v and self.kind == "full_attention" else "qkv"
        )
        for part in "kv" if shares else "":  # published files keep these, though nothing reads them
            weights.ignore(f"{name}.self_attn.{part}_")
        self.attention_norm = AddNorm(weights, f"{name}.input_layernorm", config)
        self.attention = GemmaAttention(weights, f"{name}.self_attn", config, window_of(config, index), parts)
        self.after_attention = Norm(weights, f"{name}.post_attention_layernorm", config)
        self.mlp_norm = AddNorm(weights, f"{name}.pre_feedforward_layernorm", config)
        width = config.intermediate_size * (2 if shares and config.use_double_wide_mlp else 1)
        self.mlp = GatedMlp(weights, f"{name}.mlp", config, width)
        self.experts = (
            SideExperts(weights, name, config) if getattr(config, "enable_moe_block", False) else None
        )
        self.after_mlp = Norm(weights, f"{name}.post_feedforward_layernorm", config)
        self.kernels, self.scalar = weights.kernels, weights.vector({f"{name}.layer_scalar": Shard.whole(1)})
        if size := _own_size(config):
            self.own_gate = Linear.whole(weights, f"{name}.per_layer_input_gate", size, config.hidden_size)
            self.own_out = Linear.whole(weights, f"{name}.per_layer_projection", config.hidden_size, size)
            self.after_own = Norm(weights, f"{name}.post_per_layer_input_norm", config)

    def __call__(
        self, x: Tensor, residual: Tensor, rotation: Tensor, cache: LayerCache, own: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`own` is this layer's embedding of the tokens."""
        x = self.after_attention(self.attention(self.attention_norm(x, residual), rotation, cache))
        x = self.mlp(self.mlp_norm(x, residual))
        x = residual + self.after_mlp(self.experts(x, residual) if self.experts else x)
        if own is not None:
            gate_up = torch.cat([self.own_gate(x), own], dim=1)
            x = x + self.after_own(self.own_out(self.kernels.gated(gate_up, self.mlp.gating)))
        return x * self.scalar, torch.zeros_like(x)


class LayerEmbeddings:
    """A small embedding for each layer, from a table of its own and from the main embedding."""

    def __init__(self, weights: Weights, config: Any) -> None:
        size, self.layers, hidden = _own_size(config), config.num_hidden_layers, config.hidden_size
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise StartupError("vocab_size_per_layer_input is less than vocab_size.")
        table = amended(config, vocab_size=config.vocab_size_per_layer_input, hidden_size=self.layers * size)
        self.table = Embedding(weights, "model.embed_tokens_per_layer", table, _root(size, weights))
        self.projection = Linear.whole(
            weights, "model.per_layer_model_projection", self.layers * size, hidden
        )
        self.norm = Norm(weights, "model.per_layer_projection_norm", config, size, self.layers)

    def __call__(self, token_ids: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        both = self.norm(self.projection(x) * x.shape[1] ** -0.5) + self.table.embed(token_ids)
        return (both * 2**-0.5).chunk(self.layers, dim=1)


class Gemma4(Decoder):
    def __init__(self, config: Any, weights: Weights, context: int) -> None:
        if config.use_bidirectional_attention == "all":
            raise StartupError("use_bidirectional_attention is all, so this model does not generate text.")
        super().__init__(config, weights, context, GemmaLayer)
        self.embedding.scale, self.cap = _root(config.hidden_size, weights), config.final_logit_softcapping
        self.layer_embeddings = LayerEmbeddings(weights, config) if _own_size(config) else None
        kinds = config.layer_types[: len(self.cache_shapes)]
        # The cache that later layers of each kind read. An assistant keeps none, and is handed the target's.
        self.last_cache = {kind: index for index, kind in enumerate(kinds)}
        if kinds and self.last_cache.keys() != set(config.layer_types):
            raise StartupError(
                "num_kv_shared_layers leaves a kind of layer with no keys and values to share."
            )

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head.logits(hidden)
        return self.kernels.activate(logits * (1 / self.cap), "tanh") * self.cap if self.cap else logits

    def _rotations(self, config: Any, context: int) -> dict[str, Tensor]:
        examples = {kind: layer_config(config, index) for index, kind in enumerate(config.layer_types)}
        return {kind: rope_table(each, context).to(self.kernels.device) for kind, each in examples.items()}

    def _arguments(self, x: Tensor, inputs: Inputs) -> Iterable[tuple[Any, ...]]:
        rotations = {kind: table[inputs.positions] for kind, table in self.rotations.items()}
        own = (
            self.layer_embeddings(inputs.token_ids, x) if self.layer_embeddings else [None] * len(self.layers)
        )
        for index, layer in enumerate(self.layers):
            cache = inputs.cache[index if layer.attention.cache_shape else self.last_cache[layer.kind]]
            yield rotations[layer.kind], cache, own[index]


def _own_size(config: Any) -> int:
    return getattr(config, "hidden_size_per_layer_input", None) or 0


def _root(size: int, weights: Weights) -> float:
    """Rounded as it was in training."""
    return torch.tensor(size**0.5).to(weights.dtype).item()
