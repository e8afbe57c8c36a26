"""Chooses what to train: the drafter that is given, or a new one sized for the target and the time."""

import json
import time
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import SpeculativeSettings
from leadout.engine.drafter_design import (
    DEFAULT_BLOCK_SIZES,
    TRAINABLE_DRAFTERS,
    input_layer_ids,
    is_trainable,
    new_drafter_config,
)
from leadout.engine.pairing import drafter_for
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import LeadoutError
from leadout.loader.hub import Source
from leadout.loader.json_file import read_json
from leadout.models.drafters.medusa import Medusa
from leadout.models.registry import ARCHITECTURES
from leadout.training.optimizer import TUNED_NUM_STEPS
from leadout.training.options import TrainingOptions
from leadout.training.output_folder import OutputFolder

_PARAMETERS_PER_SQRT_FLOP = 0.85  # the best size grows with the square root of the compute budget
_MAX_FRACTION_OF_TARGET = 1 / 12  # of its parameters, beyond which drafting costs more than it gains
_MIN_PARAMETERS = 7  # in units of the hidden size squared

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
        if self._initial and not is_trainable(self._initial, self.method):
            raise LeadoutError(f"--from takes {TRAINABLE_DRAFTERS}.")
        self.block_size = (
            resolved.settings.largest_block or options.block_size or DEFAULT_BLOCK_SIZES[self.method]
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
            config = self._choose_config()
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

    def _choose_config(self) -> dict[str, Any]:
        if self._initial:
            return fine_tuning_config(self._initial, self.method, self.block_size)
        return new_drafter_config(self._target, self.method, self.block_size, self._num_parameters)

    def _input_layer_ids(self, resolved: ResolvedConfig) -> list[int]:
        """The target's layers whose auxiliary hidden states the drafter takes as input."""
        if self._initial and self.method in ("dflash", "eagle3"):
            return list(resolved.aux_layers)
        return input_layer_ids(self._target, self.method)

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


def fine_tuning_config(initial: Checkpoint, method: str, block_size: int) -> dict[str, Any]:
    """A drafter's config.json, for unquantized weights and for the block size that it is to be trained at."""
    config = read_json(initial.source.folder() / "config.json")
    config.pop("quantization_config", None)
    if method == "dflash":
        nested = config.get("dflash_config") or {}
        section = nested if "block_size" in nested else config
        section["block_size"] = block_size + 1  # DFlash counts the anchor too
    elif method == "medusa":
        config["medusa_num_heads"] = block_size
    return config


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
