"""Loads the drafter that a blueprint names."""

from collections.abc import Callable
from typing import cast

from leadout.engine.blueprint import Blueprint
from leadout.engine.checkpoints.checkpoint import Checkpoint
from leadout.engine.drafters.draft_model import DraftModel
from leadout.engine.drafters.guessing import ModelDrafter
from leadout.engine.drafters.heads import HeadsDrafter
from leadout.engine.drafters.interface import Drafter
from leadout.engine.drafters.networks.medusa import Medusa
from leadout.engine.drafters.networks.network import Network, Tables, Way
from leadout.engine.drafters.ngram import NgramDrafter
from leadout.engine.drafters.readers import BlockDrafter, BorrowingDrafter, ChainDrafter
from leadout.engine.execution.parallel import Group
from leadout.engine.execution.runner import Runner
from leadout.engine.features import Backlogs
from leadout.engine.models.decoder import Decoder
from leadout.engine.models.interface import Model
from leadout.kernels.interface import Kernels

Load = Callable[[Blueprint, Checkpoint], Runner]

_WITH_A_CACHE: dict[Way, type[ModelDrafter]] = {"block": BlockDrafter, "chain": ChainDrafter}


def load_inline(blueprint: Blueprint, target: Runner) -> Drafter:
    """In the target's process, where it can share what the target has loaded."""
    if (checkpoint := blueprint.drafter) is None:
        assert blueprint.settings.speculative_config is not None
        return NgramDrafter(blueprint.settings.speculative_config.lookup_lengths)
    network, kernels, most = blueprint.network, target.passes.kernels, target.capacity.sequences
    if network and network.way == "heads":
        return HeadsDrafter(cast(Medusa, checkpoint.load(kernels, Group())), most)
    if network and network.way == "borrowing":
        layers = network.borrowed_layers(target.model)
        return BorrowingDrafter(target.lend(_network(blueprint, kernels, target), layers), most)
    return load_model_drafter(blueprint, target=target)


def load_model_drafter(
    blueprint: Blueprint, load: Load = Runner.load, target: Runner | None = None
) -> ModelDrafter:
    """One with a cache of its own. `load` is for a draft model, which may have several ranks."""
    checkpoint = blueprint.drafter
    assert checkpoint is not None
    if blueprint.network:
        kind, shared = _WITH_A_CACHE[blueprint.network.way], target.passes.kernels if target else None
        runner = Runner.load(
            blueprint, checkpoint, shared, build=lambda own, _: _network(blueprint, own, target)
        )
    else:
        kind, runner = DraftModel, load(blueprint, checkpoint)
    return kind(runner, blueprint.settings.token_budget, most_requests=runner.capacity.sequences)


def load_backlogs(blueprint: Blueprint, kernels: Kernels) -> Backlogs:
    """The target's end of a drafter that reads features, wherever that runs."""
    assert blueprint.drafter and blueprint.network
    network, weights = blueprint.network, blueprint.drafter.weights(kernels, Group())
    return Backlogs(network.window, network.projection_kind(blueprint.drafter.config, weights))


def _network(blueprint: Blueprint, kernels: Kernels, target: Runner | None) -> Model:
    assert blueprint.drafter is not None
    network = cast(Network, blueprint.drafter.load(kernels, Group()))
    del network.project  # the target's end has its own
    if target and target.group.size == 1:
        network.tables = Tables(
            (decoder := cast(Decoder, target.model)).embedding.matrix, decoder.head.matrix
        )
    else:
        weights = blueprint.target.token_tables().weights(kernels, Group())
        network.tables = Tables.load(weights, blueprint.target.config)
    return network
