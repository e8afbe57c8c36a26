"""How `leadout apply` gives running replicas a drafter that differs from theirs only in its weights.

Serve replaces every replica if an application's `args` change. So the `args` are submitted as they were, and
the new weights are named in the Router's `user_config`, from which the replicas take them between steps.
"""

import copy
from typing import Any

from leadout.cluster import application
from leadout.cluster.model_update import ChangedFiles, applied_weights_of
from leadout.cluster.rollout import RunningApplication
from leadout.config import Config
from leadout.config.settings import APPLIED_WEIGHTS, FILES_VERSION

_DRAFTER_KEYS = ("model", "revision")


def with_live_weights(
    config: Config, running: RunningApplication, changed_files: ChangedFiles | None, dry_run: bool
) -> Config | None:
    """Return a placed config that changes the drafter's weights with no restart, or None if there is none.

    `changed_files` is what `pin_to_present_files` has found.
    """
    old_args = running.application["args"]
    old_drafter = old_args.get("speculative_config") or {}
    new_drafter = config.application["args"].get("speculative_config") or {}
    # A drafter that learns has versions, which belong to the weights that it started from.
    if not old_drafter.get("model") or not new_drafter.get("model") or config.settings.learn:
        return None
    is_renamed = any(old_drafter.get(key) != new_drafter.get(key) for key in _DRAFTER_KEYS)
    applied = applied_weights_of(running.application)
    goes_back = applied is not None and applied["id"] != applied["replaces"]  # to those that `old_args` name
    if not (is_renamed or goes_back or changed_files) or (changed_files and changed_files.changes_the_text):
        return None

    tree = copy.deepcopy(config.tree)
    args = Config(tree, config.settings).application["args"]
    _copy_keys(old_drafter, args["speculative_config"], *_DRAFTER_KEYS)
    _copy_keys(old_args, args, FILES_VERSION)
    placed = running.place(Config.parse(tree))
    if running.restarts(placed):
        return None
    weights = application.check_live_weights_on_head(config, old_args, fetch=not dry_run)
    if weights is None:
        return None
    placed.deployments["Router"]["user_config"][APPLIED_WEIGHTS] = weights
    return placed


def _copy_keys(source: dict[str, Any], destination: dict[str, Any], *keys: str) -> None:
    """Make these keys of `destination` as they are in `source`, which may lack them."""
    for key in keys:
        destination.pop(key, None)
        if key in source:
            destination[key] = source[key]
