"""Gemma 4. Its sliding-window and full-attention layers differ in head size, KV heads and RoPE."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.interface import MatmulInput
from leadout.loader.weights import Weights
from leadout.models.decoder import Decoder
from leadout.models.hf_config import get_sliding_window, with_overrides
from leadout.models.interface import Inputs, LayerCache
from leadout.models.layers.attention import Attention, Projections
from leadout.models.layers.embedding import Embedding
from leadout.models.layers.linear import Linear
from leadout.models.layers.mlp import GatedMLP, get_gating
from leadout.models.layers.moe import Experts
from leadout.models.layers.norm import FusedAddRMSNorm, RMSNorm
from leadout.models.layers.rope import rope_table


def layer_config(config: Any, index: int) -> Any:
    """The config with one layer's own head size, KV heads and RoPE, under the keys that Llama uses."""
    layer_type = config.layer_types[index]
    overrides: dict[str, Any] = {}
    if hasattr(config, "per_layer_config"):
        by_index = {int(key): keys for key, keys in (config.per_layer_config or {}).items()}
        overrides |= by_index.get(index, {})
    elif layer_type == "full_attention":  # older versions of transformers keep these at the top level
        overrides["head_dim"] = getattr(config, "global_head_dim", config.head_dim)
        if config.attention_k_eq_v and getattr(config, "num_global_key_value_heads", None):
            overrides["num_key_value_heads"] = config.num_global_key_value_heads
    overrides["rope_parameters"] = config.rope_parameters[layer_type]
    overrides["hidden_act"] = config.hidden_activation
    return with_overrides(config, **overrides)


def embedding_scale(size: int, dtype: torch.dtype) -> float:
    """What Gemma multiplies an embedding by: sqrt(size), rounded to the weights' dtype as in training."""
    return torch.tensor(size**0.5).to(dtype).item()


class Gemma4Attention(Attention):
    """Attention with unscaled scores, whose values have a norm too, with no weight.

    A layer without v_proj uses its keys, before their norm and RoPE, as values.
    """

    def __init__(
        self, weights: Weights, name: str, config: Any, window: int, projections: Projections
    ) -> None:
        super().__init__(weights, name, config, window, qk_norm=True, projections=projections)
        self.params = self.params._replace(scale=1.0)
        self.keys_are_values = projections == "qk"
        if self.cache_shape:
            assert self.head_norm_weights is not None
            value_norms = self.head_norm_weights.new_ones(self.num_kv_heads, self.head_size)
            self.head_norm_weights = torch.cat([self.head_norm_weights, value_norms])

    def project_qkv(self, x: MatmulInput) -> Tensor:
        heads = super().project_qkv(x)
        if not self.keys_are_values:
            return heads
        keys = heads[:, self.num_heads :]
        return torch.cat([heads, keys], dim=1)


class Gemma4MoE:
    """Experts that run in parallel with a layer's dense MLP. Each of the two branches has its own norms."""

    def __init__(self, weights: Weights, layer_name: str, config: Any) -> None:
        self.kernels = weights.kernels
        self.eps = float(config.rms_norm_eps)
        hidden_size = config.hidden_size
        self.experts = Experts(weights, f"{layer_name}.experts", config, get_gating(config))
        num_experts = self.experts.num_experts

        router = f"{layer_name}.router"
        self.router_proj = Linear.replicated(weights, f"{router}.proj", num_experts, hidden_size)
        router_scale = weights.vector({f"{router}.scale": Shard.whole(hidden_size)})
        self.router_norm_weight = router_scale[None] * hidden_size**-0.5
        self.per_expert_scale = weights.vector({f"{router}.per_expert_scale": Shard.whole(num_experts)})

        self.post_dense_norm = RMSNorm(weights, f"{layer_name}.post_feedforward_layernorm_1", config)
        self.pre_experts_norm = RMSNorm(weights, f"{layer_name}.pre_feedforward_layernorm_2", config)
        self.post_experts_norm = RMSNorm(weights, f"{layer_name}.post_feedforward_layernorm_2", config)

    def __call__(self, dense_output: Tensor, residual: Tensor) -> Tensor:
        """Run the experts on `residual`, and add the dense MLP's output. All are [tokens, hidden size]."""
        router_input = self.kernels.norm(residual[:, None], self.router_norm_weight, self.eps).flatten(1)
        routes = self.kernels.route(self.router_proj(router_input), self.experts.top_k, True)
        routes = routes._replace(weights=routes.weights * self.per_expert_scale[routes.experts])
        dense_output = self.post_dense_norm(dense_output)
        experts_output = self.experts(self.pre_experts_norm(residual), routes)
        return dense_output + self.post_experts_norm(experts_output)


class Gemma4DecoderLayer:
    """A decoder layer with norms on both sides of attention and the MLP, and a scalar on its output.

    The last `num_kv_shared_layers` layers have only queries, and attend to an earlier layer's KV cache.
    """

    def __init__(self, weights: Weights, name: str, config: Any, index: int) -> None:
        self.kernels = weights.kernels
        self.layer_type = config.layer_types[index]
        config = layer_config(config, index)
        shares_kv = index >= config.num_hidden_layers - config.num_kv_shared_layers

        projections: Projections = "qkv"
        if shares_kv:
            projections = "q"
            # Published files keep such a layer's key and value weights, although nothing reads them.
            weights.ignore(f"{name}.self_attn.k_")
            weights.ignore(f"{name}.self_attn.v_")
        elif config.attention_k_eq_v and self.layer_type == "full_attention":
            projections = "qk"
        window = get_sliding_window(config, index)
        self.input_layernorm = FusedAddRMSNorm(weights, f"{name}.input_layernorm", config)
        self.self_attn = Gemma4Attention(weights, f"{name}.self_attn", config, window, projections)
        self.post_attention_layernorm = RMSNorm(weights, f"{name}.post_attention_layernorm", config)

        intermediate_size = config.intermediate_size
        if shares_kv and config.use_double_wide_mlp:
            intermediate_size *= 2
        self.pre_feedforward_layernorm = FusedAddRMSNorm(weights, f"{name}.pre_feedforward_layernorm", config)
        self.mlp = GatedMLP(weights, f"{name}.mlp", config, intermediate_size)
        self.moe = Gemma4MoE(weights, name, config) if getattr(config, "enable_moe_block", False) else None
        self.post_feedforward_layernorm = RMSNorm(weights, f"{name}.post_feedforward_layernorm", config)
        self.layer_scalar = weights.vector({f"{name}.layer_scalar": Shard.whole(1)})

        per_layer_size = _per_layer_input_size(config)
        if per_layer_size:
            self.per_layer_input_gate = Linear.replicated(
                weights, f"{name}.per_layer_input_gate", per_layer_size, config.hidden_size
            )
            self.per_layer_projection = Linear.replicated(
                weights, f"{name}.per_layer_projection", config.hidden_size, per_layer_size
            )
            self.post_per_layer_input_norm = RMSNorm(weights, f"{name}.post_per_layer_input_norm", config)

    def __call__(
        self,
        x: Tensor,
        residual: Tensor,
        cos_sin: Tensor,
        cache: LayerCache,
        per_layer_input: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Take and return `x` and `residual`, each [tokens, hidden size], whose sum is the hidden states.

        `per_layer_input` is this layer's own embedding of the tokens, [tokens, hidden_size_per_layer_input].
        """
        normed = self.input_layernorm.for_matmuls(x, residual, self.self_attn.input_matrices)
        x = self.self_attn(normed, cos_sin, cache)
        x = self.post_attention_layernorm(x)

        normed = self.pre_feedforward_layernorm.for_matmuls(x, residual, self.mlp.input_matrices)
        x = self.mlp(normed)
        if self.moe:
            x = self.moe(x, residual)
        x = residual + self.post_feedforward_layernorm(x)

        if per_layer_input is not None:
            gate_up = torch.cat([self.per_layer_input_gate(x), per_layer_input], dim=1)
            gated = self.kernels.gated(gate_up, self.mlp.gating)
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        # The scalar applies to the whole sum, so nothing is left in the residual.
        return x * self.layer_scalar, torch.zeros_like(x)


class PerLayerEmbeddings:
    """A small embedding of each token for each layer: a lookup plus a projection of the main embedding."""

    def __init__(self, weights: Weights, config: Any) -> None:
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise StartupError("vocab_size_per_layer_input is less than vocab_size.")
        self.num_layers = config.num_hidden_layers
        size = _per_layer_input_size(config)
        total_size = self.num_layers * size
        embedding_config = with_overrides(
            config, vocab_size=config.vocab_size_per_layer_input, hidden_size=total_size
        )
        self.embedding = Embedding(
            weights, "model.embed_tokens_per_layer", embedding_config, embedding_scale(size, weights.dtype)
        )
        self.projection = Linear.replicated(
            weights, "model.per_layer_model_projection", total_size, config.hidden_size
        )
        self.norm = RMSNorm(weights, "model.per_layer_projection_norm", config, size, self.num_layers)

    def __call__(self, token_ids: Tensor, embeddings: Tensor) -> tuple[Tensor, ...]:
        """Each layer's input, [tokens, hidden_size_per_layer_input]. `embeddings` are the main ones."""
        hidden_size = embeddings.shape[1]
        projected = self.norm(self.projection(embeddings) * hidden_size**-0.5)
        combined = (projected + self.embedding.embed(token_ids)) * 2**-0.5
        return combined.chunk(self.num_layers, dim=1)


class Gemma4(Decoder):
    """Gemma 4's text model."""

    def __init__(self, config: Any, weights: Weights, max_model_len: int) -> None:
        if config.use_bidirectional_attention == "all":
            raise StartupError("use_bidirectional_attention is all, so this model does not generate text.")
        super().__init__(config, weights, max_model_len, Gemma4DecoderLayer)
        self.embedding.scale = embedding_scale(config.hidden_size, weights.dtype)
        self.logit_softcap = config.final_logit_softcapping
        self.per_layer_embeddings = None
        if _per_layer_input_size(config):
            self.per_layer_embeddings = PerLayerEmbeddings(weights, config)

        # A KV-sharing layer attends to the last cache of its own layer type. In an assistant no layer has
        # a cache, and this is set from outside.
        cached_types = config.layer_types[: len(self.cache_shapes)]
        self.shared_kv_index = {layer_type: index for index, layer_type in enumerate(cached_types)}
        if cached_types and set(cached_types) != set(config.layer_types):
            raise StartupError(
                "num_kv_shared_layers leaves a kind of layer with no keys and values to share."
            )

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.head.logits(hidden)
        if not self.logit_softcap:
            return logits
        return self.kernels.activate(logits * (1 / self.logit_softcap), "tanh") * self.logit_softcap

    def _build_cos_sin_cache(self, config: Any, max_model_len: int) -> dict[str, Tensor]:
        """A RoPE table for each layer type."""
        index_by_type = {layer_type: index for index, layer_type in enumerate(config.layer_types)}
        return {
            layer_type: rope_table(layer_config(config, index), max_model_len).to(self.kernels.device)
            for layer_type, index in index_by_type.items()
        }

    def _layer_arguments(self, embeddings: Tensor, inputs: Inputs) -> list[tuple[Any, ...]]:
        cos_sin = {layer_type: table[inputs.positions] for layer_type, table in self.cos_sin_cache.items()}
        per_layer_inputs: Sequence[Tensor | None] = [None] * len(self.layers)
        if self.per_layer_embeddings:
            per_layer_inputs = self.per_layer_embeddings(inputs.token_ids, embeddings)
        arguments = []
        for index, layer in enumerate(self.layers):
            cache_index = index if layer.self_attn.cache_shape else self.shared_kv_index[layer.layer_type]
            arguments.append((cos_sin[layer.layer_type], inputs.cache[cache_index], per_layer_inputs[index]))
        return arguments


def _per_layer_input_size(config: Any) -> int:
    """The size of the per-layer embeddings, or 0 for a model without them."""
    return getattr(config, "hidden_size_per_layer_input", None) or 0
