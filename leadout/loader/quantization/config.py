"""Reads the `quantization_config` in a checkpoint's config.json, and refuses what it cannot honour."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from leadout.errors import StartupError
from leadout.kernels.constants import QUANT_GROUP_SIZE, SCALE_BLOCK
from leadout.kernels.integer import IntegerLayout, ZeroPoint
from leadout.loader.quantization.awq import AwqFormat
from leadout.loader.quantization.base import FloatFormat, WeightFormat
from leadout.loader.quantization.compressed_tensors import CompressedIntegerFormat
from leadout.loader.quantization.fp8 import Fp8Format
from leadout.loader.quantization.ggml import GgmlFormat
from leadout.loader.quantization.gptq import GptqFormat
from leadout.loader.quantization.integer import WHOLE_ROW, module_of
from leadout.loader.quantization.mxfp4 import Mxfp4Format
from leadout.loader.stored_tensor import MXFP4, TORCH_DTYPES

_FP8_BLOCK_SHAPE = [SCALE_BLOCK, SCALE_BLOCK]
_FP8_LAYOUTS_FINEST_FIRST = ("block", "channel", "tensor")
_EXPERT_INDEX = re.compile(r"(?<=\.experts\.)\d+")


class _UnsupportedError(Exception):
    """A quantization that leadout lacks. Its message completes "X is quantized with"."""


@dataclass(frozen=True)
class QuantConfig:
    """The formats that a checkpoint's config says that its weights are stored in.

    It serves to size and shard a model before the weights are downloaded. After that, the files decide.
    """

    formats: tuple[WeightFormat, ...] = ()  # the first is assumed of every weight that it is usual for
    excluded: tuple[str, ...] = ()  # regexes of modules that were left unquantized
    # A GGUF file names each tensor's type. Here all of a layer's experts go by `experts.*`.
    formats_by_name: Mapping[str, WeightFormat] = field(default_factory=dict)

    @classmethod
    def read(cls, model_name: str, quantization_config: Any) -> "QuantConfig":
        """Interpret a `quantization_config`, which is None for an unquantized checkpoint."""
        try:
            return _read(quantization_config) if quantization_config else cls()
        except _UnsupportedError as error:
            raise StartupError(
                f"{model_name} is quantized with {error}. leadout reads bfloat16, float16 and float32 "
                "weights, FP8, gpt-oss's MXFP4, GGUF, and AWQ, GPTQ and compressed-tensors with 4 or 8 bits: "
                "set model to such a checkpoint."
            ) from None

    @property
    def is_quantized(self) -> bool:
        formats = (*self.formats, *self.formats_by_name.values())
        return not all(isinstance(weight_format, FloatFormat) for weight_format in formats)

    @property
    def has_fp8_blocks(self) -> bool:
        """Whether FP8 scales cover SCALE_BLOCK inputs each, so that a shard must begin at such a block."""
        return any(isinstance(known, Fp8Format) and known.scale_layout == "block" for known in self.formats)

    def named_format(self, name: str) -> WeightFormat | None:
        """The format that the config gives for this very tensor, if it gives one."""
        return self.formats_by_name.get(_EXPERT_INDEX.sub("*", name))

    def expected_format(self, name: str, dtype: torch.dtype) -> WeightFormat:
        """The format that the weight `name` is expected in. An unquantized one is held in `dtype`."""
        if self.formats and self.formats[0].is_usual_for(name):
            module = module_of(name)
            if not any(re.search(pattern, module) for pattern in self.excluded):
                return self.formats[0]
        return self.named_format(name) or FloatFormat(dtype)


def _read(config: Any) -> QuantConfig:
    match config:
        case {"quant_method": "fp8"}:
            return QuantConfig((_fp8(config.get("weight_block_size")),))
        case {"quant_method": "modelopt"}:
            algorithm = config.get("quant_algo")
            if algorithm != "FP8":
                raise _UnsupportedError(f"modelopt's {algorithm}")
            return QuantConfig((Fp8Format("tensor"),))
        case {"quant_method": "mxfp4"}:
            return QuantConfig((Mxfp4Format(),))
        case {"quant_method": "awq"}:
            return _awq(config)
        case {"quant_method": "gptq"}:
            return _gptq(config)
        case {"quant_method": "compressed-tensors", "config_groups": {**groups}} if groups:
            return _compressed_tensors(config, list(groups.values()))
        case {"quant_method": "gguf", "types": dict()}:
            return _gguf(config["types"], config.get("stored_runs", {}))
        case {"quant_method": method}:
            raise _UnsupportedError(method)
    raise _UnsupportedError("a method that its quantization_config does not name")


def _fp8(block_shape: Any) -> Fp8Format:
    if block_shape is None:
        return Fp8Format("tensor")
    if block_shape != _FP8_BLOCK_SHAPE:
        raise _UnsupportedError(f"fp8 in blocks of {block_shape}, and not of {_FP8_BLOCK_SHAPE}")
    return Fp8Format("block")


def _awq(config: Mapping[str, Any]) -> QuantConfig:
    version = str(config.get("version") or config.get("format") or "gemm").lower()
    if version != "gemm" or config.get("backend") == "llm-awq":
        raise _UnsupportedError(f"awq in the layout {version}, and not gemm")
    bits = config.get("bits", config.get("w_bit", 4))
    if bits != 4:
        raise _UnsupportedError(f"awq of {bits} bits")
    if not config.get("zero_point", True):
        raise _UnsupportedError("awq without zero points")
    group_size = config.get("group_size", config.get("q_group_size", 128))
    layout = _integer_layout("awq", bits, group_size, "code")
    return QuantConfig((AwqFormat(layout),), _patterns(config.get("modules_to_not_convert")))


def _gptq(config: Mapping[str, Any]) -> QuantConfig:
    version = config.get("checkpoint_format") or config.get("format") or "gptq"
    if config.get("is_marlin_format"):
        version = "marlin"
    if version not in ("gptq", "gptq_v2"):
        raise _UnsupportedError(f"gptq in the layout {version}")
    if config.get("pack_dtype", "int32") != "int32":
        raise _UnsupportedError(f"gptq packed into {config['pack_dtype']}")
    for key in ("adapter", "rotation"):
        if config.get(key):
            raise _UnsupportedError(f"gptq with its {key} set")
    layout = _integer_layout("gptq", config.get("bits"), config.get("group_size", 128), "code")
    gptq = GptqFormat(
        layout,
        activation_order=bool(config.get("desc_act")) and layout.group_size != WHOLE_ROW,
        zero_points_less_one=version == "gptq",
    )
    skipped = [f"re:{rule[2:]}" for rule in config.get("dynamic") or () if rule.startswith("-:")]
    return QuantConfig((gptq,), _patterns(skipped))


def _compressed_tensors(config: Mapping[str, Any], groups: Sequence[Any]) -> QuantConfig:
    if config.get("transform_config"):
        raise _UnsupportedError("compressed-tensors with a transform_config")
    sparse_format = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparse_format != "dense":
        raise _UnsupportedError(f"compressed-tensors in the sparse format {sparse_format}")
    formats = [_compressed_tensors_format(group) for group in groups]
    integer_formats = [known for known in formats if not isinstance(known, Fp8Format)]
    fp8_formats = [known for known in formats if isinstance(known, Fp8Format)]
    fp8_formats.sort(key=lambda fp8: _FP8_LAYOUTS_FINEST_FIRST.index(fp8.scale_layout))
    return QuantConfig((*integer_formats, *fp8_formats), _patterns(config.get("ignore")))


def _compressed_tensors_format(group: Any) -> WeightFormat:
    """The format of one of compressed-tensors' `config_groups`."""
    match group:
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "channel" | "tensor" as scale_layout}}:
            return Fp8Format(scale_layout)
        case {"weights": {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": shape}}:
            if shape != _FP8_BLOCK_SHAPE:
                raise _UnsupportedError(f"compressed-tensors, float8 in blocks of {shape}")
            return Fp8Format("block")
        case {"weights": {"type": "int", "strategy": "group" | "channel" | "tensor"} as weights}:
            zero_point: ZeroPoint = "midpoint" if weights.get("symmetric", True) else "code"
            group_size = weights.get("group_size") or -1
            layout = _integer_layout("compressed-tensors", weights.get("num_bits"), group_size, zero_point)
            return CompressedIntegerFormat(layout, weights.get("actorder") in ("group", "dynamic", True))
        case {"weights": {"type": number_type, "num_bits": bits, "strategy": strategy}}:
            raise _UnsupportedError(f"compressed-tensors, {number_type}{bits} by {strategy}")
    raise _UnsupportedError("compressed-tensors, in a scheme that does not describe its weights")


def _gguf(types: Mapping[str, str], stored_runs: Mapping[str, list[int]]) -> QuantConfig:
    formats: dict[str, WeightFormat] = {}
    for name, type_name in types.items():
        if type_name in TORCH_DTYPES:
            formats[name] = FloatFormat(TORCH_DTYPES[type_name])
        elif type_name == MXFP4:
            formats[name] = Mxfp4Format()
        else:
            formats[name] = GgmlFormat.named(type_name, tuple(stored_runs.get(name, ())))
    return QuantConfig(formats_by_name=formats)


def _integer_layout(method: str, bits: Any, group_size: Any, zero_point: ZeroPoint) -> IntegerLayout:
    """The layout that a config describes. A group size of -1 stands for all of an output's inputs."""
    if bits not in (4, 8):
        raise _UnsupportedError(f"{method} of {bits} bits")
    if group_size == -1:
        group_size = WHOLE_ROW
    if not isinstance(group_size, int) or group_size < 1 or group_size % QUANT_GROUP_SIZE:
        raise _UnsupportedError(
            f"{method} in groups of {group_size}, not of a multiple of {QUANT_GROUP_SIZE}"
        )
    return IntegerLayout(bits, group_size, torch.float16, zero_point)


def _patterns(modules: Any) -> tuple[str, ...]:
    """Regexes for a config's list of modules. Each is part of a name, or a regex that begins with "re:"."""
    patterns = []
    for module in map(str, modules or ()):
        if module.startswith("re:"):
            pattern = module.removeprefix("re:")
        else:
            pattern = re.escape(module.replace("language_model.", "")) + r"\b"
        try:
            re.compile(pattern)
        except re.error as error:
            raise _UnsupportedError(f"a config whose pattern {module!r} is invalid: {error}") from error
        patterns.append(pattern)
    return tuple(patterns)
