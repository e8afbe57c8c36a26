"""Finds a model's files, on this machine or on the Hugging Face hub. This module needs no torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from leadout.errors import StartupError
from leadout.loader import download
from leadout.loader.gguf.names import all_parts, choose_file, is_gguf
from leadout.loader.json_file import read_json
from leadout.loader.lora.config import ADAPTER_CONFIG, LoraConfig

# The config, the tokenizer and the chat template: everything but the weights.
_METADATA_FILES = ["*.json", "*.jinja", "*.py", "merges.txt", "tokenizer.model"]
# In order of preference. Each may also be split into several files, which an index lists.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "medusa_lm_head.pt")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


@dataclass(frozen=True)
class Source:
    """Where a model's files come from: a path on this machine, or one commit of a hub repository.

    The commit is pinned so that every replica loads the same files.
    """

    name: str  # the repository, the folder, or a local GGUF file
    commit: str | None = None
    gguf_files: tuple[str, ...] = ()  # a GGUF model's parts, in the repository or beside `name`
    base: "Source | None" = None  # if this is a LoRA adapter, the model that it adapts

    @classmethod
    def resolve(cls, name: str, revision: str | None, base_model: str | None = None) -> "Source":
        """Find the model `name`. For one on the hub, download its metadata and pin the commit.

        `base_model` takes the place of the base that a LoRA adapter names.
        """
        source = cls._resolve_alone(name, revision)
        if not source._is_adapter():
            if base_model:
                raise StartupError(f"base_model is set, but {name} is not a LoRA adapter.")
            return source
        config = LoraConfig.read(source.name, source.own_folder())
        base_name = base_model or config.base_model
        if not base_name:
            raise StartupError(f"The adapter {name} does not name its base. Set base_model.")
        try:
            base = cls._resolve_alone(base_name, None if base_model else config.base_revision)
        except StartupError as error:
            message = (
                f"The base of the adapter {name} cannot be used: {error} To name another, set base_model."
            )
            raise type(error)(message) from error
        if base._is_adapter():
            raise StartupError(
                f"The base of the adapter {name} is an adapter too. Set base_model to a model."
            )
        return replace(source, base=base)

    def folder(self) -> Path:
        """The folder with the config and the tokenizer, which are downloaded or derived if need be."""
        if self.gguf_files:
            # Importing the gguf package takes a while, which other models need not spend.
            from leadout.loader.gguf.folder import hub_metadata_folder, local_metadata_folder

            if self.commit:
                return hub_metadata_folder(self.name, self.commit, self.gguf_files)
            return local_metadata_folder(self._local_gguf_paths())
        if self.base:
            from leadout.loader.lora.folder import merged_metadata_folder

            return merged_metadata_folder(
                self.name, self.own_folder(), self.adapter_file(), self.base.folder()
            )
        folder = self.own_folder()
        if not (folder / "config.json").is_file():
            raise self._missing_file_error("config.json")
        return folder

    def own_folder(self) -> Path:
        """The folder that `name` stands for, as it is."""
        return _snapshot(self.name, self.commit) if self.commit else Path(self.name)

    def weight_files(self, is_wanted: Callable[[str], bool] = lambda tensor_name: True) -> list[Path]:
        """Download the weights and return their paths. An adapter gives its base's.

        Of files that an index lists, only those with a tensor that `is_wanted` are fetched.
        """
        if self.base:
            return self.base.weight_files(is_wanted)
        if self.gguf_files:
            return self._first_present([self.gguf_files]) if self.commit else self._local_gguf_paths()
        choices = []
        for weight_file in _WEIGHT_FILES:
            index = self.folder() / f"{weight_file}.index.json"
            if index.is_file():
                choices.append(_indexed_files(index, is_wanted))
                break
            choices.append([weight_file])
        return self._first_present(choices)

    def adapter_file(self) -> Path:
        """Download a LoRA adapter's own weights, and return their path."""
        return self._first_present([[name] for name in _ADAPTER_FILES])[0]

    @classmethod
    def _resolve_alone(cls, name: str, revision: str | None) -> "Source":
        """Resolve a name, without looking for an adapter's base."""
        path = Path(name).expanduser()
        if path.is_dir():
            has_config = any((path / file).is_file() for file in ("config.json", ADAPTER_CONFIG))
            if not has_config and any(path.glob("*.gguf")):
                return cls._local_gguf_in(path, None)
            return cls(str(path.resolve()))
        if path.exists():
            if is_gguf(name):
                return cls._local_gguf(path)
            raise StartupError(f"{name} is a file. Name the folder that holds it and its config.json.")

        location, has_tag, tag = name.rpartition(":")
        if has_tag and Path(location).expanduser().is_dir():
            return cls._local_gguf_in(Path(location).expanduser(), tag)
        repository = "/".join(name.split("/")[:2])
        file_name = name.removeprefix(repository).removeprefix("/")
        if name.startswith((".", "/", "~")) or (is_gguf(name) and not is_gguf(file_name)):
            raise StartupError(f"There is no {'file' if is_gguf(name) else 'folder'} {name}.")
        if is_gguf(file_name):
            return cls(repository, _commit(repository, revision), all_parts(file_name))
        if has_tag:
            return cls._hub_gguf(location, revision, tag)
        if name.lower().endswith("gguf"):
            return cls._hub_gguf(name, revision, None)
        return cls(name, _commit(name, revision))

    @classmethod
    def _local_gguf(cls, path: Path) -> "Source":
        # The file's own link is not followed: in the hub's cache, it leads away from the other parts.
        parts = all_parts(path.name)
        return cls(str(path.parent.resolve() / parts[0]), gguf_files=parts)

    @classmethod
    def _local_gguf_in(cls, folder: Path, tag: str | None) -> "Source":
        names = [str(path.relative_to(folder)) for pattern in ("*", "*/*") for path in folder.glob(pattern)]
        return cls._local_gguf(folder / choose_file(str(folder), names, tag))

    @classmethod
    def _hub_gguf(cls, repository: str, revision: str | None, tag: str | None) -> "Source":
        snapshot = download.snapshot(repository, revision, _METADATA_FILES)
        first_part = choose_file(repository, download.list_files(repository, snapshot), tag)
        return cls(repository, snapshot.name, all_parts(first_part))

    def _is_adapter(self) -> bool:
        """Whether the folder holds an adapter. One that was saved beside a whole model is not used."""
        if self.gguf_files:
            return False
        folder = self.own_folder()
        weight_files = [*_WEIGHT_FILES, *(f"{name}.index.json" for name in _WEIGHT_FILES)]
        has_weights = any((folder / name).is_file() for name in weight_files)
        return (folder / ADAPTER_CONFIG).is_file() and not has_weights

    def _local_gguf_paths(self) -> list[Path]:
        return [Path(self.name).with_name(part) for part in self.gguf_files]

    def _first_present(self, choices: Sequence[Sequence[str]]) -> list[Path]:
        """The paths of the first choice of files that are all there, downloaded if need be."""
        failure = None
        first_missing = None
        for names in choices:
            paths: list[Path | None]
            if self.commit is None:
                paths = [path if path.is_file() else None for path in map(Path(self.name).joinpath, names)]
            elif failure:  # the hub is out of reach, but an earlier start may have cached this choice
                paths = [download.cached_file(self.name, self.commit, name) for name in names]
            else:
                try:
                    paths = download.fetch_files(self.name, self.commit, names)
                except StartupError as error:
                    failure = error
                    continue
            if None not in paths:
                return [path for path in paths if path]
            if first_missing is None or len(names) > 1:
                first_missing = names[paths.index(None)]
        raise failure or self._missing_file_error(str(first_missing))

    def _missing_file_error(self, file: str) -> StartupError:
        if self.commit is None and any(Path(self.name).glob("*.gguf")):
            return StartupError(f"{self.name} has no {file}. To serve one of its GGUF files, name that file.")
        return StartupError(f"{self.name} has no {file}.")


def _commit(repository: str, revision: str | None) -> str:
    return download.snapshot(repository, revision, _METADATA_FILES).name


@cache
def _snapshot(repository: str, commit: str) -> Path:
    """The folder with a commit's metadata. A commit never changes, so a process asks the hub only once."""
    return download.snapshot(repository, commit, _METADATA_FILES)


def _indexed_files(index: Path, is_wanted: Callable[[str], bool]) -> list[str]:
    """The files that hold the wanted tensors, according to an index such as model.safetensors.index.json."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise StartupError(f"{index} has no weight_map from tensors to files.")
    return sorted({file for tensor_name, file in weight_map.items() if is_wanted(tensor_name)})
