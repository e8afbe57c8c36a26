"""Finds the code for a checkpoint's architecture. A new family is a file here and a line in the table."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from leadout.errors import StartupError
from leadout.loader.hub import Source
from leadout.loader.json_file import read_json
from leadout.loader.weights import Weights
from leadout.loader.weights_mapper import WeightsMapper
from leadout.models.decoder import Decoder, LayerBuilder
from leadout.models.gemma4 import Gemma4
from leadout.models.gpt_oss import gpt_oss_layer
from leadout.models.hf_config import read_config
from leadout.models.interface import Model
from leadout.models.llama import llama_layer, mistral_layer, qwen2_layer, qwen3_layer, qwen3_moe_layer
from leadout.models.qwen3_5 import qwen3_5

# Builds a model from (config, weights, max_model_len). It is pickled, to be sent to the replicas.
ModelBuilder = Callable[[Any, Weights, int], Model]


@dataclass(frozen=True)
class DecoderOf:
    """The builder of a `Decoder` with one kind of layer. Unlike a `partial`, it equals its pickled copy."""

    make_layer: LayerBuilder

    def __call__(self, config: Any, weights: Weights, max_model_len: int) -> Model:
        return Decoder(config, weights, max_model_len, self.make_layer)


ARCHITECTURES: dict[str, ModelBuilder] = {
    "LlamaForCausalLM": DecoderOf(llama_layer),
    "MistralForCausalLM": DecoderOf(mistral_layer),
    "Qwen2ForCausalLM": DecoderOf(qwen2_layer),
    "Qwen3ForCausalLM": DecoderOf(qwen3_layer),
    "Qwen3MoeForCausalLM": DecoderOf(qwen3_moe_layer),
    "Qwen3_5ForCausalLM": qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5,
    "Gemma4ForCausalLM": Gemma4,
    "Gemma4ForConditionalGeneration": Gemma4,
    "Gemma4UnifiedForCausalLM": Gemma4,
    "Gemma4UnifiedForConditionalGeneration": Gemma4,
    "GptOssForCausalLM": DecoderOf(gpt_oss_layer),
}


def resolve_architecture(source: Source) -> tuple[ModelBuilder, WeightsMapper]:
    """Choose what builds a checkpoint's model: one of our families, or else transformers' own class."""
    raw_config = read_json(source.folder() / "config.json")
    architecture = _architecture_name(raw_config)
    if architecture in ARCHITECTURES:
        return ARCHITECTURES[architecture], WeightsMapper()
    if not _is_transformers_decoder(architecture, raw_config):
        raise StartupError(
            f"{source.name} has the architecture {architecture}. leadout supports "
            f"{', '.join(ARCHITECTURES)}, and transformers' other decoders that use its attention interface."
        )
    # Importing it takes seconds, which a model with a family need not spend.
    from leadout.models.transformers_fallback import TransformersModel, weights_mapper_for

    return TransformersModel, weights_mapper_for(read_config(source))


def _architecture_name(raw_config: dict[str, Any]) -> Any:
    """The architecture that config.json names, or failing that its `model_type`."""
    match raw_config:
        # Mistral 3 is a multimodal wrapper, which may hold other text models too.
        case {"model_type": "mistral3", "text_config": {"model_type": "mistral"}}:
            return "MistralForCausalLM"
    return next(iter(raw_config.get("architectures") or []), raw_config.get("model_type"))


def _is_transformers_decoder(architecture: Any, raw_config: dict[str, Any]) -> bool:
    """Whether the architecture is one of transformers' causal LMs, or a multimodal model around one."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_LMS

    text_config = raw_config.get("text_config")
    if text_config and str(architecture).endswith("ForConditionalGeneration"):
        return text_config.get("model_type") in CAUSAL_LMS
    causal_lm = CAUSAL_LMS.get(raw_config.get("model_type"))
    return causal_lm is not None and architecture == causal_lm
