"""The classes that Serve makes replicas of. `build_app` names them by import path, and so needs no torch."""

import asyncio
from typing import Any

from ray import serve

from leadout.api.keys import ApiKey
from leadout.cluster.api_keys import KeyFollower
from leadout.cluster.imports import importing_without_gc
from leadout.cluster.resolved_config_store import ReplicaModels

with importing_without_gc():
    # The deployments come first, because they set OpenMP's variables before they load torch.
    from leadout.deployments.drafter.drafter import Drafter
    from leadout.deployments.router.router import Router
    from leadout.deployments.target.target import Target
    from leadout.deployments.trainer.trainer import Trainer

from leadout.cluster.replica_start import starting_on_deployed_files


class RouterWithKeys(Router):
    """A Router whose API keys follow the cluster store, or else the environment of its node."""

    def __init__(self, *args: Any) -> None:
        with importing_without_gc():  # its tokenizer imports transformers
            super().__init__(*args)
        self._key_follower = KeyFollower(self.access)
        self._key_following = asyncio.create_task(self._key_follower.run())

    async def reload_api_keys(self) -> None:
        """Read the stored keys again. A command calls this on every running Router after it changes them."""
        await self._key_follower.reload_stored_keys()

    async def list_api_keys(self) -> list[ApiKey]:
        """Return the keys that this Router takes, which hold no secret."""
        return self.access.keys


RouterReplica = serve.ingress()(starting_on_deployed_files(RouterWithKeys))
TargetReplica = starting_on_deployed_files(Target)
DrafterReplica = starting_on_deployed_files(Drafter)


class TrainerReplica(Trainer):
    """A Trainer, which reads no file as it starts, and so has none to wait for."""

    def __init__(self, models: ReplicaModels) -> None:
        super().__init__(models.resolved_config())
