"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import tqdm

from leadout.errors import StartupError

_SMALL_FILES = ["*.json", "*.jinja", "*.py", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "medusa_lm_head.pt")  # the first found is used
_NEEDS_SAFETENSORS = "leadout reads safetensors checkpoints: name the model that this one was converted from."


@dataclass(frozen=True)
class Source:
    """A folder, or one commit of a hub model, so that every replica loads the same files."""

    name: str
    commit: str | None = None

    @classmethod
    def resolve(cls, name: str, revision: str | None) -> "Source":
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(str(path.resolve()))
        if name.lower().endswith(".gguf"):
            raise StartupError(f"{name} is a GGUF file. {_NEEDS_SAFETENSORS}")
        if path.exists():
            raise StartupError(f"{name} is a file. Name the folder that holds it and its config.json.")
        if name.startswith((".", "/", "~")):
            raise StartupError(f"There is no folder {name}.")
        return cls(name, _download(name, revision, _SMALL_FILES).name)

    def folder(self) -> Path:
        """Where the config and the tokenizer are, once downloaded."""
        folder = _snapshot(self.name, self.commit) if self.commit else Path(self.name)
        if not (folder / "config.json").is_file():
            raise self._missing("config.json", folder)
        return folder

    def weight_files(self, wanted: Callable[[str], bool] = lambda tensor: True) -> list[Path]:
        """The safetensors files, or else the pickles, once downloaded. Of shards, only those `wanted`."""
        folder = self.folder()
        for whole in _WEIGHT_FILES:
            index = folder / f"{whole}.index.json"
            names = _shards(index, wanted) if index.is_file() else [whole]
            if self.commit:
                _download(self.name, self.commit, names)
            if not (absent := [name for name in names if not (folder / name).is_file()]):
                return [folder / name for name in names]
            if index.is_file():
                raise self._missing(absent[0], folder)
        raise self._missing(_WEIGHT_FILES[0], folder)

    def _missing(self, file: str, folder: Path) -> StartupError:
        if any(folder.glob("*.gguf")) or self.name.lower().endswith("gguf"):
            return StartupError(f"{self.name} holds GGUF files. {_NEEDS_SAFETENSORS}")
        offline = ", or the hub is out of reach and the file is not cached" if self.commit else ""
        return StartupError(f"{self.name} has no {file}{offline}.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content


def _shards(index: Path, wanted: Callable[[str], bool]) -> list[str]:
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise StartupError(f"{index} has no weight_map from tensors to files.")
    return sorted({file for tensor, file in files.items() if wanted(tensor)})


class _BarIfSlow(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"delay": 2, "leave": False})


@cache
def _snapshot(name: str, commit: str) -> Path:
    """A commit never changes, so a process asks the hub about it once."""
    return _download(name, commit, _SMALL_FILES)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=_BarIfSlow
            )
        )
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, and set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision!r}.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"Unknown model {name!r}: it is neither a folder nor on the hub. If it is private, set HF_TOKEN."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        # Another program may have cached fewer files than we ask for, yet all that we need.
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(config).parent
        raise StartupError(
            f"Unknown model {name!r}: it is neither a folder nor cached, and the hub did not supply it "
            f"({_first_line(error.__cause__ or error)})"
        ) from error
    except OSError as error:
        raise StartupError(f"{name} could not be downloaded: {_first_line(error)}") from error


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
