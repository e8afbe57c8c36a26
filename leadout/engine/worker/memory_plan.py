"""Works out, before anything loads, what one model will hold on a GPU apart from its cache.

It builds the engine's own objects on tensors that have no memory, and adds up their sizes.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.kv_cache.spec import layer_kind
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.drafter_weights import drafts_in_float8
from leadout.engine.worker.executor import logits_chunk_size
from leadout.engine.worker.gpu_inventory import GpuInventory, float8_bytes
from leadout.engine.worker.graph_buffers import GraphBuffers
from leadout.engine.worker.input_batch import InputBatch, ring_size_for
from leadout.engine.worker.page_tables import DevicePageTables
from leadout.engine.worker.pass_buffers import PassShape
from leadout.engine.worker.stream import Stream
from leadout.loader.quantization.base import FloatFormat
from leadout.models.drafters.network import DraftNetwork, TargetEmbeddings
from leadout.models.interface import Model

_FLOAT_BYTES = 4
_MEDUSA_LOGITS_COPIES = 2  # by head, and stacked
_PROCESSED_LOGITS_COPIES = 5  # of one chunk, while it is masked and its logprobs are computed
_HIDDEN_STATE_COPIES = 4  # that a layer has at once


class MemoryPlan(NamedTuple):
    """The bytes that one rank of a model needs."""

    weight_bytes: int  # what loading it takes: weights, RoPE tables, and any copy of the target's head
    buffer_bytes: int  # what is allocated after its cache has been sized
    activation_bytes: (
        int  # an estimate of its largest pass, which serves until the profile run has measured it
    )


class _SizingStream(Stream):
    """Hands out tensors that have no memory, and counts the bytes that they would take."""

    def __init__(self) -> None:
        super().__init__(torch.device("meta"))
        self.bytes = 0

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int64) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self.bytes += tensor.nbytes
        return tensor


def pass_capacity(resolved: ResolvedConfig, checkpoint: Checkpoint) -> PassShape:
    """Return the largest pass that the engine can give one of its models."""
    settings = resolved.settings
    if checkpoint is resolved.target:
        return PassShape.largest(settings, checkpoint.max_model_len, whole_blocks=True)
    draft_style = resolved.draft_network.draft_style if resolved.draft_network else None
    capacity = PassShape.largest(settings, checkpoint.max_model_len, whole_blocks=draft_style == "block")
    if draft_style == "kv_sharing":  # it has no prefill
        return capacity._replace(tokens=capacity.sequences)
    return capacity


def plan_memory(resolved: ResolvedConfig, checkpoint: Checkpoint, has_float8: bool) -> MemoryPlan:
    """Plan the target or the drafter, for a GPU that has FP8 tensor cores or lacks them."""
    in_float8 = drafts_in_float8(resolved.settings, has_float8)
    if checkpoint is resolved.target:
        return _plan_target(resolved, in_float8)
    return _plan_drafter(resolved, checkpoint, in_float8)


def _plan_target(resolved: ResolvedConfig, drafter_in_float8: bool) -> MemoryPlan:
    """The target also holds the input batch, and the projection and buffer of a drafter's hidden states."""
    target = resolved.target
    model, weight_bytes = _build_empty(target, in_float8=False)
    capacity = pass_capacity(resolved, target)
    buffer_bytes = _page_table_bytes(model, capacity) + _input_batch_bytes(resolved)
    num_layers = len(resolved.returned_layers)
    buffer_bytes += _graph_buffer_bytes(resolved, model, capacity, _kinds(model), num_layers)
    if resolved.drafter and resolved.draft_network:
        network, _ = _build_empty(resolved.drafter, drafter_in_float8)
        buffer_bytes += _projection_bytes(resolved, drafter_in_float8) + _ring_bytes(resolved, network)
    activation_bytes = _activation_bytes(resolved, target, capacity, num_layers)
    return MemoryPlan(weight_bytes, buffer_bytes, activation_bytes)


def _plan_drafter(resolved: ResolvedConfig, drafter: Checkpoint, in_float8: bool) -> MemoryPlan:
    model, weight_bytes = _build_empty(drafter, in_float8)
    network = resolved.draft_network
    draft_style = network.draft_style if network else None
    capacity = pass_capacity(resolved, drafter)
    if network:
        weight_bytes -= _projection_bytes(resolved, in_float8)
        weight_bytes += _target_embedding_bytes(resolved, network, in_float8)
    if draft_style == "heads":
        logits = capacity.sequences * resolved.settings.largest_block * resolved.limits.vocabulary
        return MemoryPlan(weight_bytes, 0, _MEDUSA_LOGITS_COPIES * logits * _FLOAT_BYTES)

    kinds = _kinds(model)
    if draft_style == "kv_sharing":
        kinds = sorted({layer_kind(shape) for shape in resolved.target.cache_spec.shapes})
    buffer_bytes = _page_table_bytes(model, capacity)
    buffer_bytes += _graph_buffer_bytes(resolved, model, capacity, kinds, len(model.aux_layers))
    if draft_style == "block":  # its context has buffers of its own, with a hidden state for each token
        buffer_bytes += _graph_buffer_bytes(resolved, model, capacity._replace(samples=0), kinds, 0)
        buffer_bytes += capacity.tokens * model.hidden_size * _FLOAT_BYTES
    if _runs_in_actor(resolved):
        buffer_bytes += _input_batch_bytes(resolved)
        buffer_bytes += _ring_bytes(resolved, model) if network else 0
    activation_bytes = _activation_bytes(resolved, drafter, capacity, len(model.aux_layers))
    return MemoryPlan(weight_bytes, buffer_bytes, activation_bytes)


def _activation_bytes(
    resolved: ResolvedConfig, checkpoint: Checkpoint, capacity: PassShape, num_aux_layers: int
) -> int:
    """Estimate the peak of a model's largest pass: its hidden states, beside a layer's work or the logits."""
    config = checkpoint.config
    # The residual and the final states, and the aux hidden states both by layer and concatenated.
    kept = capacity.tokens * (2 + 2 * num_aux_layers) * config.hidden_size
    mlp_width = (getattr(config, "intermediate_size", None) or 4 * config.hidden_size) // checkpoint.ranks
    in_layer = capacity.tokens * (_HIDDEN_STATE_COPIES * config.hidden_size + 2 * mlp_width)
    vocab_size = resolved.limits.vocabulary
    processed_rows = _PROCESSED_LOGITS_COPIES * min(logits_chunk_size(vocab_size), capacity.tokens)
    logits = max(capacity.samples, processed_rows) * vocab_size
    return (kept + max(in_layer, logits)) * _FLOAT_BYTES


def _build_empty(checkpoint: Checkpoint, in_float8: bool) -> tuple[Model, int]:
    """Build a model's first rank, which is its largest, on empty weights. Returns it, and its bytes."""
    inventory = GpuInventory(checkpoint, TensorParallelGroup(0, checkpoint.ranks), in_float8)
    model = checkpoint.build(checkpoint.config, inventory, 1)
    # A family has one RoPE table, or one for each type of layer. transformers' own classes have none.
    tables: Any = getattr(model, "cos_sin_cache", {})
    widths = [table.shape[1] for table in (tables.values() if isinstance(tables, dict) else [tables])]
    return model, inventory.bytes + checkpoint.max_model_len * sum(widths) * _FLOAT_BYTES


def _projection_bytes(resolved: ResolvedConfig, in_float8: bool) -> int:
    assert resolved.drafter is not None and resolved.draft_network is not None
    inventory = GpuInventory(resolved.drafter, TensorParallelGroup(), in_float8)
    resolved.draft_network.projection_class(resolved.drafter.config, inventory)
    return inventory.bytes


def _target_embedding_bytes(resolved: ResolvedConfig, network: type[DraftNetwork], in_float8: bool) -> int:
    """The bytes of a network's copies of the target's embedding and LM head."""
    target = resolved.target
    if network.draft_style == "heads":
        return 0
    if target.ranks > 1 or _runs_in_actor(resolved):
        inventory = GpuInventory(target, TensorParallelGroup(), in_float8)
        TargetEmbeddings.load(inventory, target.config, network.uses_target_head)
        return inventory.bytes
    if in_float8 and network.uses_target_head and _has_float_head(target):
        return float8_bytes(target.config.vocab_size, target.config.hidden_size)
    return 0


def _has_float_head(target: Checkpoint) -> bool:
    """Whether a target's LM head is unquantized. Only then does a drafter make an FP8 copy of it."""
    name = "model.embed_tokens.weight" if target.config.tie_word_embeddings else "lm_head.weight"
    return not target.bits and isinstance(
        target.quant_config.expected_format(name, target.dtype), FloatFormat
    )


def _runs_in_actor(resolved: ResolvedConfig) -> bool:
    """Whether the drafter has a process of its own. `auto` remains only in `LLM`, where it is inline."""
    speculative = resolved.settings.speculative_config
    return speculative is not None and speculative.placement in ("dedicated", "shared")


def _kinds(model: Model) -> list[int]:
    return sorted({layer_kind(shape) for shape in model.cache_shapes})


def _input_batch_bytes(resolved: ResolvedConfig) -> int:
    stream = _SizingStream()
    InputBatch(stream, resolved.settings, resolved.target.max_model_len)
    return stream.bytes


def _page_table_bytes(model: Model, capacity: PassShape) -> int:
    stream = _SizingStream()
    DevicePageTables(stream, _kinds(model), capacity.sequences, capacity.pages)
    return stream.bytes


def _graph_buffer_bytes(
    resolved: ResolvedConfig, model: Model, capacity: PassShape, kinds: list[int], num_aux_layers: int
) -> int:
    if resolved.settings.enforce_eager:
        return 0
    stream = _SizingStream()
    buffers = GraphBuffers(stream, model, capacity, kinds, resolved.limits.vocabulary, num_aux_layers)
    return stream.bytes + buffers.passes.nbytes


def _ring_bytes(resolved: ResolvedConfig, network: Model) -> int:
    """The bytes of the buffer of hidden states, which are as wide as the network's input."""
    assert resolved.draft_network is not None
    settings = resolved.settings
    ring_size = ring_size_for(resolved.draft_network.hidden_state_window, settings.largest_block)
    num_states = pass_capacity(resolved, resolved.target).sequences * ring_size + 1
    return num_states * (network.input_hidden_size or network.hidden_size) * _FLOAT_BYTES
