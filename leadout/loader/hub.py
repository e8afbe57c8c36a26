"""Finds a model's files, in a folder or on the Hugging Face hub."""

import errno
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import errors, is_offline_mode, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import tqdm

from leadout.errors import HubUnavailableError, StartupError

# The config, the tokenizer and the chat template: everything but the weights.
_METADATA_FILES = ["*.json", "*.jinja", "*.py", "merges.txt", "tokenizer.model"]
# In order of preference. Each may also be split into several files, which an index lists.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "medusa_lm_head.pt")
_NEEDS_SAFETENSORS = "leadout reads safetensors checkpoints: name the model that this one was converted from."


@dataclass(frozen=True)
class Source:
    """Where a model's files come from: a folder, or one commit of a hub model.

    The commit is pinned so that every replica loads the same files.
    """

    name: str
    commit: str | None = None  # None for a folder

    @classmethod
    def resolve(cls, name: str, revision: str | None) -> "Source":
        """Find the folder or hub model `name`. For a hub model, download its metadata and pin the commit."""
        path = Path(name).expanduser()
        if path.is_dir():
            return cls(str(path.resolve()))
        if name.lower().endswith(".gguf"):
            raise StartupError(f"{name} is a GGUF file. {_NEEDS_SAFETENSORS}")
        if path.exists():
            raise StartupError(f"{name} is a file. Name the folder that holds it and its config.json.")
        if name.startswith((".", "/", "~")):
            raise StartupError(f"There is no folder {name}.")
        snapshot = _download(name, revision, _METADATA_FILES)
        return cls(name, commit=snapshot.name)

    def folder(self) -> Path:
        """The folder with the config and the tokenizer, which are downloaded if need be."""
        folder = _snapshot(self.name, self.commit) if self.commit else Path(self.name)
        if not (folder / "config.json").is_file():
            raise self._missing_file_error("config.json", folder)
        return folder

    def weight_files(self, is_wanted: Callable[[str], bool] = lambda tensor_name: True) -> list[Path]:
        """Download the safetensors files, or failing those the pickles, and return their paths.

        If the weights are split over several files, only those with a tensor that `is_wanted` are fetched.
        """
        folder = self.folder()
        for weight_file in _WEIGHT_FILES:
            index = folder / f"{weight_file}.index.json"
            names = _indexed_files(index, is_wanted) if index.is_file() else [weight_file]
            if self.commit:
                _download(self.name, self.commit, names)
            absent = [name for name in names if not (folder / name).is_file()]
            if not absent:
                return [folder / name for name in names]
            if index.is_file():
                raise self._missing_file_error(absent[0], folder)
        raise self._missing_file_error(_WEIGHT_FILES[0], folder)

    def _missing_file_error(self, file: str, folder: Path) -> StartupError:
        if any(folder.glob("*.gguf")) or self.name.lower().endswith("gguf"):
            return StartupError(f"{self.name} holds GGUF files. {_NEEDS_SAFETENSORS}")
        offline = ", or the hub is out of reach and the file is not cached" if self.commit else ""
        return StartupError(f"{self.name} has no {file}{offline}.")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content


def _indexed_files(index: Path, is_wanted: Callable[[str], bool]) -> list[str]:
    """The files that hold the wanted tensors, according to an index such as model.safetensors.index.json."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise StartupError(f"{index} has no weight_map from tensors to files.")
    return sorted({file for tensor_name, file in weight_map.items() if is_wanted(tensor_name)})


class _DelayedProgressBar(tqdm):
    """A progress bar that appears only if a download is slow, and is cleared when it ends."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(delay=2, leave=False)
        super().__init__(*args, **options)


@cache
def _snapshot(name: str, commit: str) -> Path:
    """The folder with a commit's metadata. A commit never changes, so a process asks the hub only once."""
    return _download(name, commit, _METADATA_FILES)


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    """Download the top-level files that match `patterns`, and return the snapshot's folder in the cache."""
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns="*/*",
            tqdm_class=_DelayedProgressBar,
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
        cached_config = try_to_load_from_cache(name, "config.json", revision=revision)
        if isinstance(cached_config, str):
            return Path(cached_config).parent
        error_type = StartupError if is_offline_mode() else HubUnavailableError
        raise error_type(
            f"Unknown model {name!r}: it is neither a folder nor cached, and the hub did not supply it "
            f"({_first_line(error.__cause__ or error)})"
        ) from error
    except OSError as error:
        cause = _first_line(error)
        if error.errno in (errno.EROFS, errno.EACCES):
            raise StartupError(
                f"{name} could not be downloaded: {cause}. Set HF_HOME to a writable folder."
            ) from error
        raise HubUnavailableError(f"{name} could not be downloaded: {cause}") from error
    return Path(folder)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
