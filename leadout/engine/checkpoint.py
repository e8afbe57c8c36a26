"""A model before it is loaded: what it is, which tensors it needs, and how much memory it will take."""

from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from leadout.engine import fp8
from leadout.engine.footprint import Footprint
from leadout.engine.hub import Source, read_json
from leadout.engine.models import ARCHITECTURES
from leadout.engine.models.interface import Model
from leadout.engine.parallel import Group
from leadout.engine.settings import EngineSettings
from leadout.engine.weights import Inventory, Loader, Shape, TensorFiles
from leadout.errors import StartupError
from leadout.kernels.interface import Kernels
from leadout.machine import return_freed_memory
from leadout.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """Plain data, so that a replica can load it without the seconds that importing transformers takes."""

    source: Source
    architecture: str
    config: SimpleNamespace
    dtype: torch.dtype  # of the weights that are not FP8
    fp8_layout: fp8.Layout | None
    cache_dtype: torch.dtype
    context: int  # the most tokens in a sequence
    tensor_shapes: dict[str, Shape]
    footprint: Footprint  # of the whole model
    rank_footprint: Footprint  # of its largest rank
    settings: EngineSettings
    ranks: int = 1

    @classmethod
    def inspect(cls, source: Source, settings: EngineSettings, most_context: int | None) -> "Checkpoint":
        architecture, config, layout = _read_config(source.name, source.folder())
        name = config.dtype if settings.dtype == "auto" else settings.dtype
        dtype = getattr(torch, name) if name in ("bfloat16", "float16") else torch.float32
        # float16 is eight times as precise as bfloat16, in the same room.
        usual = torch.float32 if dtype == torch.float32 else torch.float16
        cache_dtype = torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else usual
        context = min(config.max_position_embeddings, most_context or config.max_position_embeddings)
        inventory = Inventory(dtype, layout, Group())
        whole = _weigh(architecture, config, inventory, cache_dtype)
        shapes = inventory.shapes
        return cls(
            source, architecture, config, dtype, layout, cache_dtype, context, shapes, whole, whole, settings
        )

    def divided(self, ranks: int, setting: str) -> "Checkpoint":
        """Among `ranks`, which is the value of `setting`."""
        inventories = (Inventory(self.dtype, self.fp8_layout, Group(rank, ranks)) for rank in range(ranks))
        try:
            largest = max(
                _weigh(self.architecture, self.config, each, self.cache_dtype) for each in inventories
            )
        except StartupError as error:
            raise StartupError(f"{setting} {ranks} does not suit {self.source.name}: {error}") from error
        return replace(self, ranks=ranks, rank_footprint=largest)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(
            self.source.folder(),
            chat_template=self.settings.chat_template,
            tool_call_parser=self.settings.tool_call_parser,
            reasoning_parser=self.settings.reasoning_parser,
            trust_remote_code=self.settings.trust_remote_code,
        )

    def end_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        named = [self.config.eos_token_id, tokenizer.end_token]
        if (generation_config := self.source.folder() / "generation_config.json").is_file():
            named.append(read_json(generation_config).get("eos_token_id"))
        listed = (ids if isinstance(ids, list) else [ids] for ids in named if ids is not None)
        return frozenset().union(*listed)

    def fetch_weights(self) -> TensorFiles:
        return TensorFiles(self.source.weight_files(), self.tensor_shapes)

    def load(self, kernels: Kernels, group: Group) -> Model:
        weights = Loader(self.fetch_weights(), self.dtype, kernels, group)
        model = ARCHITECTURES[self.architecture](self.config, weights, self.context)
        return_freed_memory()
        return model


def _weigh(architecture: str, config: Any, inventory: Inventory, cache_dtype: torch.dtype) -> Footprint:
    outline = ARCHITECTURES[architecture](config, inventory, 1)
    return Footprint(inventory.bytes, tuple(outline.cache_shapes), cache_dtype)


def _read_config(name: str, folder: Path) -> tuple[str, Any, fp8.Layout | None]:
    """transformers fills in the defaults, and brings older spellings up to date."""
    from transformers import AutoConfig

    raw = read_json(folder / "config.json")
    architecture = next(iter(raw.get("architectures") or []), raw.get("model_type"))
    if architecture not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise StartupError(f"{name} has the architecture {architecture}. leadout supports {supported}.")
    layout = fp8.read_layout(name, raw.get("quantization_config"))
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise types of their own
        raise StartupError(f"The config.json of {name} is invalid: {' '.join(str(error).split())}") from error
    return architecture, SimpleNamespace(**config.to_dict()), layout
