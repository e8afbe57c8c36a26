"""Weighs a config's models against the cards that they would get, by the arithmetic that replicas use."""

from collections.abc import Iterator

import torch

from leadout.cluster.hardware import CARD_GIB
from leadout.cluster.placement import claims
from leadout.cluster.preflight import share_memory
from leadout.config import Config
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT, CacheSize, layer_kind
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.cache_sizing import desired_cache_size
from leadout.engine.worker.memory_budget import GpuMemory, GpuMemoryBudget
from leadout.kernels.constants import PAGE_SIZE
from leadout.machine import gigabytes


class _EmptyCard(GpuMemory):
    def __init__(self, gib: float) -> None:
        self.device, self.total = torch.device("cuda"), int(gib * 2**30)

    def held(self) -> int:
        return 0


def _holds(checkpoint: Checkpoint, room: CacheSize) -> str:
    kinds, tokens = {*map(layer_kind, checkpoint.cache_spec.shapes)}, f"{room.pages * PAGE_SIZE:,} tokens"
    if kinds <= {FULL_ATTENTION}:
        return tokens
    slots = room.state_slots
    seats = f"{slots:,} {'request' if RECURRENT in kinds else 'whole window'}{'s' * (slots > 1)}"
    return f"{tokens} and {seats}" if FULL_ATTENTION in kinds else seats


def estimate(placed: Config, given_gib: float | None, local_gib: float | None) -> Iterator[str]:
    resolved, taken = ResolvedConfig.resolve(placed.settings), claims(placed)
    target = resolved.target
    settings = share_memory(resolved, placed).settings if placed.device == "cpu" else placed.settings
    room = desired_cache_size(settings, target.rank_cache_spec, target.max_model_len, torch.device("cpu"))
    for role, checkpoint in zip(("Target", "Drafter"), resolved.checkpoints, strict=False):
        card = taken.get(role, taken["Target"]).card
        line = f"{checkpoint.source.name}: {gigabytes(checkpoint.rank_cache_spec.weight_bytes)} of weights"
        line += " for each rank" * (checkpoint.ranks > 1)
        if placed.device == "cpu":
            yield f"{line}, and a cache of {_holds(checkpoint, room)} in this machine's RAM"
        elif gib := given_gib or (CARD_GIB.get(card) if card else local_gib):
            room = GpuMemoryBudget(resolved, checkpoint, _EmptyCard(gib)).estimate()
            yield f"{line}, and a cache of about {_holds(checkpoint, room)} on a card of {gib:.0f} GiB"
        else:
            yield f"{line}. To see whether that fits, give --gpu-memory."
