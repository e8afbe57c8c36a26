"""The command-line arguments that `serve`, `check`, `apply` and `render` share, spelt as vLLM spells them.

There is a flag for every field of `EngineSettings`, so a new setting needs no code here. This module is
imported before Ray's environment is set, so it must not import Ray.
"""

import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import typer
from typer.core import TyperCommand

from leadout.engine.config import EngineSettings
from leadout.errors import LeadoutError

if TYPE_CHECKING:
    from leadout.config import SystemConfig

Command = Callable[..., None]

_HELP = {
    "model": "A hub name or a folder. It drops the file's drafter.",
    "revision": "A branch, tag or commit of the model.",
    "served_model_name": "The name that clients use. It may be given several times.",
    "device": "What to ask Ray for.",
    "files_version": "Any text. A new one makes every replica read the model's files anew.",
    "dtype": "How the weights are held.",
    "cpu_activation_dtype": "What a CPU multiplies bfloat16 weights by.",
    "quantization": "Quantize the target's weights as they load.",
    "base_model": "For a LoRA adapter, the base to use in place of the one that it names.",
    "load_format": "With dummy, the weights are random and none are downloaded.",
    "max_model_len": "The most tokens in a prompt and its reply.",
    "max_num_seqs": "The most requests in a batch.",
    "max_num_batched_tokens": "The most tokens in a forward pass, draft tokens aside.",
    "enable_prefix_caching": "Reuse the KV cache of earlier requests.",
    "kv_cache_dtype": "How keys and values are held.",
    "kv_cache_memory_bytes": "The size of the target's KV cache on each rank.",
    "gpu_memory_utilization": "The fraction of a GPU for its models and their caches.",
    "tensor_parallel_size": "The number of ranks that each target is sharded over.",
    "batch_invariant": "Give the same text under any load.",
    "enforce_eager": "Turn CUDA graphs off.",
    "tile_config": "A file of matmul tiles that `leadout selftest` measured on this kind of GPU.",
    "chat_template": "A Jinja template, or the path of a file that holds one.",
    "tool_call_parser": "The format of tool calls. By default it is detected.",
    "reasoning_parser": "The format of reasoning. By default it is detected.",
    "trust_remote_code": "Run the Python code that comes with a tokenizer.",
    "allow_control_tokens": "Let text such as <|im_end|> in a chat message act as that control token.",
    "speculative_config": "Drafter settings, laid over the file's.",
    "draft_model": "A drafter, of any method.",
}
_HELP_PANEL = "Engine (these override the file's args)"
_SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "quantization": ["-q"]}
_SIZE_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".bin")
_FLAGS_WITH_MANY_VALUES = ("--served-model-name", "--api-key")


@dataclass(frozen=True)
class ConfigSource:
    """Where a command's config comes from: a file, the `args` that flags give, or both."""

    path: Path | None
    args: dict[str, Any]

    @classmethod
    def from_command_line(cls, config_or_model: str | None, flags: Mapping[str, Any]) -> "ConfigSource":
        """Interpret the positional argument and the engine flags, of which those not given are None."""
        args = _args_from_flags(flags)
        if config_or_model is None:
            return cls(None, args)
        if _is_config_file(config_or_model):
            return cls(Path(config_or_model), args)
        if "model" in args:
            raise LeadoutError(
                f"There is no config file {config_or_model}, and --model names the model already."
            )
        return cls(None, {"model": config_or_model} | args)

    def load(self, host: str | None = None, port: int | None = None) -> "SystemConfig":
        """Read and validate the config. This imports Ray, so call `prepare_environment` first."""
        from leadout.config import SystemConfig

        http_options = {"host": host, "port": port}
        return SystemConfig.load(self.path, self.args, _without_none(http_options))


class VllmStyleCommand(TyperCommand):
    """A command that also takes vLLM's `--max_model_len` and `--served-model-name FIRST SECOND`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known_flags: set[str] = set()
        for parameter in self.params:
            known_flags.update(parameter.opts, parameter.secondary_opts)
        words = [_with_hyphens(word, known_flags) for word in args]
        return super().parse_args(ctx, _repeat_flags_with_many_values(words))


def takes_config(required: bool) -> Callable[[Command], Command]:
    """Make a command's first parameter, a `ConfigSource`, of a positional argument and the engine flags."""

    def decorate(command: Command) -> Command:
        flags = _engine_flags()

        @functools.wraps(command)
        def run(config: str | None, **options: Any) -> None:
            flag_values = {flag.name: options.pop(flag.name) for flag in flags}
            command(ConfigSource.from_command_line(config, flag_values), **options)

        argument = typer.Argument(
            metavar="CONFIG_OR_MODEL",
            help="A Ray Serve config or its `args` alone, or else a model's hub name or folder.",
        )
        positional = _parameter("config", str, argument, inspect.Parameter.empty if required else None)
        own_parameters = list(inspect.signature(command).parameters.values())[1:]
        parameters = [positional, *own_parameters, *flags]
        # Typer builds the command from these two attributes.
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def engine_flag_types() -> dict[str, Any]:
    """Return the type of each engine flag: the keys of `args`, and `draft_model` as a shorthand."""
    types = get_type_hints(EngineSettings)
    types["device"] = Literal["auto", "gpu", "cpu"]
    types["files_version"] = str
    types["draft_model"] = str
    return types


def _engine_flags() -> list[inspect.Parameter]:
    return [_engine_flag(key, setting_type) for key, setting_type in engine_flag_types().items()]


def _engine_flag(key: str, setting_type: Any) -> inspect.Parameter:
    """Declare the flag for one setting. Its value is checked later, together with the file's."""
    types = [setting_type]
    if get_origin(setting_type) in (Union, UnionType):
        types = [member for member in get_args(setting_type) if member is not NoneType]

    name = "--" + key.replace("_", "-")
    flag_type: Any = str
    metavar = None
    parser = None
    if bool in types:
        flag_type = bool
        name = f"{name}/--no-{name.removeprefix('--')}"
    elif list[str] in types:
        flag_type = list[str]
    elif int in types:
        flag_type = int
        metavar = "N"
        parser = _parse_size
    elif float in types:
        flag_type = float
    elif get_origin(types[0]) is Literal:
        metavar = "|".join(get_args(types[0]))
    elif key == "speculative_config":
        metavar = "JSON"

    option = typer.Option(
        name,
        *_SHORT_FLAGS.get(key, []),
        metavar=metavar,
        parser=parser,
        help=_HELP.get(key, f"Sets `{key}`."),
        rich_help_panel=_HELP_PANEL,
        show_default=False,
    )
    return _parameter(key, flag_type | None, option, None)


def _parameter(name: str, value_type: Any, typer_info: Any, default: Any) -> inspect.Parameter:
    annotation = Annotated[value_type, typer_info]
    return inspect.Parameter(
        name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation
    )


def _parse_size(text: str) -> int:
    """Parse a whole number. As in vLLM, `32k` is 32,000 and `32K` is 32,768, and likewise m, M, g and G."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)
    if match:
        return round(float(match[1]) * _SIZE_SUFFIXES[match[2]])
    try:
        return int(text)
    except ValueError:
        raise typer.BadParameter(f"{text} is not a whole number, such as 4096 or 4K.") from None


def _args_from_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    args = _without_none(flags)

    names = list(args.pop("served_model_name", []))
    if names:
        args["served_model_name"] = names[0] if len(names) == 1 else names

    speculative = _parse_speculative_config(args.pop("speculative_config", ""))
    if "draft_model" in args:
        speculative["model"] = args.pop("draft_model")
    if speculative:
        args["speculative_config"] = speculative
    return args


def _parse_speculative_config(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except ValueError as error:
        raise LeadoutError(f"--speculative-config is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise LeadoutError("--speculative-config must be a JSON object.")
    return value


def _is_config_file(word: str) -> bool:
    """Return whether a positional argument names a config file, and not a model."""
    path = Path(word)
    try:
        if path.is_dir() or path.suffix in _WEIGHT_SUFFIXES:
            return False
        # By its suffix too, so that a misspelt file is reported as one and is not looked up on the hub.
        return path.suffix in _CONFIG_SUFFIXES or path.exists()
    except OSError:  # reading it will name the cause
        return True


def _with_hyphens(word: str, known_flags: set[str]) -> str:
    """Turn `--max_model_len=8` into `--max-model-len=8`, and leave any word that is not a flag alone."""
    name, equals, value = word.partition("=")
    hyphenated = name.replace("_", "-")
    if name.startswith("--") and hyphenated in known_flags:
        return hyphenated + equals + value
    return word


def _repeat_flags_with_many_values(words: list[str]) -> list[str]:
    """Turn `--api-key a b` into `--api-key a --api-key b`, which is the only form that Typer reads."""
    model_is_named = bool(words) and (not words[0].startswith("-") or "--model" in words)
    repeated: list[str] = []
    for word in words:
        flag = repeated[-2] if len(repeated) >= 2 else None
        if flag in _FLAGS_WITH_MANY_VALUES and not word.startswith("-") and not _is_config_file(word):
            if not model_is_named:  # a second key must never be looked up on the hub as a model
                raise LeadoutError(
                    f"{flag} is followed by two words. Put the model first, or repeat {flag} for each value."
                )
            repeated.append(flag)
        repeated.append(word)
    return repeated


def _without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
