"""A model before it is loaded: what it is, which tensors it needs, and how much memory it will take."""

import math
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from leadout.engine.hub import Source, read_json
from leadout.engine.memory import Footprint
from leadout.engine.models import ARCHITECTURES, Model
from leadout.engine.settings import Dtype
from leadout.engine.weights import Inventory, Loader, Shape, TensorFiles
from leadout.errors import StartupError
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import Kernels
from leadout.machine import return_freed_memory
from leadout.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Checkpoint:
    """Plain data, so that a replica can load it without the seconds that importing transformers takes."""

    source: Source
    architecture: str
    config: SimpleNamespace
    dtype: torch.dtype
    context: int  # the most tokens in a sequence
    tensor_shapes: dict[str, Shape]
    cache_shapes: list[tuple[int, int]]

    @classmethod
    def inspect(cls, source: Source, dtype: Dtype, most_context: int | None) -> "Checkpoint":
        architecture, config = _read_config(source.name, source.folder())
        name = config.dtype if dtype == "auto" else dtype
        stored_as = getattr(torch, name) if name in ("bfloat16", "float16") else torch.float32
        context = min(config.max_position_embeddings, most_context or config.max_position_embeddings)
        outline = ARCHITECTURES[architecture](config, inventory := Inventory(), 1)
        return cls(source, architecture, config, stored_as, context, inventory.shapes, outline.cache_shapes)

    @property
    def cache_dtype(self) -> torch.dtype:
        """float16 is eight times as precise as bfloat16, in the same room."""
        return torch.float32 if self.dtype == torch.float32 else torch.float16

    @property
    def footprint(self) -> Footprint:
        per_token = sum(2 * heads * head_size for heads, head_size in self.cache_shapes)
        return Footprint(
            weight_bytes=sum(map(math.prod, self.tensor_shapes.values())) * self.dtype.itemsize,
            page_bytes=PAGE_SIZE * per_token * self.cache_dtype.itemsize,
        )

    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.source.folder())

    def end_tokens(self, tokenizer: Tokenizer) -> frozenset[int]:
        named = [self.config.eos_token_id, tokenizer.end_token]
        if (generation_config := self.source.folder() / "generation_config.json").is_file():
            named.append(read_json(generation_config).get("eos_token_id"))
        listed = (ids if isinstance(ids, list) else [ids] for ids in named if ids is not None)
        return frozenset().union(*listed)

    def fetch_weights(self) -> TensorFiles:
        return TensorFiles(self.source.weight_files(), self.tensor_shapes)

    def load(self, kernels: Kernels) -> Model:
        weights = Loader(self.fetch_weights(), self.dtype, kernels)
        model = ARCHITECTURES[self.architecture](self.config, weights, self.context)
        return_freed_memory()
        return model


def _read_config(name: str, folder: Path) -> tuple[str, Any]:
    """transformers fills in the defaults, and brings older spellings up to date."""
    from transformers import AutoConfig

    raw = read_json(folder / "config.json")
    architecture = next(iter(raw.get("architectures") or []), raw.get("model_type"))
    if architecture not in ARCHITECTURES:
        supported = ", ".join(ARCHITECTURES)
        raise StartupError(f"{name} has the architecture {architecture}. leadout supports {supported}.")
    if raw.get("quantization_config"):
        raise StartupError(f"{name} is quantized. leadout reads bfloat16, float16 and float32 weights.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise types of their own
        raise StartupError(f"The config.json of {name} is invalid: {' '.join(str(error).split())}") from error
    return architecture, SimpleNamespace(**config.to_dict())
