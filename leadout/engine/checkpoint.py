"""A model before it is loaded: what it is, and how much memory it will take."""

import math
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig

from leadout.engine.hub import Source, read_json
from leadout.engine.memory import Footprint
from leadout.engine.models import ARCHITECTURES, Model
from leadout.engine.settings import Dtype
from leadout.engine.weights import Shape, TensorFiles, Weights
from leadout.errors import StartupError
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import Kernels
from leadout.kernels.reference import ReferenceKernels
from leadout.text.tokenizer import Tokenizer


class Checkpoint:
    def __init__(self, source: Source, dtype: Dtype) -> None:
        self.source, self.folder = source, source.folder()
        self._build, self.config = self._read_config()
        self.dtype: torch.dtype = self.config.dtype if dtype == "auto" else getattr(torch, dtype)
        if self.dtype not in (torch.bfloat16, torch.float16):
            self.dtype = torch.float32
        # float16 is eight times as precise as bfloat16, in the same room.
        self.cache_dtype = torch.float32 if self.dtype == torch.float32 else torch.float16
        self._shapes: dict[str, Shape] = {}
        self._outline = self._build_outline()

    @property
    def context(self) -> int:
        return self.config.max_position_embeddings

    @property
    def footprint(self) -> Footprint:
        per_token = sum(2 * heads * head_size for heads, head_size in self._outline.cache_shapes)
        return Footprint(
            weight_bytes=sum(map(math.prod, self._shapes.values())) * self.dtype.itemsize,
            page_bytes=PAGE_SIZE * per_token * self.cache_dtype.itemsize,
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    def end_tokens(self) -> frozenset[int]:
        named = [self.config.eos_token_id, self.tokenizer.end_token]
        if (generation_config := self.folder / "generation_config.json").is_file():
            named.append(read_json(generation_config).get("eos_token_id"))
        listed = (ids if isinstance(ids, list) else [ids] for ids in named if ids is not None)
        return frozenset().union(*listed)

    def fetch_weights(self) -> TensorFiles:
        return TensorFiles(self.source.weight_files(), self._shapes)

    def load(self, kernels: Kernels, context: int) -> Model:
        return self._build(self.config, Weights(self.fetch_weights().read, self.dtype, kernels), context)

    def _read_config(self) -> tuple[Any, Any]:
        raw, name = read_json(self.folder / "config.json"), self.source.name
        architecture = next(iter(raw.get("architectures") or []), raw.get("model_type"))
        if architecture not in ARCHITECTURES:
            supported = ", ".join(ARCHITECTURES)
            raise StartupError(f"{name} has the architecture {architecture}. leadout supports {supported}.")
        if raw.get("quantization_config"):
            raise StartupError(f"{name} is quantized. leadout reads bfloat16, float16 and float32 weights.")
        try:
            return ARCHITECTURES[architecture], AutoConfig.from_pretrained(
                self.folder, trust_remote_code=False
            )
        except Exception as error:  # its validators raise types of their own
            raise StartupError(f"The config.json of {name} is invalid: {error}") from error

    def _build_outline(self) -> Model:
        """The model without its weights, built to learn which tensors it asks for."""

        def note(name: str, shape: Shape) -> torch.Tensor:
            self._shapes[name] = shape
            return torch.empty(shape, device="meta")

        return self._build(self.config, Weights(note, self.dtype, ReferenceKernels(torch.device("meta"))), 1)
