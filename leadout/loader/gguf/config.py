"""Turns a GGUF file's metadata into the config.json and generation_config.json that it stands for."""

from collections.abc import Callable
from typing import Any

from leadout.errors import StartupError
from leadout.loader.gguf.families import FAMILIES
from leadout.loader.gguf.header import FLOAT_TYPES, Header
from leadout.loader.gguf.keys import ArchitectureKeys
from leadout.loader.gguf.tensor_names import ROPE_FACTORS, stored_value_heads, transformers_names

_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32"}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_UNSUPPORTED_KEYS = (
    "prism.hadamard.version",
    "general.sampling.xtc_probability",
    "general.sampling.mirostat",
)


def model_config(header: Header, read_floats: Callable[[str], list[float]]) -> dict[str, Any]:
    """The config.json of a GGUF model. `read_floats` reads a small float32 tensor, given its name."""
    architecture = header.metadata.get("general.architecture")
    file_type = header.metadata.get("general.type", "model")
    if file_type != "model":
        raise StartupError(f"{header.name} is a GGUF {file_type} file. Name the model's own file.")
    if not isinstance(architecture, str) or architecture not in FAMILIES:
        raise StartupError(
            f"{header.name} has the architecture {architecture}. From GGUF files leadout reads "
            f"{', '.join(FAMILIES)}. For another, name the model that this file was converted from."
        )
    for key in _UNSUPPORTED_KEYS:
        if header.metadata.get(key):
            raise StartupError(f"{header.name} sets {key}, which leadout does not support.")

    keys = ArchitectureKeys(header, architecture, read_floats)
    config = FAMILIES[architecture](keys)
    keys.refuse_unread()
    return config | _dtypes(header)


def generation_config(header: Header) -> dict[str, Any]:
    """The default sampling parameters that a GGUF file sets."""
    return {
        name: header.metadata[f"general.sampling.{key}"]
        for key, name in _SAMPLING_KEYS.items()
        if f"general.sampling.{key}" in header.metadata
    }


def _dtypes(header: Header) -> dict[str, Any]:
    """The model's dtype, and a `quantization_config` with the type of every tensor that has another.

    Norms and routers are stored in float32, and keep that.
    """
    present = {tensor.type_name for tensor in header.tensors.values()}
    main_type = "BF16"
    if present <= {"F32"}:
        main_type = "F32"
    elif "F16" in present and "BF16" not in present:
        main_type = "F16"

    types = {}
    stored_runs = {}
    for gguf_name, tensor in header.tensors.items():
        if gguf_name == ROPE_FACTORS:
            continue
        for name in transformers_names(header, gguf_name):
            if tensor.type_name != main_type:
                types[name] = tensor.type_name
            if name.endswith("linear_attn.out_proj.weight") and tensor.type_name not in FLOAT_TYPES:
                stored_runs[name] = stored_value_heads(header)
    quantization_config = {"quant_method": "gguf", "types": types, "stored_runs": stored_runs}
    return {"dtype": _DTYPES[main_type], "quantization_config": quantization_config}
