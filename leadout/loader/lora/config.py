"""Reads adapter_config.json, and refuses the variants of LoRA that cannot be merged exactly."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leadout.errors import StartupError
from leadout.loader.json_file import read_json

ADAPTER_CONFIG = "adapter_config.json"

_HONOURED_KEYS = {
    "peft_type",
    "base_model_name_or_path",
    "revision",
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "init_lora_weights",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
}
# These matter only in training, or say what the adapter's tensors show by themselves.
_HARMLESS_KEYS = {
    "auto_mapping",
    "bias",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "runtime_config",
    "target_modules",
    "task_type",
    "use_dora",
}
# Any other way of initializing changes the base's own weights, and the adapter fits only those.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE_IT = "Merge it with peft's merge_and_unload, and serve the result."


@dataclass(frozen=True)
class LoraConfig:
    """The settings of a PEFT LoRA adapter that decide what is merged."""

    base_model: str | None
    base_revision: str | None
    alpha: float
    alpha_pattern: Mapping[str, float]  # by a regex for the end of a module's name
    is_rank_stabilized: bool
    modules_to_save: tuple[str, ...]
    trainable_tokens: Any  # token ids of the input embedding, or such lists by the end of a module's name
    keeps_weights_tied: bool

    @classmethod
    def read(cls, adapter_name: str, folder: Path) -> "LoraConfig":
        keys = read_json(folder / ADAPTER_CONFIG)
        if keys.get("peft_type") != "LORA":
            raise StartupError(f"{adapter_name} is a {keys.get('peft_type')} adapter, not LoRA. {_MERGE_IT}")
        if keys.get("task_type") not in (None, "CAUSAL_LM"):
            raise StartupError(f"The adapter {adapter_name} is for {keys['task_type']}, and not CAUSAL_LM.")
        unsupported = [key for key in sorted(keys.keys() - _HONOURED_KEYS - _HARMLESS_KEYS) if keys[key]]
        if keys.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
            unsupported.append(f"init_lora_weights to {keys['init_lora_weights']}")
        if unsupported:
            raise StartupError(
                f"The adapter {adapter_name} sets {unsupported[0]}, which leadout lacks. {_MERGE_IT}"
            )
        try:
            alpha_pattern = dict(keys.get("alpha_pattern") or {})
            return cls(
                base_model=str(keys.get("base_model_name_or_path") or "") or None,
                base_revision=str(keys.get("revision") or "") or None,
                alpha=float(keys.get("lora_alpha", 8)),
                alpha_pattern={re.compile(key).pattern: float(alpha) for key, alpha in alpha_pattern.items()},
                is_rank_stabilized=bool(keys.get("use_rslora")),
                modules_to_save=tuple(map(str, keys.get("modules_to_save") or ())),
                trainable_tokens=keys.get("trainable_token_indices"),
                keeps_weights_tied=bool(keys.get("ensure_weight_tying")),
            )
        except (TypeError, ValueError, re.error) as error:
            raise StartupError(f"The {ADAPTER_CONFIG} of {adapter_name} is invalid: {error}") from error

    def scaling(self, module: str, rank: int) -> float:
        """What the product of a module's two factors is multiplied by."""
        alpha = self.alpha
        for pattern, own_alpha in self.alpha_pattern.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                alpha = own_alpha
                break
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)

    def trainable_token_ids(self, module: str) -> Any:
        """The rows of an embedding or a head that the adapter replaces."""
        if not isinstance(self.trainable_tokens, dict):
            return self.trainable_tokens
        for name, token_ids in self.trainable_tokens.items():
            if module.endswith(name):
                return token_ids
        # A tied head follows the embedding's tokens.
        return next(iter(self.trainable_tokens.values()), None)
