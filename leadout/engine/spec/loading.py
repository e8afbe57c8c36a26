"""Loads the proposer that a resolved config names."""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

import torch

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.ahead.drafter import AheadDrafter, settings_with_branches
from leadout.engine.spec.ahead.messages import AheadClient
from leadout.engine.spec.ahead.proposer import AheadProposer
from leadout.engine.spec.dflash import DFlashProposer
from leadout.engine.spec.draft_model import DraftModelProposer
from leadout.engine.spec.eagle import EagleProposer, SharedKVProposer
from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.spec.medusa import MedusaProposer
from leadout.engine.spec.model_proposer import ModelProposer
from leadout.engine.spec.proposer import Proposer
from leadout.engine.spec.remote import DraftClient, RemoteProposer
from leadout.engine.spec.standalone import StandaloneDrafter
from leadout.engine.worker.buckets import buckets_up_to
from leadout.engine.worker.drafter_weights import drafter_weights, head_for_drafter, load_drafter
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.memory_budget import explaining_out_of_memory
from leadout.engine.worker.memory_plan import pass_capacity
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.interface import Kernels
from leadout.models.decoder import Decoder
from leadout.models.drafters.medusa import Medusa
from leadout.models.drafters.network import DraftNetwork, TargetEmbeddings

LoadRunner = Callable[[ResolvedConfig, Checkpoint], ModelRunner]
DrafterClient = DraftClient | AheadClient


def load_proposer(
    resolved: ResolvedConfig, target: ModelRunner, batch: InputBatch, client: DrafterClient | None = None
) -> Proposer | None:
    """The engine's drafter: inline, unless there is a `client`. With `method: ngram` there is none."""
    checkpoint = resolved.drafter
    network = resolved.draft_network
    kernels = target.loaded.kernels
    budget = resolved.settings.token_budget
    hidden_states = _projecting_buffer(resolved, kernels, batch) if network else None
    if isinstance(client, AheadClient):
        return AheadProposer(client, batch)
    if client:
        return RemoteProposer(client, batch, target.pool.size, hidden_states)
    if checkpoint is None:
        return None
    if network is None or hidden_states is None:
        same_kernels = kernels if checkpoint.dtype == resolved.target.dtype else None
        runner = ModelRunner.load(resolved, checkpoint, same_kernels, stream=target.stream)
        return DraftModelProposer(runner, batch, budget)

    if network.draft_style == "heads":
        return MedusaProposer(
            cast(Medusa, load_drafter(checkpoint, kernels, TensorParallelGroup())), batch, hidden_states
        )
    if network.draft_style == "kv_sharing":
        storage = [target.loaded.storage[layer] for layer in network.shared_kv_layers(target.loaded.model)]
        capacity = pass_capacity(resolved, checkpoint)
        runner = target.with_shared_kv_cache(_load_network(resolved, kernels, target), storage, capacity)
        return SharedKVProposer(runner, batch, budget, hidden_states)
    return _network_proposer(resolved, _load_network_runner(resolved, target), batch, hidden_states)


@explaining_out_of_memory()
def load_ahead_drafter(resolved: ResolvedConfig, load: LoadRunner = ModelRunner.load) -> AheadDrafter:
    """The draft model for a Drafter actor with a GPU of its own. `load` gives it its ranks."""
    assert resolved.drafter is not None
    settings = settings_with_branches(resolved.settings)
    runner = load(replace(resolved, settings=settings), resolved.drafter)
    return AheadDrafter(runner, InputBatch(runner.stream, settings, resolved.target.max_model_len))


@explaining_out_of_memory()
def load_standalone_drafter(
    resolved: ResolvedConfig, load: LoadRunner = ModelRunner.load
) -> StandaloneDrafter:
    """The drafter for a Drafter actor that its targets wait for. `load` gives a draft model its ranks."""
    checkpoint = resolved.drafter
    network = resolved.draft_network
    assert checkpoint is not None
    runner = _load_network_runner(resolved, None) if network else load(resolved, checkpoint)
    batch = InputBatch(runner.stream, resolved.settings, resolved.target.max_model_len)
    if network is None:
        return StandaloneDrafter(DraftModelProposer(runner, batch, resolved.settings.token_budget))
    width = runner.loaded.model.hidden_size
    hidden_states = HiddenStateBuffer(
        batch, network.hidden_state_window, resolved.settings.largest_block, width
    )
    return StandaloneDrafter(_network_proposer(resolved, runner, batch, hidden_states))


def _network_proposer(
    resolved: ResolvedConfig, runner: ModelRunner, batch: InputBatch, hidden_states: HiddenStateBuffer
) -> ModelProposer:
    """The proposer of a network that has a KV cache of its own."""
    assert resolved.draft_network is not None
    if resolved.draft_network.draft_style == "block":
        return DFlashProposer(runner, batch, resolved.settings.token_budget, hidden_states)
    return EagleProposer(runner, batch, resolved.settings.token_budget, hidden_states)


def _projecting_buffer(resolved: ResolvedConfig, kernels: Kernels, batch: InputBatch) -> HiddenStateBuffer:
    """Build the target's buffer of hidden states, which projects them to the drafter's width as it stores.

    It is on the target's device, even if the drafter runs in another process.
    """
    checkpoint = resolved.drafter
    network = resolved.draft_network
    assert checkpoint is not None and network is not None
    projection = network.projection_class(
        checkpoint.config, drafter_weights(checkpoint, kernels, TensorParallelGroup())
    )
    aux_width = len(resolved.aux_layers) * resolved.target.config.hidden_size
    # A GPU compiles another matmul for each size of tile, which must not wait for a request.
    most_tokens = 1 if kernels.device.type == "cpu" else pass_capacity(resolved, resolved.target).tokens
    for num_tokens in buckets_up_to(most_tokens):
        width = projection(torch.zeros(num_tokens, aux_width, device=kernels.device)).shape[1]
    return HiddenStateBuffer(
        batch, network.hidden_state_window, resolved.settings.largest_block, width, projection, aux_width
    )


def _load_network_runner(resolved: ResolvedConfig, target: ModelRunner | None) -> ModelRunner:
    """A runner for a draft network, which shares the kernels and the stream of a `target` in this process."""
    assert resolved.drafter is not None
    return ModelRunner.load(
        resolved,
        resolved.drafter,
        kernels=target.loaded.kernels if target else None,
        build=lambda kernels, _: _load_network(resolved, kernels, target),
        stream=target.stream if target else None,
    )


def _load_network(resolved: ResolvedConfig, kernels: Kernels, target: ModelRunner | None) -> DraftNetwork:
    """A draft network, with the embedding and head of the `target` if that has them whole, or with copies."""
    assert resolved.drafter is not None
    network = cast(DraftNetwork, load_drafter(resolved.drafter, kernels, TensorParallelGroup()))
    del network.projection  # the target's end has its own
    if target and target.loaded.group.size == 1:
        decoder = cast(Decoder, target.loaded.model)
        head = decoder.head.matrix
        if network.uses_target_head:
            head = head_for_drafter(resolved.settings, kernels, head)
        network.target_embeddings = TargetEmbeddings(decoder.embedding.matrix, head)
    else:
        weights = drafter_weights(resolved.target.embeddings_only(), kernels, TensorParallelGroup())
        config = resolved.target.config
        network.target_embeddings = TargetEmbeddings.load(weights, config, network.uses_target_head)
    return network
