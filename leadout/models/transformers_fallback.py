"""Any other decoder, through transformers' own class. A batch goes in as one long row of tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AttentionInterface
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.pytorch_utils import Conv1D

from leadout.distributed.shard import Shard
from leadout.errors import StartupError
from leadout.kernels.interface import AttentionParams, Kernels, Matrix
from leadout.loader.tensor_files import Naming
from leadout.loader.weights import Weights
from leadout.models.interception import Interception, attention
from leadout.models.interface import Inputs, KVShape, Model
from leadout.models.layers.attention import window_of

AttentionInterface.register("leadout", attention)

_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class Generic(Model):
    capturable = False  # the class may wait for the device

    def __init__(self, config: Any, weights: Weights, context: int) -> None:
        self.kernels, self._whole = weights.kernels, _skeleton(config)
        if weights.group.size > 1:
            raise StartupError("a model that runs through transformers' own class cannot be divided.")
        body = getattr(self._whole.base_model, "decoder", self._whole.base_model)
        ids = torch.zeros(1, 2, dtype=torch.int64, device=self.kernels.device)
        try:
            _compute_buffers(self._whole, self.kernels.device)
            self._matrices, self._body = _load(self._whole, weights), body.forward
            with torch.inference_mode(), _Survey(self.kernels, self._matrices, body.config) as survey:
                output = self._body(input_ids=ids, position_ids=ids, use_cache=False)
                # From here on the whole model is only its head, and whatever it does to the logits.
                kind, self.hidden_size = type(output), output.last_hidden_state.shape[-1]
                body.forward = lambda *_, inputs_embeds, **__: kind(last_hidden_state=inputs_embeds)
                self._whole(inputs_embeds=output.last_hidden_state)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise _refusal(type(self._whole).__name__, str(error)) from error
        self.cache_shapes, self._sights = survey.shapes, survey.sights

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        ids, positions = inputs.token_ids[None], inputs.positions[None]
        with Interception(self.kernels, self._matrices, zip(inputs.cache, self._sights, strict=True)):
            output = self._body(
                input_ids=ids, position_ids=positions, use_cache=False, output_hidden_states=False
            )
        return output.last_hidden_state[0], []  # pairing and training refuse to tap it

    def logits(self, hidden: Tensor) -> Tensor:
        with Interception(self.kernels, self._matrices):
            return self._whole(inputs_embeds=hidden[None]).logits[0]


class _Survey(Interception):
    """A pass that needs no weights, and notes what each layer asks of attention."""

    def __init__(self, kernels: Kernels, matrices: dict[int, Matrix], config: Any) -> None:
        super().__init__(kernels, matrices)
        self.config = config
        self.shapes: list[KVShape] = []
        self.sights: list[AttentionParams] = []

    def embedding(self, ids: Tensor, weight: Tensor, *training: Any, **more: Any) -> Tensor:
        return torch.ones(*ids.shape, weight.shape[1], device=ids.device)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if id(weight) not in self.matrices:
            raise NotImplementedError("it multiplies by a matrix that is not one of its weights")
        return x.new_ones(*x.shape[:-1], len(weight) if bias is None else len(bias))

    def attention(
        self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, *mask: Any, **options: Any
    ) -> Any:
        if any(torch.is_tensor(each) and each.ndim > 2 for each in (*mask, *options.values())):
            raise NotImplementedError("it adds a mask or a bias of its own to attention, as ALiBi does")
        if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
            raise NotImplementedError("its attention is not causal")
        window = options.get("sliding_window") or 0
        if not window and hasattr(type(self.config), "sliding_window"):  # some classes leave it to the mask
            window = window_of(self.config, module.layer_idx)
        scale, softcap = options.get("scaling") or keys.shape[3] ** -0.5, options.get("softcap") or 0.0
        self.shapes.append(KVShape(keys.shape[1], keys.shape[3], window))
        self.sights.append(AttentionParams(scale, window, True, softcap, options.get("s_aux")))
        return queries.transpose(1, 2)[..., : values.shape[3]].contiguous(), None


def naming_of(config: Any) -> Naming:
    """Published files may lack the body's prefix, or use older names."""
    model = _skeleton(config)
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    prefix, parts = model.base_model_prefix, model.base_model.named_children()
    patterns = {
        old: new
        for each in renamings
        for old, new in zip(each.source_patterns, each.target_patterns, strict=False)
    }
    return Naming(
        prefixes={f"{name}.": f"{prefix}.{name}." for name, _ in parts},
        patterns=patterns
        | {rf"(\.experts\.\d+)\.{old}\.": rf"\1.{new}." for old, new in _MIXTRAL_NAMES.items()},
        transposed=frozenset(
            f"{name}.weight" for name, each in model.named_modules() if isinstance(each, Conv1D)
        ),
        spare=tuple(sorted(model._keys_to_ignore_on_load_unexpected or ())),
    )


def _skeleton(config: Any) -> Any:
    """The model, on the meta device."""
    kind = MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[config.model_type]]
    others = {*(getattr(config, "layer_types", None) or ())} - {"full_attention", "sliding_attention"}
    for refused, reason in (
        (getattr(config, "is_encoder_decoder", False), "it needs an encoder"),
        (others, f"it has layers of the type {min(others, default='')}"),
        (not kind.is_backend_compatible(), "its class does not support transformers' attention interface"),
        (not hasattr(config, "max_position_embeddings"), "it is recurrent, or has no stated context"),
    ):
        if refused:
            raise _refusal(kind.__name__, reason)
    ours = {"attn_implementation": "leadout", "experts_implementation": "eager", "dtype": torch.float32}
    with torch.device("meta"):
        return kind._from_config(CONFIG_MAPPING[config.model_type].from_dict({**vars(config)}), **ours).eval()


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Those that no file holds, such as RoPE's frequencies."""
    stored = model.state_dict()
    for name, blank in [*model.named_buffers(remove_duplicate=False)]:
        if name not in stored:
            path, _, attribute = name.rpartition(".")
            owner, values = model.get_submodule(path), []
            for filler in 0, 1:  # whatever is left unset will differ
                setattr(owner, attribute, torch.full_like(blank, filler, device=device))
                model._init_weights(owner)
                values.append(getattr(owner, attribute))
            if not torch.equal(*values):
                raise NotImplementedError(f"nothing gives {name} a value")


def _load(model: Any, weights: Weights) -> dict[int, Matrix]:
    """Puts the small tensors into the model, and returns the matrices by the id of their empty stand-ins."""
    matrices: dict[int, Matrix] = {}
    names: dict[int, str] = {}
    for name, blank in model.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        owner = model.get_submodule(path)
        for mask in "bias", "masked_bias":  # older files hold each attention's causal mask
            weights.ignore(f"{path.rpartition('.')[0]}.{mask}")
        if id(blank) in names:
            weights.tie(name, names[id(blank)])
        elif blank.ndim == 2 and attribute == "weight":
            outputs, inputs = map(Shard.whole, blank.T.shape if isinstance(owner, Conv1D) else blank.shape)
            matrices[id(blank)], names[id(blank)] = weights.matrix({name: outputs}, inputs), name
        elif blank.ndim == 3 and (parts := _EXPERT_PARTS.get(attribute)):
            delattr(owner, attribute)
            setattr(owner, attribute, experts := blank.unbind())
            outputs, inputs = Shard.whole(blank.shape[1] // len(parts)), Shard.whole(blank.shape[2])
            for index, expert in enumerate(experts):
                matrices[id(expert)] = weights.matrix(
                    {f"{path}.{index}.{part}.weight": outputs for part in parts}, inputs
                )
        else:
            dtype = torch.float32 if blank.is_floating_point() else blank.dtype
            setattr(owner, attribute, nn.Parameter(weights.tensor(name, tuple(blank.shape), dtype), False))
    return matrices


def _refusal(architecture: str, reason: str) -> StartupError:
    return StartupError(
        f"{architecture} has no family in leadout, and cannot run through transformers: {reason}."
    )
