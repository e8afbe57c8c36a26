"""Maps the tensor names in a checkpoint to the names that a model asks for."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# A multimodal checkpoint nests its text model under one of these.
_TEXT_MODEL_PREFIXES = {"model.language_model.": "model.", "language_model.": ""}
_NON_TEXT_PREFIXES = (
    "visual.",
    "vision_",
    "audio_",
    "embed_vision.",
    "embed_audio.",
    "multi_modal_projector.",
)
# What a target's checkpoint may hold beside the target: an MTP head, and the vision and audio towers.
_TARGET_SKIP_PREFIXES = ("mtp.", *_NON_TEXT_PREFIXES, *(f"model.{prefix}" for prefix in _NON_TEXT_PREFIXES))


class WeightsMapper(NamedTuple):
    """How to rename a checkpoint's tensors, and which of them to pass over. The default suits a target.

    The first two fields do the renaming. All the others refer to the new names.
    """

    orig_to_new_prefix: Mapping[str, str] = {}
    orig_to_new_regex: Mapping[str, str] = {}  # applied before the prefixes
    # Tensors that match these may be in the files without the model asking for them.
    skip_prefixes: tuple[str, ...] = _TARGET_SKIP_PREFIXES
    skip_regexes: tuple[str, ...] = ()
    # Tensors that match none of these are neither downloaded nor checked.
    only_prefixes: tuple[str, ...] = ("",)
    transposed: frozenset[str] = frozenset()  # the weights that are stored as [inputs, outputs]

    def rename(self, stored_name: str) -> str:
        """The model's name for a stored tensor."""
        name = stored_name
        for regex, replacement in self.orig_to_new_regex.items():
            name = re.sub(regex, replacement, name)
        for old_prefix, new_prefix in (*self.orig_to_new_prefix.items(), *_TEXT_MODEL_PREFIXES.items()):
            if name.startswith(old_prefix):
                return new_prefix + name.removeprefix(old_prefix)
        return name

    def selects(self, stored_name: str) -> bool:
        """Whether a stored tensor is to be read at all."""
        return self.rename(stored_name).startswith(self.only_prefixes)

    def may_skip(self, name: str) -> bool:
        """Whether the model may leave a tensor unused, given its new name."""
        if name.startswith(self.skip_prefixes):
            return True
        return any(re.search(regex, name) for regex in self.skip_regexes)
