"""Picks a model's GGUF files among those of a folder or a hub repository."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from leadout.errors import StartupError

_SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
# What is published beside a model, and is not one: a vision tower, an MTP head, an importance matrix.
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|imatrix\.gguf$", re.IGNORECASE)


def is_gguf(file_name: str) -> bool:
    return file_name.lower().endswith(".gguf")


def all_parts(file_name: str) -> tuple[str, ...]:
    """The names of all the parts of a split file, given any of them. An unsplit file is its only part."""
    split = _SPLIT_SUFFIX.search(file_name)
    if not split:
        return (file_name,)
    stem = file_name[: split.start()]
    count = max(int(split[2]), 1)
    return tuple(f"{stem}-{number:05}-of-{split[2]}{split[3]}" for number in range(1, count + 1))


def choose_file(location: str, file_names: Collection[str], tag: str | None) -> str:
    """The first part of the model whose name has `tag`, such as Q4_K_M, or with no tag of the only model."""
    models = sorted(
        {
            all_parts(name)[0]
            for name in file_names
            if is_gguf(name) and not _NOT_A_MODEL.search(PurePosixPath(name).name)
        }
    )
    if not models:
        raise StartupError(f"{location} has no GGUF model.")
    matches = models
    if tag is not None:
        # Q4_K must not find Q4_K_M, nor F16 find BF16.
        pattern = re.compile(rf"(^|[-._/]){re.escape(tag)}[-./]", re.IGNORECASE)
        matches = [name for name in models if pattern.search(name)]
    if len(matches) == 1:
        return matches[0]
    problem = "several GGUF models" if matches else "no GGUF model"
    which = "" if tag is None else f" for {tag}"
    raise StartupError(
        f"{location} has {problem}{which}. Name one as {location}:TYPE or {location}/FILE, from: "
        f"{', '.join(matches or models)}."
    )
