"""Lays the command line's flags over the `args` of a config file."""

from collections.abc import Mapping
from typing import Any

from leadout.config.validation import Tree
from leadout.engine.config import SpeculativeSettings, with_checkpoint_defaults, without_method_aliases


def override_args(args: Mapping[str, Any], overrides: Mapping[str, Any]) -> Tree:
    """Merge `overrides` into `args`. A new model drops the old one's name, revision and drafter."""
    model_changes = "model" in overrides
    merged = _without(args, "speculative_config")
    if model_changes:
        merged = _without(merged, "served_model_name", "revision", "base_model")
    merged.update(overrides)

    old_speculative = args.get("speculative_config") or {}
    new_speculative = overrides.get("speculative_config")
    if new_speculative is not None:
        merged["speculative_config"] = _override_speculative(old_speculative, new_speculative, model_changes)
    elif old_speculative and not model_changes:
        merged["speculative_config"] = old_speculative
    return merged


def _override_speculative(old: Tree, new: Tree, target_changes: bool) -> Tree:
    """Merge two `speculative_config` blocks. A new method drops all of the old block."""
    new = without_method_aliases(new)
    keeps_drafter = "model" in old and "model" not in new and not target_changes
    if "method" not in new and not keeps_drafter:
        new = with_checkpoint_defaults(new)
    old_method = with_checkpoint_defaults(old).get("method", SpeculativeSettings.method)
    if new.get("method", old_method) != old_method:
        return new
    if target_changes or "model" in new:
        old = _without(old, "model", "revision")
    return old | new


def _without(settings: Mapping[str, Any], *keys: str) -> Tree:
    return {key: value for key, value in settings.items() if key not in keys}
