"""The metadata of a GGUF file that describes its architecture."""

from collections.abc import Callable
from typing import Any

from leadout.errors import StartupError
from leadout.loader.gguf.header import Header

MAX_COUNT = 1024  # of layers, of experts, and of linear attention's heads
_REQUIRED = object()
# These describe a model, but do not change what it computes.
_HARMLESS_KEYS = {"vocab_size", "rope.scaling.finetuned", "rope.dimension_sections", "tensor_data_layout"}


class ArchitectureKeys:
    """An architecture's metadata. It notes what has been read, so that the rest can be refused."""

    def __init__(self, header: Header, architecture: str, read_floats: Callable[[str], list[float]]) -> None:
        self.header = header
        self.read_floats = read_floats  # reads a small float32 tensor, given its name
        prefix = f"{architecture}."
        self._values = {
            key.removeprefix(prefix): value
            for key, value in header.metadata.items()
            if key.startswith(prefix)
        }
        self._unread = self._values.keys() - _HARMLESS_KEYS

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self._unread.discard(key)
        if key not in self._values and default is _REQUIRED:
            raise StartupError(f"The metadata of {self.header.name} lacks {key}.")
        return self._values.get(key, default)

    def size(self, key: str, default: Any = _REQUIRED, limit: int = 1 << 24) -> int:
        """A count or a width, which must be the same for every layer."""
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= limit:
            raise self.refusal(key)
        return value

    def by_layer(self, key: str) -> list[Any]:
        """A value for each layer. From then on, the key stands for the first layer's."""
        values = self.get(key)
        if not isinstance(values, list):
            values = [values] * self.size("block_count", limit=MAX_COUNT)
        self._values[key] = values[0]
        return values

    def has_tensor(self, name: str) -> bool:
        return name in self.header.tensors

    def refusal(self, key: str) -> StartupError:
        value = str(self._values.get(key))[:80]
        return StartupError(f"{self.header.name} sets {key} to {value}, which leadout does not support.")

    def refuse_unread(self) -> None:
        """Raise a StartupError if a key that was never read is set, since it may change the output."""
        for key in sorted(self._unread):
            has_no_effect = self._values[key] if key == "attention.causal" else not self._values[key]
            if not has_no_effect:
                raise self.refusal(key)
