"""Serves a decoder that has no family here, by running transformers' own class on our kernels."""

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
from leadout.loader.weights import Weights
from leadout.loader.weights_mapper import WeightsMapper
from leadout.models.hf_config import get_sliding_window
from leadout.models.interface import Inputs, KVShape, Model
from leadout.models.transformers_kernels import KernelMode, attention

AttentionInterface.register("leadout", attention)

# transformers fuses a layer's experts into these parameters, and we load each expert's projections.
_EXPERT_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class TransformersModel(Model):
    """A transformers causal LM. It sees a batch as one long sequence, with the positions given."""

    capturable = False  # the class may synchronize with the device

    def __init__(self, config: Any, weights: Weights, max_model_len: int) -> None:
        self.kernels = weights.kernels
        self._causal_lm = _build_on_meta_device(config)
        if weights.group.size > 1:
            raise StartupError("a model that runs through transformers' own class cannot be divided.")
        base_model = self._causal_lm.base_model
        backbone = getattr(base_model, "decoder", base_model)
        try:
            _initialize_buffers(self._causal_lm, self.kernels.device)
            self._matrices = _load_weights(self._causal_lm, weights)
            self._backbone_forward = backbone.forward
            self._dry_run(backbone)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise _unsupported(type(self._causal_lm).__name__, str(error)) from error

    def forward(self, inputs: Inputs, aux_layers: Sequence[int] = ()) -> tuple[Tensor, list[Tensor]]:
        attention_layers = zip(inputs.cache, self._attention_params, strict=True)
        with KernelMode(self.kernels, self._matrices, attention_layers):
            output = self._backbone_forward(
                input_ids=inputs.token_ids[None],
                position_ids=inputs.positions[None],
                use_cache=False,
                output_hidden_states=False,
            )
        # Pairing and training refuse whatever would need its aux hidden states.
        return output.last_hidden_state[0], []

    def logits(self, hidden: Tensor) -> Tensor:
        with KernelMode(self.kernels, self._matrices):
            return self._causal_lm(inputs_embeds=hidden[None]).logits[0]

    def _dry_run(self, backbone: Any) -> None:
        """Run two tokens without weights, to learn the model's shapes and to find what it cannot do here.

        It also replaces the backbone's `forward` by the identity. Calling the causal LM then runs only its
        head, and whatever scaling or soft cap its class applies to the logits.
        """
        token_ids = torch.zeros(1, 2, dtype=torch.int64, device=self.kernels.device)
        with torch.inference_mode(), _DryRunMode(self.kernels, self._matrices, backbone.config) as mode:
            output = self._backbone_forward(input_ids=token_ids, position_ids=token_ids, use_cache=False)
            output_class = type(output)

            def identity(*args: Any, inputs_embeds: Tensor, **kwargs: Any) -> Any:
                return output_class(last_hidden_state=inputs_embeds)

            backbone.forward = identity
            self._causal_lm(inputs_embeds=output.last_hidden_state)
        self.hidden_size = output.last_hidden_state.shape[-1]
        self.cache_shapes = mode.cache_shapes
        self._attention_params = mode.attention_params


class _DryRunMode(KernelMode):
    """Runs a pass with no weights and no cache, and records what each layer asks of attention."""

    def __init__(self, kernels: Kernels, matrices: dict[int, Matrix], config: Any) -> None:
        super().__init__(kernels, matrices)
        self._config = config
        self.cache_shapes: list[KVShape] = []
        self.attention_params: list[AttentionParams] = []

    def embedding(self, ids: Tensor, weight: Tensor, *training_args: Any, **training_kwargs: Any) -> Tensor:
        return torch.ones(*ids.shape, weight.shape[1], device=ids.device)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if id(weight) not in self.matrices:
            raise NotImplementedError("it multiplies by a matrix that is not one of its weights")
        # A Conv1D's weight is transposed, but it always has a bias.
        output_size = len(weight) if bias is None else len(bias)
        return x.new_ones(*x.shape[:-1], output_size)

    def attention(
        self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, *mask: Any, **options: Any
    ) -> Any:
        """Record a layer's cache shape and attention parameters, or refuse attention that we cannot run."""
        if any(torch.is_tensor(argument) and argument.ndim > 2 for argument in (*mask, *options.values())):
            raise NotImplementedError("it adds a mask or a bias of its own to attention, as ALiBi does")
        if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
            raise NotImplementedError("its attention is not causal")
        window = options.get("sliding_window") or 0
        if not window and hasattr(type(self._config), "sliding_window"):
            # Some classes pass no window, and leave it to the mask.
            window = get_sliding_window(self._config, module.layer_idx)
        _, num_kv_heads, _, head_size = keys.shape
        self.cache_shapes.append(KVShape(num_kv_heads, head_size, window))
        self.attention_params.append(
            AttentionParams(
                scale=options.get("scaling") or head_size**-0.5,
                window=window,
                causal=True,
                softcap=options.get("softcap") or 0.0,
                sinks=options.get("s_aux"),
            )
        )
        return queries.transpose(1, 2)[..., : values.shape[3]].contiguous(), None


def weights_mapper_for(config: Any) -> WeightsMapper:
    """Map a checkpoint's names to those of transformers' class, as `from_pretrained` would."""
    model = _build_on_meta_device(config)

    renamings: dict[str, str] = {}
    for conversion in get_model_conversion_mapping(model):
        if isinstance(conversion, WeightRenaming):
            renamings.update(zip(conversion.source_patterns, conversion.target_patterns, strict=False))
    for old, new in _MIXTRAL_PROJECTIONS.items():
        renamings[rf"(\.experts\.\d+)\.{old}\."] = rf"\1.{new}."

    # A checkpoint may lack the base model's prefix, as GPT-2's lacks "transformer.".
    prefixes = {
        f"{name}.": f"{model.base_model_prefix}.{name}." for name, _ in model.base_model.named_children()
    }
    conv1d_weights = [
        f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Conv1D)
    ]
    return WeightsMapper(
        orig_to_new_prefix=prefixes,
        orig_to_new_regex=renamings,
        skip_regexes=tuple(sorted(model._keys_to_ignore_on_load_unexpected or ())),
        transposed=frozenset(conv1d_weights),
    )


def _build_on_meta_device(config: Any) -> Any:
    """Build transformers' model with no storage for its weights, or refuse a class that cannot run here."""
    config_class = CONFIG_MAPPING[config.model_type]
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    reason = _reason_to_refuse(model_class, config)
    if reason:
        raise _unsupported(model_class.__name__, reason)
    with torch.device("meta"):
        model = model_class._from_config(
            config_class.from_dict(dict(vars(config))),
            attn_implementation="leadout",
            experts_implementation="eager",
            dtype=torch.float32,
        )
    return model.eval()


def _reason_to_refuse(model_class: Any, config: Any) -> str | None:
    """Why a class cannot run here, as far as that shows without running it."""
    if getattr(config, "is_encoder_decoder", False):
        return "it needs an encoder"
    layer_types = set(getattr(config, "layer_types", None) or ())
    other_types = layer_types - {"full_attention", "sliding_attention"}
    if other_types:
        return f"it has layers of the type {min(other_types)}"
    if not model_class.is_backend_compatible():
        return "its class does not support transformers' attention interface"
    if not hasattr(config, "max_position_embeddings"):
        return "it is recurrent, or has no stated context"
    return None


def _initialize_buffers(model: Any, device: torch.device) -> None:
    """Compute the buffers that no checkpoint holds, such as RoPE's frequencies."""
    persistent = model.state_dict()
    for name, placeholder in list(model.named_buffers(remove_duplicate=False)):
        if name in persistent:
            continue
        module_name, _, attribute = name.rpartition(".")
        module = model.get_submodule(module_name)
        # Initialize it from zeros and again from ones. Whatever the class leaves unset will differ.
        results = []
        for fill_value in (0, 1):
            setattr(module, attribute, torch.full_like(placeholder, fill_value, device=device))
            model._init_weights(module)
            results.append(getattr(module, attribute))
        if not torch.equal(*results):
            raise NotImplementedError(f"nothing gives {name} a value")


def _load_weights(model: Any, weights: Weights) -> dict[int, Matrix]:
    """Load the small tensors into `model`, and return the packed matrices by their placeholders' `id`."""
    matrices: dict[int, Matrix] = {}
    matrix_names: dict[int, str] = {}
    for name, placeholder in model.state_dict(keep_vars=True).items():
        module_name, _, attribute = name.rpartition(".")
        module = model.get_submodule(module_name)
        # Older checkpoints hold each attention block's causal mask.
        parent_name = module_name.rpartition(".")[0]
        weights.ignore(f"{parent_name}.bias")
        weights.ignore(f"{parent_name}.masked_bias")

        if id(placeholder) in matrix_names:
            weights.tie(name, matrix_names[id(placeholder)])
        elif placeholder.ndim == 2 and attribute == "weight":
            outputs, inputs = placeholder.T.shape if isinstance(module, Conv1D) else placeholder.shape
            matrices[id(placeholder)] = weights.matrix({name: Shard.whole(outputs)}, Shard.whole(inputs))
            matrix_names[id(placeholder)] = name
        elif placeholder.ndim == 3 and attribute in _EXPERT_PROJECTIONS:
            matrices |= _load_experts(module, module_name, attribute, weights)
        else:
            dtype = torch.float32 if placeholder.is_floating_point() else placeholder.dtype
            tensor = weights.tensor(name, tuple(placeholder.shape), dtype)
            setattr(module, attribute, nn.Parameter(tensor, requires_grad=False))
    return matrices


def _load_experts(module: Any, module_name: str, attribute: str, weights: Weights) -> dict[int, Matrix]:
    """Load a parameter of [experts, outputs, inputs] as one matrix for each expert, by placeholder `id`."""
    fused = getattr(module, attribute)
    # Indexing a tensor makes a new object every time. A tuple gives each expert one with a lasting `id`.
    placeholders = fused.unbind()
    delattr(module, attribute)
    setattr(module, attribute, placeholders)

    projections = _EXPERT_PROJECTIONS[attribute]
    outputs = Shard.whole(fused.shape[1] // len(projections))
    inputs = Shard.whole(fused.shape[2])
    matrices = {}
    for expert, placeholder in enumerate(placeholders):
        rows = {f"{module_name}.{expert}.{projection}.weight": outputs for projection in projections}
        matrices[id(placeholder)] = weights.matrix(rows, inputs)
    return matrices


def _unsupported(architecture: str, reason: str) -> StartupError:
    return StartupError(
        f"{architecture} has no family in leadout, and cannot run through transformers: {reason}."
    )
