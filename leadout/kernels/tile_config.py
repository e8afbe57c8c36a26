"""The file of measured matmul tiles, which the self-test writes and `tile_config` names."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from leadout.errors import StartupError

FORMAT_VERSION = 1
REMEDY = "Run `leadout selftest --part sweep` on this GPU for a new one, or leave tile_config out."

_DTYPES = ("bfloat16", "float16", "float32", "float8_e4m3fn", "uint8")


class MeasuredTile(NamedTuple):
    """The fastest tile for one shape of matmul, with up to `max_tokens` tokens."""

    outputs: int
    inputs: int
    weight_dtype: str
    activation_dtype: str
    max_tokens: int
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int


@dataclass(frozen=True)
class TileConfig:
    """Tiles that gave the bits of the default ones, on one kind of GPU and with one version of Triton."""

    gpu: str
    triton: str
    tiles: tuple[MeasuredTile, ...]

    @classmethod
    def read(cls, path: str) -> "TileConfig":
        """Read a saved file, and raise a StartupError that says what is wrong with any other."""
        try:
            content = json.loads(Path(path).expanduser().read_bytes())
        except OSError as error:
            raise StartupError(f"tile_config: cannot read {path}: {error.strerror}.") from error
        except ValueError as error:
            raise StartupError(f"tile_config: {path} is not valid JSON: {error}") from error
        match content:
            case {
                "format_version": version,
                "gpu": str(gpu),
                "triton": str(triton),
                "tiles": list(tiles),
            } if version == FORMAT_VERSION:
                return cls(gpu, triton, tuple(_read_tile(path, fields) for fields in tiles))
        raise StartupError(
            f"tile_config: {path} is not a file of tiles of format_version {FORMAT_VERSION}. {REMEDY}"
        )

    def save(self, path: Path) -> None:
        tiles = [tile._asdict() for tile in self.tiles]
        content = {"format_version": FORMAT_VERSION, "gpu": self.gpu, "triton": self.triton, "tiles": tiles}
        path.write_text(json.dumps(content, indent=1) + "\n")


def _read_tile(path: str, fields: Any) -> MeasuredTile:
    types = get_type_hints(MeasuredTile)
    if not isinstance(fields, dict) or fields.keys() != types.keys():
        raise StartupError(f"tile_config: each tile in {path} must have exactly {', '.join(types)}.")
    for key, value in fields.items():
        if types[key] is int and (type(value) is not int or value < 1):
            raise StartupError(f"tile_config: {key} in {path} must be a positive integer, not {value!r}.")
        if types[key] is str and value not in _DTYPES:
            raise StartupError(
                f"tile_config: {key} in {path} must be one of {', '.join(_DTYPES)}, not {value!r}."
            )
    return MeasuredTile(**fields)
