"""Writes the config and the tokenizer of a base model as a LoRA adapter changes them."""

import json
import shutil
from functools import lru_cache, partial
from pathlib import Path

from leadout.loader.derived_folder import derived_folder
from leadout.loader.json_file import read_json
from leadout.loader.lora.adapter import LoraAdapter
from leadout.loader.weights_mapper import WeightsMapper

_VERSION = 1  # of what is written for given files. Raising it makes every cached folder stale
# An adapter with a vocabulary of its own supplies all of these, since two tokenizers' files do not mix.
_TOKENIZER_FILES = (
    "tokenizer*",
    "tokenization_*.py",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
)
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_OTHER_FILES = ("chat_template.*", "generation_config.json", "hf_quant_config.json", "quant*_config.json")

_Stamp = tuple[str, int, int]  # a file's path, size and time of change


def merged_metadata_folder(name: str, adapter_folder: Path, weights_file: Path, base_folder: Path) -> Path:
    """The base's metadata, with any tokenizer, chat template and vocabulary size that the adapter brings."""
    has_vocabulary = any((adapter_folder / file).is_file() for file in _VOCABULARY_FILES)
    files = _matching(base_folder, _OTHER_FILES)
    if has_vocabulary and _has_chat_template(adapter_folder):
        files = {file: path for file, path in files.items() if not file.startswith("chat_template.")}
    files |= _matching(adapter_folder if has_vocabulary else base_folder, _TOKENIZER_FILES)
    files |= _matching(adapter_folder, _OTHER_FILES)

    read_too = [base_folder / "config.json", adapter_folder / "adapter_config.json", weights_file]
    stamps = tuple(_stamp(path) for path in [*files.values(), *read_too])
    return _folder(name, adapter_folder, weights_file, base_folder, tuple(files.values()), stamps)


@lru_cache(maxsize=8)
def _folder(
    name: str,
    adapter_folder: Path,
    weights_file: Path,
    base_folder: Path,
    copied: tuple[Path, ...],
    stamps: tuple[_Stamp, ...],
) -> Path:
    adapter = LoraAdapter(name, adapter_folder, weights_file, WeightsMapper())
    config = read_json(base_folder / "config.json")
    text_config = config.get("text_config") or config
    if adapter.vocab_size and adapter.vocab_size != text_config.get("vocab_size"):
        text_config["base_vocab_size"] = text_config.get("vocab_size")
        text_config["vocab_size"] = adapter.vocab_size
    if adapter.unties_head:
        config["tie_word_embeddings"] = False
        text_config["tie_word_embeddings"] = False
    return derived_folder(json.dumps([_VERSION, stamps]), partial(_write_files, config, copied))


def _write_files(config: dict[str, object], copied: tuple[Path, ...], folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(config))
    for path in copied:
        shutil.copyfile(path, folder / path.name)


def _has_chat_template(folder: Path) -> bool:
    """Whether tokenizer_config.json holds a template, as older versions of transformers saved it."""
    path = folder / "tokenizer_config.json"
    return path.is_file() and "chat_template" in read_json(path)


def _matching(folder: Path, patterns: tuple[str, ...]) -> dict[str, Path]:
    return {
        path.name: path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()
    }


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return str(path), status.st_size, status.st_ctime_ns
