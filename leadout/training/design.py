"""Chooses what to train: the drafter that is given, or a new one sized for the target and the time."""

import json
import time
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import SpeculativeSettings
from leadout.engine.pairing import drafter_for
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.loader.hub import Source
from leadout.loader.json_file import read_json
from leadout.models.drafters.detection import is_dflash2, read_raw_config, samples_from_anchor
from leadout.models.drafters.medusa import Medusa
from leadout.models.registry import ARCHITECTURES
from leadout.training.optimizer import TUNED_NUM_STEPS
from leadout.training.options import TrainingOptions
from leadout.training.output_folder import OutputFolder

_DEFAULT_BLOCK_SIZES = {"dflash": 7, "eagle3": 5, "medusa": 3, "draft_model": 5}
_DENSE_ARCHITECTURES = [f"{family}ForCausalLM" for family in ("Llama", "Mistral", "Qwen2", "Qwen3")]

_PARAMETERS_PER_SQRT_FLOP = 0.85  # the best size grows with the square root of the compute budget
_MAX_FRACTION_OF_TARGET = 1 / 12  # of its parameters, beyond which drafting costs more than it gains
_LAYER_PARAMETERS = 4  # in units of the hidden size squared
_MIN_PARAMETERS = 7  # likewise
_MAX_LAYERS = 5

_FLOPS_PER_PARAMETER_AND_ROW = 6  # for a forward and a backward pass
_TYPICAL_ROWS_PER_EXAMPLE = 300
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 32


class DrafterDesign(NamedTuple):
    """The drafter to train: its method, its network's config and the sizes of a training step."""

    method: str
    config: dict[str, Any]  # its config.json
    drafter: Checkpoint  # that config as the server reads it, which can build the network
    target: Checkpoint
    initial: Checkpoint | None  # the drafter to fine-tune
    block_size: int
    batch_size: int  # the most examples in a step


class DrafterDesigner:
    """Chooses the drafter to train.

    The method, block size and layer ids are settled on construction, and the network's shape in `design`.
    """

    def __init__(self, resolved: ResolvedConfig, options: TrainingOptions, device: torch.device) -> None:
        self._target = resolved.target
        self._initial = resolved.drafter
        self.method = resolved.method or options.method or "dflash"
        if self._target.build not in ARCHITECTURES.values():
            raise LeadoutError(
                f"{self._target.source.name} runs through transformers' own class, "
                "which gives no hidden states."
            )
        self._initial_config: dict[str, Any] = {}
        if self._initial:
            self._initial_config = read_json(self._initial.source.folder() / "config.json")
            self._check_trainable(resolved)
        self.block_size = (
            resolved.settings.largest_block or options.block_size or _DEFAULT_BLOCK_SIZES[self.method]
        )
        # The target's layers whose hidden states are stored: the drafter's inputs, and last the final hidden
        # state, from which the labels are computed.
        self.layer_ids = [*self._input_layer_ids(resolved), self._target.config.num_hidden_layers]
        self._flop_budget = _measure_flops_per_second(device) * options.max_seconds * options.num_workers
        self._num_parameters = self._choose_num_parameters()

    @property
    def checkpoint_bytes(self) -> float:
        """The most disk that checkpoints take, which is while a new one replaces the last."""
        config = self._target.config
        saved_parameters = self._num_parameters
        if self.method != "dflash":  # the others are saved with an embedding and an LM head
            saved_parameters += 2 * config.vocab_size * config.hidden_size
        training_state = 8 * self._num_parameters  # weights and momenta, in float32
        return 2 * (training_state + self._target.dtype.itemsize * saved_parameters)

    def design(self, folder: OutputFolder) -> DrafterDesign:
        """Choose the drafter's config and store it, so that a resumed run keeps it on any machine."""
        config_path = folder.work_dir / "config.json"
        if not config_path.exists():
            config = self._fine_tuning_config() if self._initial else self._new_config()
            folder.write_atomically(config_path, lambda path: path.write_text(json.dumps(config)))
        flops_per_example = _TYPICAL_ROWS_PER_EXAMPLE * _FLOPS_PER_PARAMETER_AND_ROW * self._num_parameters
        affordable_batch_size = round(self._flop_budget / (TUNED_NUM_STEPS * flops_per_example))
        return DrafterDesign(
            method=self.method,
            config=read_json(config_path),
            drafter=self._initial or self._inspect_new_drafter(folder),
            target=self._target,
            initial=self._initial,
            block_size=self.block_size,
            batch_size=min(max(affordable_batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE),
        )

    def _check_trainable(self, resolved: ResolvedConfig) -> None:
        """Refuse to fine-tune a drafter whose network the training kernels cannot run."""
        known_method = self.method in _DEFAULT_BLOCK_SIZES
        if self.method == "dflash" and self._initial:
            keys = read_raw_config(self._initial.source)
            is_first_version = not is_dflash2(keys) and not samples_from_anchor(keys)
            known_method = is_first_version and "speculators_model_type" not in keys
        if known_method and (
            resolved.draft_network or self._initial_config["architectures"][0] in _DENSE_ARCHITECTURES
        ):
            return
        architectures = ", ".join(_DENSE_ARCHITECTURES)
        raise LeadoutError(
            "--from takes DFlash in its first version and layout, EAGLE-3, Medusa, or a model that is one of "
            f"{architectures}."
        )

    def _input_layer_ids(self, resolved: ResolvedConfig) -> list[int]:
        """The target's layers whose auxiliary hidden states the drafter takes as input."""
        if self.method not in ("dflash", "eagle3"):
            return []
        if self._initial:
            return list(resolved.aux_layers)
        # An early layer tells which token a position holds, and the late ones what is coming.
        num_layers = self._target.config.num_hidden_layers
        candidates = {min(2, num_layers - 1), num_layers // 2, max(num_layers - 3, 1)}
        layer_ids = sorted(candidates - {0})
        if self.method == "eagle3":  # it takes exactly three, so a shallow target's are repeated
            return (layer_ids * 3)[:3]
        return layer_ids

    def _choose_num_parameters(self) -> float:
        if self._initial:
            return self._initial.count_parameters()
        compute_optimal = _PARAMETERS_PER_SQRT_FLOP * self._flop_budget**0.5
        largest = _MAX_FRACTION_OF_TARGET * self._target.count_parameters()
        smallest = _MIN_PARAMETERS * self._target.config.hidden_size**2
        return max(min(compute_optimal, largest), smallest)

    def _inspect_new_drafter(self, folder: OutputFolder) -> Checkpoint:
        """Read the new drafter's config as the server will, although it has no weights yet."""
        source = Source(str(folder.work_dir))
        target = self._target
        if self.method == "draft_model":
            return Checkpoint.inspect(source, target.settings, None)
        if self.method == "medusa":  # the server takes its shape from its tensors
            config = Medusa.configure(None, {}, target.config, self.block_size).config
            return Checkpoint.from_config(source, Medusa, config, target.settings, None)
        save_file({}, folder.work_dir / "model.safetensors")
        settings = SpeculativeSettings(self.method, source.name, num_speculative_tokens=self.block_size)  # type: ignore[arg-type]
        return drafter_for(target, settings, target.tokenizer())

    def _fine_tuning_config(self) -> dict[str, Any]:
        """The initial drafter's config, for unquantized weights and for the block size being trained."""
        config = dict(self._initial_config)
        config.pop("quantization_config", None)
        if self.method == "dflash":
            nested = config.get("dflash_config") or {}
            section = nested if "block_size" in nested else config
            section["block_size"] = self.block_size + 1  # DFlash counts the anchor too
        elif self.method == "medusa":
            config["medusa_num_heads"] = self.block_size
        return config

    def _new_config(self) -> dict[str, Any]:
        """The config.json of a new drafter, in its method's published layout."""
        target_config = self._target.config
        if self.method == "medusa":
            return {
                "medusa_num_heads": self.block_size,
                "medusa_num_layers": 1,
                "base_model_name_or_path": self._target.settings.model,
            }
        if self.method == "draft_model":
            return self._decoder_config() | {
                "architectures": ["LlamaForCausalLM"],
                "tie_word_embeddings": target_config.tie_word_embeddings,
            }
        # Ours name the layer that a hidden state enters, and the published configs the one that it leaves.
        layer_ids = [layer_id - 1 for layer_id in self.layer_ids[:-1]]
        if self.method == "eagle3":
            vocab_size = target_config.vocab_size
            return self._decoder_config() | {
                "architectures": ["LlamaForCausalLMEagle3"],
                "draft_vocab_size": min(max(vocab_size // 4, 256), vocab_size, 32000),
                "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": layer_ids},
            }
        dflash_config: dict[str, Any] = {"target_layer_ids": layer_ids, "mask_token_id": self._unused_token()}
        if target_config.model_type.startswith("gemma"):
            dflash_config["input_embedding_scale"] = 1.0
            dflash_config["final_logit_softcapping"] = target_config.final_logit_softcapping
        return self._decoder_config() | {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "attention_bias": True,
            "block_size": self.block_size + 1,
            "num_target_layers": target_config.num_hidden_layers,
            "dflash_config": dflash_config,
        }

    def _decoder_config(self) -> dict[str, Any]:
        """A Llama config with the target's hidden size, and the depth and MLP size that the budget allows."""
        hidden_size = self._target.config.hidden_size
        projection_parameters = (len(self.layer_ids) - 1) * hidden_size**2
        decoder_parameters = self._num_parameters - projection_parameters
        num_layers = 1
        if self.method != "eagle3":
            affordable_layers = round(decoder_parameters / (_LAYER_PARAMETERS * hidden_size**2))
            num_layers = min(max(affordable_layers, 1), _MAX_LAYERS)

        head_dim = _choose_head_dim(hidden_size)
        num_kv_heads = _choose_num_kv_heads(hidden_size, head_dim)
        num_heads = 2 * num_kv_heads
        attention_parameters = 2 * (num_heads + num_kv_heads) * head_dim * hidden_size
        mlp_parameters = decoder_parameters / num_layers - attention_parameters
        intermediate_size = min(mlp_parameters / (3 * hidden_size), 4 * hidden_size)
        return {
            "model_type": "llama",
            "dtype": str(self._target.dtype).removeprefix("torch."),
            "vocab_size": self._target.config.vocab_size,
            "hidden_size": hidden_size,
            "intermediate_size": 128 * max(round(intermediate_size / 128), 1),
            "num_hidden_layers": num_layers,
            "num_attention_heads": num_heads,
            "num_key_value_heads": num_kv_heads,
            "head_dim": head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": 1e-6,
            "rope_theta": 10000.0,
            "max_position_embeddings": self._target.max_model_len,
            "tie_word_embeddings": False,
        }

    def _unused_token(self) -> int:
        """A token to serve as DFlash's mask: a special one that chats never hold, or else the last."""
        tokenizer = self._target.tokenizer()
        unused = {
            tokenizer.added_tokens[text]
            for text in tokenizer.special_tokens
            if text not in tokenizer.template
        }
        unused -= self._target.end_tokens(tokenizer)
        return max(unused, default=self._target.config.vocab_size - 1)


def _choose_head_dim(hidden_size: int) -> int:
    if hidden_size >= 2048:
        return 128
    if hidden_size >= 256:
        return 64
    return 16


def _choose_num_kv_heads(hidden_size: int, head_dim: int) -> int:
    """Enough KV heads to span about a quarter of the hidden size, and about three at the least."""
    wanted = max(hidden_size / 4 / head_dim, 3)
    # transformers' Llama needs the query heads, of which there are twice as many, to divide the hidden size.
    allowed = [count for count in range(1, hidden_size) if hidden_size % (2 * count) == 0]
    return min(allowed, key=lambda count: abs(count - wanted))


def _measure_flops_per_second(device: torch.device) -> float:
    """Time a matmul in the precision that training uses on this device."""
    size = 4096 if device.type == "cuda" else 512
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    timings = []
    for _ in range(10):
        started_at = time.perf_counter()
        (matrix @ matrix)[0, 0].item()  # reading a value waits for the device
        timings.append(time.perf_counter() - started_at)
    return 2 * size**3 / min(timings)
