"""A LoRA adapter's tensors, checked against a base model and merged into its weights."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from leadout.errors import StartupError
from leadout.loader.lora.config import LoraConfig
from leadout.loader.stored_tensor import FLOAT_DTYPES, Shape, StoredTensor
from leadout.loader.weight_files import MappedFiles, list_tensors
from leadout.loader.weights_mapper import WeightsMapper

_KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?:(?P<role>lora_A|lora_B|lora_embedding_A|lora_embedding_B|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(?:\.weight)?"
    r"|(?:token_adapter\.)?(?:base_layer\.)?(?P<parameter>[^.]+))"
)
_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it replaces those rows
# With added tokens, peft saves a copied module's two inner ones too, and never loads them.
_DUPLICATES = (".original_module", ".modules_to_save")
_EMBEDDING = re.compile(r"(embed_tokens|wte|embed_in)\.weight$")
_HEAD = re.compile(r"(lm_head|embed_out)\.weight$")
_ROWS_PER_MERGE = 512  # bounds the float64 temporaries


@dataclass
class _Change:
    """What an adapter does to one of the base's tensors."""

    module: str  # as peft names it
    saved: StoredTensor | None = None  # takes the place of the base's tensor
    by_role: dict[str, StoredTensor] = field(default_factory=dict)  # LoRA's factors, and the like

    @property
    def is_embedding(self) -> bool:
        """Whether its factors are stored for an embedding, and so give the transpose of the change."""
        return "lora_embedding_A" in self.by_role

    @property
    def has_factors(self) -> bool:
        return self.is_embedding or "lora_A" in self.by_role

    def expected_shapes(self, shape: Shape) -> dict[str, Shape]:
        """The shape of each tensor that it must have to change a weight of `shape`, by role."""
        outputs, inputs = shape
        shapes: dict[str, Shape] = {}
        if self.is_embedding:
            rank = self.by_role["lora_embedding_A"].shape[0]
            shapes = {"lora_embedding_A": (rank, outputs), "lora_embedding_B": (inputs, rank)}
        elif self.has_factors:
            rank = self.by_role["lora_A"].shape[0]
            shapes = {"lora_A": (rank, inputs), "lora_B": (outputs, rank)}
            if "lora_magnitude_vector" in self.by_role:
                shapes["lora_magnitude_vector"] = (outputs,)
        if _TOKEN_ROWS in self.by_role:
            num_tokens = self.by_role[_TOKEN_ROWS].shape[0]
            shapes[_TOKEN_ROWS] = (num_tokens, inputs)
        return shapes


class LoraAdapter:
    """An adapter's changes, by the name that the model gives each tensor. It reads only a header."""

    def __init__(self, name: str, folder: Path, weights_file: Path, mapper: WeightsMapper) -> None:
        self.name = name
        self._config = LoraConfig.read(name, folder)
        self._files = MappedFiles()
        self._changes: dict[str, _Change] = {}
        for tensor in list_tensors(weights_file):
            key = _KEY.fullmatch(tensor.key)
            if key is None or not tensor.shape or 0 in tensor.shape or tensor.dtype not in FLOAT_DTYPES:
                raise StartupError(f"The adapter {name} holds {tensor.key}, which leadout cannot merge.")
            if key["module"].endswith(_DUPLICATES):
                continue
            stored_name = f"{key['module']}.{key['parameter'] or 'weight'}"
            tensor_name = mapper.rename(stored_name)
            if not mapper.selects(stored_name) or mapper.may_skip(tensor_name):
                continue
            change = self._changes.setdefault(tensor_name, _Change(key["module"]))
            if key["role"]:
                change.by_role[key["role"]] = tensor
            elif tensor_name in mapper.transposed:
                change.saved = tensor._replace(shape=tensor.shape[::-1], view=torch.t)
            else:
                change.saved = tensor

    @property
    def vocab_size(self) -> int | None:
        """The rows of the embedding, if the adapter has saved one. It does so when tokens were added."""
        change = self._find(_EMBEDDING)
        return change.saved.shape[0] if change and change.saved else None

    @property
    def unties_head(self) -> bool:
        """Whether it trains the embedding or the head apart from the other, should the base tie them."""
        if self._config.keeps_weights_tied:
            return False
        for change in (self._find(_EMBEDDING), self._find(_HEAD)):
            if change and (change.has_factors or self._is_trained_copy(change)):
                return True
        return False

    def check(self, shapes: Mapping[str, Shape], is_quantized: Callable[[str], bool], base_name: str) -> None:
        """Raise a StartupError unless the adapter fits a model whose tensors have these `shapes`."""
        if not self._changes:
            raise StartupError(f"The adapter {self.name} changes nothing in the text model of {base_name}.")
        for name, change in self._changes.items():
            if name not in shapes and _HEAD.search(name):
                continue  # it is tied to the embedding
            if name not in shapes:
                raise self._another_base(base_name, f"that has no {name}")
            if change.saved and change.saved.shape != shapes[name]:
                raise self._another_base(base_name, f"{name} is {shapes[name]}, not {change.saved.shape}")
            if is_quantized(name):
                raise self._quantized_base(name)
            if change.by_role:
                self._check_roles(name, change, shapes[name], base_name)

    def merged_into(self, base: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """The base's tensors, with those that the adapter changes replaced, or updated as they are read."""
        tensors = dict(base)
        if self.unties_head:
            self._add_copy_of_tied_head(tensors)
        for name, change in self._changes.items():
            tensor = change.saved or tensors.get(name)
            if tensor is None and _HEAD.search(name):
                continue  # it is tied, and the embedding has the same change
            if tensor is None or tensor.dtype not in FLOAT_DTYPES:
                raise self._quantized_base(name)
            if change.by_role:
                tensor = tensor._replace(update=partial(self._merge, change))
            tensors[name] = tensor
        return tensors

    def _add_copy_of_tied_head(self, tensors: dict[str, StoredTensor]) -> None:
        """Give a head that the base does not store the weights of the embedding before it was trained."""
        embedding_name = next((name for name in tensors if _EMBEDDING.search(name)), None)
        if embedding_name is None or any(_HEAD.search(name) for name in tensors):
            return
        embedding = tensors[embedding_name]
        change = self._changes.get(embedding_name)
        if change and change.saved and not self._is_trained_copy(change):
            embedding = change.saved
        tensors["lm_head.weight"] = embedding

    def _check_roles(self, name: str, change: _Change, shape: Shape, base_name: str) -> None:
        expected = change.expected_shapes(shape) if len(shape) == 2 else {}
        if expected.keys() != change.by_role.keys():
            roles = " and ".join(sorted(change.by_role))
            raise StartupError(f"The adapter {self.name} has {roles} for {name}, which leadout cannot merge.")
        for role, tensor in change.by_role.items():
            if tensor.shape != expected[role]:
                raise self._another_base(base_name, f"{name} is {shape}, and its {role} is {tensor.shape}")
        token_rows = change.by_role.get(_TOKEN_ROWS)
        if token_rows:
            token_ids = self._config.trainable_token_ids(change.module)
            is_list = isinstance(token_ids, list) and len(token_ids) == token_rows.shape[0]
            if not is_list or not all(token_id in range(shape[0]) for token_id in token_ids):
                raise self._another_base(base_name, f"its trainable_token_indices do not fit {name}")

    def _merge(self, change: _Change, weight: Tensor, rows: slice) -> Tensor:
        """Apply a change to `weight`, which is the given rows of the base's. The result is float32."""
        tensors = {role: self._files.read(tensor).double() for role, tensor in change.by_role.items()}
        self._files.release()
        first_row = rows.start or 0
        merged = torch.empty(weight.shape, dtype=torch.float32)
        for start in range(0, len(weight), _ROWS_PER_MERGE):
            chunk = weight[start : start + _ROWS_PER_MERGE].to(torch.float64, copy=True)
            chunk_rows = slice(first_row + start, first_row + start + len(chunk))
            merged[start : start + _ROWS_PER_MERGE] = self._merge_rows(change, tensors, chunk, chunk_rows)
        return merged

    def _merge_rows(self, change: _Change, tensors: dict[str, Tensor], weight: Tensor, rows: slice) -> Tensor:
        """Merge in float64, so that the order of a sum, which varies with the threads, hardly shows."""
        if change.has_factors:
            if change.is_embedding:
                up = tensors["lora_embedding_A"].T
                down = tensors["lora_embedding_B"].T
            else:
                up = tensors["lora_B"]
                down = tensors["lora_A"]
            weight += self._config.scaling(change.module, rank=len(down)) * (up[rows] @ down)
        if "lora_magnitude_vector" in tensors:  # DoRA
            weight *= (tensors["lora_magnitude_vector"][rows] / weight.norm(dim=1))[:, None]
        if _TOKEN_ROWS in tensors:
            token_ids = torch.tensor(self._config.trainable_token_ids(change.module))
            is_here = (token_ids >= rows.start) & (token_ids < rows.stop)
            weight[token_ids[is_here] - rows.start] = tensors[_TOKEN_ROWS][is_here]
        return weight

    def _find(self, pattern: re.Pattern[str]) -> _Change | None:
        for name, change in self._changes.items():
            if pattern.search(name):
                return change
        return None

    def _is_trained_copy(self, change: _Change) -> bool:
        """Whether a module is one of `modules_to_save`, which peft copies and trains whole."""
        return change.module.endswith(self._config.modules_to_save)

    def _another_base(self, base_name: str, reason: str) -> StartupError:
        return StartupError(
            f"The adapter {self.name} is for another base than {base_name}: {reason}. Set base_model to the "
            "model that it was trained on."
        )

    def _quantized_base(self, name: str) -> StartupError:
        return StartupError(
            f"The adapter {self.name} changes {name}, which its base stores quantized, so it cannot be "
            "merged exactly. Set base_model to the unquantized model, and to save memory add quantization: "
            "int8 or int4."
        )
