"""Loads the drafter that a blueprint names."""

from collections.abc import Callable
from typing import cast

from leadout.engine.blueprint import Blueprint
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.drafters.assistant import KINDS, Assistant
from leadout.engine.drafters.dflash import DFlash
from leadout.engine.drafters.draft_model import DraftModel
from leadout.engine.drafters.eagle3 import Eagle3
from leadout.engine.drafters.guessing import ModelDrafter
from leadout.engine.drafters.heads import HeadsDrafter
from leadout.engine.drafters.interface import Drafter
from leadout.engine.drafters.medusa import Medusa
from leadout.engine.drafters.mtp import Mtp
from leadout.engine.drafters.network import Network, Tables
from leadout.engine.drafters.ngram import NgramDrafter
from leadout.engine.drafters.readers import BlockDrafter, BorrowingDrafter, ChainDrafter
from leadout.engine.features import Backlogs
from leadout.engine.models.decoder import Decoder
from leadout.engine.models.gemma4 import Gemma4
from leadout.engine.models.interface import Model
from leadout.engine.parallel import Group
from leadout.engine.runner import Runner
from leadout.kernels.interface import Kernels

Load = Callable[[Blueprint, Checkpoint], Runner]

_WITH_A_CACHE: dict[object, type[ModelDrafter]] = {
    DFlash: BlockDrafter,
    Eagle3: ChainDrafter,
    Mtp: ChainDrafter,
}


def load_inline(blueprint: Blueprint, target: Runner) -> Drafter:
    """In the target's process, where it can share what the target has loaded."""
    if (checkpoint := blueprint.drafter) is None:
        return NgramDrafter.load(blueprint)
    kernels, most = target.passes.kernels, target.capacity.sequences
    if checkpoint.build is Medusa:
        return HeadsDrafter(cast(Medusa, checkpoint.load(kernels, Group())), most)
    if checkpoint.build is Assistant:
        layers = [cast(Gemma4, target.model).last_cache[kind] for kind in KINDS]
        return BorrowingDrafter(target.lend(_network(blueprint, kernels, target), layers), most)
    return load_with_cache(blueprint, target=target)


def load_with_cache(
    blueprint: Blueprint, load: Load = Runner.load, target: Runner | None = None
) -> ModelDrafter:
    """`load` is for a draft model, which may have several ranks."""
    checkpoint = blueprint.drafter
    assert checkpoint is not None
    if kind := _WITH_A_CACHE.get(checkpoint.build):
        shared = target.passes.kernels if target else None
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
