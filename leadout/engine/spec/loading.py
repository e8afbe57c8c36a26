"""Loads the drafter that a blueprint names."""

from collections.abc import Callable
from typing import cast

from leadout.distributed.group import TensorParallelGroup
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.draft_model import DraftModel
from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.spec.interface import Drafter
from leadout.engine.spec.medusa import HeadsDrafter
from leadout.engine.spec.model_drafter import ModelDrafter
from leadout.engine.spec.ngram import NgramDrafter
from leadout.engine.spec.readers import BlockDrafter, BorrowingDrafter, ChainDrafter
from leadout.engine.worker.model_runner import ModelRunner
from leadout.kernels.interface import Kernels
from leadout.models.decoder import Decoder
from leadout.models.drafters.medusa import Medusa
from leadout.models.drafters.network import DraftNetwork, DraftStyle, TargetEmbeddings
from leadout.models.interface import Model

Load = Callable[[ResolvedConfig, Checkpoint], ModelRunner]

_WITH_A_CACHE: dict[DraftStyle, type[ModelDrafter]] = {"block": BlockDrafter, "autoregressive": ChainDrafter}


def load_inline(resolved: ResolvedConfig, target: ModelRunner) -> Drafter:
    """In the target's process, where it can share what the target has loaded."""
    if (checkpoint := resolved.drafter) is None:
        assert resolved.settings.speculative_config is not None
        return NgramDrafter(resolved.settings.speculative_config.lookup_lengths)
    network, kernels, most = resolved.draft_network, target.passes.kernels, target.capacity.sequences
    if network and network.draft_style == "heads":
        return HeadsDrafter(cast(Medusa, checkpoint.load(kernels, TensorParallelGroup())), most)
    if network and network.draft_style == "kv_sharing":
        layers = network.shared_kv_layers(target.model)
        return BorrowingDrafter(target.lend(_network(resolved, kernels, target), layers), most)
    return load_model_drafter(resolved, target=target)


def load_model_drafter(
    resolved: ResolvedConfig, load: Load = ModelRunner.load, target: ModelRunner | None = None
) -> ModelDrafter:
    """One with a cache of its own. `load` is for a draft model, which may have several ranks."""
    checkpoint = resolved.drafter
    assert checkpoint is not None
    if resolved.draft_network:
        kind, shared = (
            _WITH_A_CACHE[resolved.draft_network.draft_style],
            target.passes.kernels if target else None,
        )
        runner = ModelRunner.load(
            resolved, checkpoint, shared, build=lambda own, _: _network(resolved, own, target)
        )
    else:
        kind, runner = DraftModel, load(resolved, checkpoint)
    return kind(runner, resolved.settings.token_budget, most_requests=runner.capacity.sequences)


def load_backlogs(resolved: ResolvedConfig, kernels: Kernels) -> HiddenStateBuffer:
    """The target's end of a drafter that reads features, wherever that runs."""
    assert resolved.drafter and resolved.draft_network
    network, weights = resolved.draft_network, resolved.drafter.weights(kernels, TensorParallelGroup())
    return HiddenStateBuffer(
        network.hidden_state_window, network.projection_class(resolved.drafter.config, weights)
    )


def _network(resolved: ResolvedConfig, kernels: Kernels, target: ModelRunner | None) -> Model:
    assert resolved.drafter is not None
    network = cast(DraftNetwork, resolved.drafter.load(kernels, TensorParallelGroup()))
    del network.projection  # the target's end has its own
    if target and target.group.size == 1:
        network.target_embeddings = TargetEmbeddings(
            (decoder := cast(Decoder, target.model)).embedding.matrix, decoder.head.matrix
        )
    else:
        weights = resolved.target.embeddings_only().weights(kernels, TensorParallelGroup())
        network.target_embeddings = TargetEmbeddings.load(weights, resolved.target.config)
    return network
