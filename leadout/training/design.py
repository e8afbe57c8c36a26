"""What to train: the drafter that is given, or a new one sized for the target and the time."""

import json
import time
from typing import Any

import torch
from safetensors.torch import save_file

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import SpeculativeSettings
from leadout.engine.pairing import drafter_for
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.loader.hub import Source, read_json
from leadout.models.drafters.medusa import Medusa
from leadout.models.hf_config import with_overrides
from leadout.models.registry import ARCHITECTURES
from leadout.training.folder import Folder
from leadout.training.learners import Design
from leadout.training.optimiser import USUAL_STEPS
from leadout.training.options import TrainingOptions

_USUAL_GUESSES = {"dflash": 7, "eagle3": 5, "medusa": 3, "draft_model": 5}
_DENSE = [f"{family}ForCausalLM" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")]
_PARAMETERS_PER_ROOT_FLOP = 0.85  # the best size grows with the root of the arithmetic
_LARGEST_SHARE = 1 / 12  # of the target's weights, beyond which drafting costs more than it gains
_LAYER_SIZE = 4  # its weights, in squares of the width
_ROWS_PER_EXAMPLE = 300  # roughly


class Designer:
    def __init__(self, resolved: ResolvedConfig, options: TrainingOptions, device: torch.device) -> None:
        self._target, self._start = target, start = resolved.target, resolved.drafter
        self.method = resolved.method or options.method or "dflash"
        self.guesses = resolved.settings.largest_block or options.block_size or _USUAL_GUESSES[self.method]
        if target.build not in ARCHITECTURES.values():
            raise LeadoutError(
                f"{target.source.name} runs through transformers' own class, which gives no hidden states."
            )
        self._given = read_json(start.source.folder() / "config.json") if start else {}
        if start and not (
            self.method in _USUAL_GUESSES
            and (resolved.draft_network or self._given["architectures"][0] in _DENSE)
        ):
            raise LeadoutError(
                f"--from takes DFlash, EAGLE-3, Medusa, or a model that is one of {', '.join(_DENSE)}."
            )
        layers, width = target.config.num_hidden_layers, target.config.hidden_size
        # An early layer tells which token a position holds, and the late ones what is coming.
        usual = sorted({min(2, layers - 1), layers // 2, max(layers - 3, 1)} - {0}) or [1]
        read = resolved.aux_layers if start else (usual * 3)[:3] if self.method == "eagle3" else usual
        self.taps = [
            *(read if self.method in ("dflash", "eagle3") else ()),
            layers,
        ]  # the last gives the labels
        self._flops = _arithmetic_speed(device) * options.max_seconds * options.num_workers
        most = _LARGEST_SHARE * target.cache_spec.weight_bytes / target.dtype.itemsize
        self._parameters = max(min(_PARAMETERS_PER_ROOT_FLOP * self._flops**0.5, most), 7 * width**2)
        if start:
            self._parameters = start.cache_spec.weight_bytes / start.dtype.itemsize
        # Two states while one replaces the other, each with the momenta, and two saved drafters.
        tables = 2 * target.config.vocab_size * width * (self.method != "dflash")
        self.disk_bytes = 16 * self._parameters + 2 * target.dtype.itemsize * (self._parameters + tables)

    def design(self, folder: Folder) -> Design:
        """A resumed run keeps its sizes, whatever the machine's speed is now."""
        if not (path := folder.work / "config.json").exists():
            config = self._amended(self._given) if self._start else self._new_config()
            folder.write(path, lambda partial: partial.write_text(json.dumps(config)))
        config = read_json(path)
        examples = min(
            max(round(self._flops / (USUAL_STEPS * _ROWS_PER_EXAMPLE * 6 * self._parameters)), 4), 32
        )
        network = self._start or self._outline(folder)
        return Design(self.method, config, network, self._target, self._start, self.guesses, examples)

    def _outline(self, folder: Folder) -> Checkpoint:
        """The new network, read from its config as the server will read it."""
        source, target = Source(str(folder.work)), self._target
        if self.method == "draft_model":
            return Checkpoint.inspect(source, target.settings, None)
        if self.method == "medusa":  # whose shape the server takes from its tensors
            config = with_overrides(target.config, medusa_num_heads=self.guesses, medusa_num_layers=1)
            return Checkpoint.from_config(source, Medusa, config, target.settings, None)
        save_file({}, folder.work / "model.safetensors")
        settings = SpeculativeSettings(self.method, source.name, num_speculative_tokens=self.guesses)  # type: ignore[arg-type]
        return drafter_for(target, settings, target.tokenizer())

    def _amended(self, config: dict[str, Any]) -> dict[str, Any]:
        config = {key: value for key, value in config.items() if key != "quantization_config"}
        if self.method == "dflash":
            nested = config.get("dflash_config") or {}
            (nested if "block_size" in nested else config)["block_size"] = self.guesses + 1
        return config | ({"medusa_num_heads": self.guesses} if self.method == "medusa" else {})

    def _new_config(self) -> dict[str, Any]:
        target, width = self._target.config, self._target.config.hidden_size
        if self.method == "medusa":
            base = self._target.settings.model
            return {"medusa_num_heads": self.guesses, "medusa_num_layers": 1, "base_model_name_or_path": base}
        # Its width is that of the target's tables. What is left to choose is depth, and how thick a layer is.
        body = self._parameters - (len(self.taps) - 1) * width**2
        layers = 1 if self.method == "eagle3" else min(max(round(body / (_LAYER_SIZE * width**2)), 1), 5)
        head_size = 128 if width >= 2048 else 64 if width >= 256 else 16
        allowed = (count for count in range(1, width) if width % (2 * count) == 0)  # by transformers' Llama
        kv_heads = min(allowed, key=lambda count: abs(count - max(width / 4 / head_size, 3)))
        inner = (body / layers - 6 * kv_heads * head_size * width) / (3 * width)
        config = {
            "model_type": "llama",
            "dtype": str(self._target.dtype).removeprefix("torch."),
            "vocab_size": target.vocab_size,
            "hidden_size": width,
            "intermediate_size": 128 * max(round(min(inner, 4 * width) / 128), 1),
            "num_hidden_layers": layers,
            "num_attention_heads": 2 * kv_heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_size,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "max_position_embeddings": self._target.max_model_len,
            "tie_word_embeddings": False,
        }
        layer_ids = [tap - 1 for tap in self.taps[:-1]]
        if self.method == "draft_model":
            return config | {
                "architectures": ["LlamaForCausalLM"],
                "tie_word_embeddings": target.tie_word_embeddings,
            }
        if self.method == "eagle3":
            return config | {
                "architectures": ["LlamaForCausalLMEagle3"],
                "draft_vocab_size": min(max(target.vocab_size // 4, 256), target.vocab_size, 32000),
                "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": layer_ids},
            }
        own: dict[str, Any] = {"target_layer_ids": layer_ids, "mask_token_id": self._unused_token()}
        if target.model_type.startswith("gemma"):
            own |= {"input_embedding_scale": 1.0, "final_logit_softcapping": target.final_logit_softcapping}
        return config | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "attention_bias": True,
            "block_size": self.guesses + 1,
            "num_target_layers": target.num_hidden_layers,
            "dflash_config": own,
        }

    def _unused_token(self) -> int:
        tokenizer = self._target.tokenizer()
        spare = {
            tokenizer.added_tokens[text]
            for text in tokenizer.special_tokens
            if text not in tokenizer.template
        }
        return max(spare - self._target.end_tokens(tokenizer), default=self._target.config.vocab_size - 1)


def _arithmetic_speed(device: torch.device) -> float:
    """Operations a second, in the products that training uses."""
    size, dtype = (4096, torch.bfloat16) if device.type == "cuda" else (512, torch.float32)
    matrix, seconds = torch.ones(size, size, dtype=dtype, device=device), []
    for _ in range(10):
        began = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)
