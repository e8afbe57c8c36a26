"""DFlash, DFlash 2 and DSpark: they draft a whole block in one pass, by filling in mask tokens.

The KV cache holds the context, and is computed straight from the target's hidden states.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from leadout.distributed.shard import Shard
from leadout.kernels.fused_ops import HeadNorm
from leadout.kernels.interface import SamplingMetadata
from leadout.loader.hub import Source
from leadout.loader.tensor_files import TensorFiles
from leadout.loader.weights import Weights
from leadout.loader.weights_mapper import WeightsMapper
from leadout.models.decoder import DecoderLayer
from leadout.models.drafters.detection import RawConfig, is_dspark
from leadout.models.drafters.dflash2 import CandidateSelector, ConvolvingLayer
from leadout.models.drafters.dflash_config import read_dflash_config
from leadout.models.drafters.dspark import ConfidenceHead, MarkovHead
from leadout.models.drafters.network import (
    DraftNetwork,
    DraftNetworkConfig,
    DraftVocabulary,
    HiddenStateProjection,
)
from leadout.models.hf_config import get_head_size
from leadout.models.interface import Inputs, Model
from leadout.models.layers.attention import Attention
from leadout.models.layers.embedding import Embedding
from leadout.models.layers.linear import Linear
from leadout.models.layers.norm import FusedAddRMSNorm, RMSNorm
from leadout.models.layers.rope import rope_table

_EMBEDDING_AND_HEAD = ("embed_tokens.weight", "lm_head.weight")
# speculators may save copies of the target's tensors, which it replaces as it loads, and masks for training.
_SPECULATORS_MAPPER = WeightsMapper(skip_prefixes=("embed_tokens.", "verifier_", "t2d", "d2t"))
_WEIGHTS_MAPPER = WeightsMapper(
    orig_to_new_regex={r"_codebook\.weight$": "_codebook"}, skip_prefixes=("t2d",)
)


class _DFlashProjection(HiddenStateProjection):
    """Combines the hidden states of several target layers into one, and normalizes it."""

    def __init__(self, config: Any, weights: Weights) -> None:
        input_size = len(config.target_aux_layers) * config.target_hidden_size
        self.fc = Linear.replicated(weights, "fc", config.hidden_size, input_size)
        self.hidden_norm = RMSNorm(weights, "hidden_norm", config)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        return self.hidden_norm(self.fc(hidden_states))


class DFlash(DraftNetwork):
    """A stack of Qwen3 layers that as a rule uses the target's embedding and LM head.

    `forward` takes `num_query_tokens` tokens for each sequence: the anchor, which is the token that the
    target sampled last, and then mask tokens. Each mask's row predicts the token at its own position. With
    `sample_from_anchor`, as in DSpark, every row predicts the token at the next position.
    """

    draft_style = "block"
    uses_target_head = True
    projection_class = _DFlashProjection

    @staticmethod
    def configure(
        source: Source | None, raw_config: RawConfig, target_config: Any, num_speculative_tokens: int
    ) -> DraftNetworkConfig:
        is_speculators = "speculators_model_type" in raw_config
        own_tensors: Collection[str] = ()
        if is_dspark(raw_config) and not is_speculators:
            # DeepSeek's have their own, and others' do not. Only the files say.
            own_tensors = TensorFiles(source.weight_files()).shapes if source else _EMBEDDING_AND_HEAD
        config = read_dflash_config(raw_config, target_config, num_speculative_tokens, own_tensors)
        mapper = _SPECULATORS_MAPPER if is_speculators else _WEIGHTS_MAPPER
        return DraftNetworkConfig(config, mapper, _DFlashWithOwnHead if config.own_head else DFlash)

    def __init__(self, config: Any, weights: Weights, max_model_len: int) -> None:
        super().__init__(config, weights)
        self.num_query_tokens = config.num_query_tokens
        self.num_draft_tokens = config.num_draft_tokens
        self.sample_from_anchor = config.sample_from_anchor
        self.mask_token = config.mask_token_id
        self.prefill_cost_fraction = _prefill_cost_fraction(config)
        self.layers = [_build_layer(weights, config, index) for index in range(config.num_hidden_layers)]
        self.norm = FusedAddRMSNorm(weights, "norm", config)
        self.context_kv_proj = _build_context_kv_proj(weights, config)
        self.cache_shapes = [
            layer.self_attn.cache_shape for layer in self.layers if layer.self_attn.cache_shape
        ]
        self.cos_sin_cache = rope_table(config, max_model_len).to(self.kernels.device)
        self._embedding_scale = config.input_embedding_scale
        self._logit_scale = config.output_multiplier
        self._logit_softcap = getattr(config, "final_logit_softcapping", None)

        self.embedding = Embedding(weights, "embed_tokens", config).matrix if config.own_embedding else None
        self.lm_head = None
        if config.own_head:
            self.lm_head = Linear.replicated(weights, "lm_head", config.draft_vocab_size, config.hidden_size)
        has_fewer_tokens = config.draft_vocab_size != config.vocab_size
        self.draft_vocabulary = DraftVocabulary(weights, config) if has_fewer_tokens else None
        self.selector = CandidateSelector(weights, config) if config.selector_rank else None
        self.markov_head = MarkovHead(weights, config) if config.markov_rank else None
        self.confidence_head = ConfidenceHead(weights, config) if config.enable_confidence_head else None
        if self.selector or self.markov_head or self.confidence_head:
            self.in_order_sampler = self._sample_in_order

    def precompute_context_kv(self, inputs: Inputs) -> None:
        """Cache every layer's keys and values for context tokens, from their projected hidden states.

        All layers take the same `inputs.hidden_states`, [tokens, hidden size], so no layer is run, and one
        matmul serves them all.
        """
        assert inputs.hidden_states is not None
        cos_sin = self.cos_sin_cache[inputs.positions]
        keys_and_values = self.context_kv_proj(inputs.hidden_states).chunk(len(self.layers), dim=1)
        for layer, kv, cache in zip(self.layers, keys_and_values, inputs.cache, strict=True):
            attention = layer.self_attn
            assert isinstance(attention, Attention) and attention.head_norm_weights is not None
            key_norm = HeadNorm(attention.head_norm_weights[attention.num_heads :], attention.eps)
            heads = kv.unflatten(1, (-1, attention.head_size))
            attention.ops.norm_rope_and_cache(heads, key_norm, cos_sin, cache.batch, cache.store)

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        embedding = self.embedding or self.target_embeddings.embedding
        x = self.kernels.embed(inputs.token_ids, embedding) * self._embedding_scale
        residual = torch.zeros_like(x)
        cos_sin = self.cos_sin_cache[inputs.positions]
        for layer, cache in zip(self.layers, inputs.cache, strict=True):
            x, residual = layer(x, residual, cos_sin, cache)
        return self.norm(x, residual), []

    def logits(self, hidden: Tensor) -> Tensor:
        return self._in_target_vocabulary(self._head_logits(hidden))

    def _sample_in_order(
        self, hidden: Tensor, token_ids: Tensor, indices: Tensor, sampling: SamplingMetadata, vocab_size: int
    ) -> tuple[Tensor, Tensor]:
        block_size = self.num_draft_tokens
        tokens = torch.zeros_like(indices)
        confidences = torch.zeros_like(sampling.temperatures)
        num_rows = len(indices) // block_size * block_size  # any others are padding
        if not num_rows:
            return tokens, confidences
        indices = indices[:num_rows]
        hidden = hidden.index_select(0, indices)
        logits = self._head_logits(hidden)
        # The token before the one that each row predicts: the anchor, or a mask that stands for a sample.
        before = token_ids[indices if self.sample_from_anchor else (indices - 1).clamp(min=0)]

        previous = before[::block_size].contiguous()
        for slot in range(block_size):
            rows = slice(slot, num_rows, block_size)
            # A block that the length limit cuts short may begin at a later slot.
            previous = torch.where(before[rows] == self.mask_token, previous, before[rows])
            slot_sampling = SamplingMetadata(*(field[rows].contiguous() for field in sampling))
            previous, confidences[rows] = self._sample_slot(
                logits[rows], hidden[rows].contiguous(), previous, slot_sampling, vocab_size
            )
            tokens[rows] = previous
        return tokens, confidences

    def _sample_slot(
        self, logits: Tensor, hidden: Tensor, previous: Tensor, sampling: SamplingMetadata, vocab_size: int
    ) -> tuple[Tensor, Tensor]:
        """Sample one slot of every block, given the token before it. Returns tokens and confidences."""
        markov_embedding = None
        if self.markov_head:
            markov_embedding = self.markov_head.embed(previous)
            bias = self.markov_head.bias(markov_embedding)
            # A LoRA adapter may have given the target's head more rows, or fewer.
            width = min(logits.shape[1], bias.shape[1])
            logits = logits[:, :width] + bias[:, :width]
        logits = self._in_target_vocabulary(logits)[:, :vocab_size]
        if self.selector:
            logits = self.selector(logits, hidden, previous)
        tokens, confidences = self.kernels.sample(logits, sampling)
        if self.confidence_head:
            confidences = self.confidence_head(hidden, markov_embedding)
        return tokens, confidences

    def _in_target_vocabulary(self, logits: Tensor) -> Tensor:
        return self.draft_vocabulary.expand(logits) if self.draft_vocabulary else logits

    def _head_logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden size] -> [rows, the tokens that its LM head covers]"""
        head = self.lm_head.matrix if self.lm_head else self.target_embeddings.head
        logits = self.kernels.linear(hidden, head)
        if self._logit_softcap:
            scaled = logits * (self._logit_scale / self._logit_softcap)
            return self.kernels.activate(scaled, "tanh") * self._logit_softcap
        return logits if self._logit_scale == 1 else logits * self._logit_scale


class _DFlashWithOwnHead(DFlash):
    """A DFlash network for which no copy of the target's LM head need be made."""

    uses_target_head = False


class DFlashPrefill(Model):
    """`DFlash.precompute_context_kv` as a `Model`, so that a model runner can drive it."""

    def __init__(self, network: DFlash) -> None:
        self.hidden_size = network.hidden_size
        self.input_hidden_size = network.hidden_size
        self.cache_shapes = network.cache_shapes
        self._network = network

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """Fill the KV cache. There are no final hidden states, so the result is [tokens, 0]."""
        self._network.precompute_context_kv(inputs)
        return inputs.positions.new_empty(len(inputs.positions), 0), []

    def logits(self, hidden: Tensor) -> Tensor:
        return self._network.logits(hidden)


def _build_layer(weights: Weights, config: Any, index: int) -> DecoderLayer:
    """A Qwen3 layer, with convolutions in DFlash 2."""
    name = f"layers.{index}"
    window = config.layer_windows[index]
    causal = config.layer_is_causal[index]
    attention = Attention(weights, f"{name}.self_attn", config, window, causal=causal, qk_norm=True)
    if config.conv_kernel_size:
        return ConvolvingLayer(weights, name, config, attention)
    return DecoderLayer(weights, name, config, attention)


def _build_context_kv_proj(weights: Weights, config: Any) -> Linear:
    """Every layer's k_proj and v_proj once more, stacked: layer 0's keys, then its values, and so on."""
    kv_rows = Shard.whole(config.num_key_value_heads * get_head_size(config))
    rows = {
        f"layers.{index}.self_attn.{projection}": kv_rows
        for index in range(config.num_hidden_layers)
        for projection in ("k_proj", "v_proj")
    }
    return Linear(weights, rows, Shard.whole(config.hidden_size), getattr(config, "attention_bias", False))


def _prefill_cost_fraction(config: Any) -> float:
    """Estimate what a context token costs, as a fraction of what a token of the block does.

    It counts weights, in units of the hidden size. A context token meets only `fc` and the keys' and values'.
    """
    num_layers = config.num_hidden_layers
    qkv_proj = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim
    o_proj = config.num_attention_heads * config.head_dim
    mlp = 3 * config.intermediate_size
    fc = len(config.target_aux_layers) * config.hidden_size
    context_token = fc + num_layers * 2 * config.num_key_value_heads * config.head_dim
    block_token = num_layers * (qkv_proj + o_proj + mlp) + config.vocab_size
    return min(context_token / block_token, 1.0)
