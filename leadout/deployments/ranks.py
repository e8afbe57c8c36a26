"""The ranks of one replica's model. The replica itself is rank 0."""

from typing import Any

from leadout.engine.blueprint import Blueprint
from leadout.engine.checkpoint import Checkpoint
from leadout.engine.runner import Runner


class Ranks:
    def load(self, blueprint: Blueprint, checkpoint: Checkpoint) -> Runner:
        return Runner.load(blueprint, checkpoint)

    def whereabouts(self) -> list[dict[str, Any]]:
        """Of each rank after the first."""
        return []

    async def check_health(self) -> None:
        """Raises if a rank has died."""
