"""What the self-test ends with: tables of speeds beside the bandwidth limit, a cost profile, and tiles."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from leadout.engine.selftest.results import Results
from leadout.kernels.tile_config import MeasuredTile, TileConfig
from leadout.policy import cost_profile

Table = list[list[str]]  # the first row is the heading

_KERNELS_LISTED = 8
_TOKENS_LISTED = (1, 16, 128, 1024)  # of the matmuls. The results have them all.
_UNKNOWN = "-"


class Report:
    """Presents the latest figures of one kind of item: those whose names start with `prefix`."""

    def __init__(self, results: Results, prefix: str) -> None:
        self._results = results
        self._prefix = prefix
        self._bandwidth: float | None = self._figures("bandwidth").get("bytes_per_s")

    def text(self) -> str:
        """Return every table that has figures, with the speeds of whole steps last."""
        tables = self._matmuls(), self._attention(), self._kernels(), self._prefill(), self._decoding()
        return "".join(f"\n{_format(table)}\n" for table in tables if len(table) > 1)

    def save_cost_profile(self, path: Path) -> bool:
        """Write the profile that `leadout simulate` reads, and return whether its figures were there."""
        figures = self._figures("decode speed")
        if not figures:
            return False
        source = (
            f"measured by leadout selftest on {self._gpu_name}, for {figures['model']} with dummy weights, "
            "but its acceptance is only assumed"
        )
        profile = cost_profile.complete(figures["costs"], source, figures["kv_tokens"])
        path.write_text(json.dumps(profile) + "\n")
        return True

    def save_tiles(self, path: Path) -> bool:
        """Write the file that `tile_config` names, and return whether any tile was measured."""
        tiles = tuple(
            MeasuredTile(**row["shape"], max_tokens=row["tokens"], **row["best_tile"])
            for row in self._matmul_rows()
        )
        if tiles:
            TileConfig(self._gpu_name, self._results.machine.triton, tiles).save(path)
        return bool(tiles)

    @property
    def _gpu_name(self) -> str:
        gpu = self._results.machine.gpu
        return gpu if gpu and self._prefix == "gpu" else "Triton's interpreter"

    def _figures(self, name: str) -> dict[str, Any]:
        return self._results.figures(f"{self._prefix} {name}")

    def _rows(self, name: str) -> list[dict[str, Any]]:
        return self._figures(name).get("rows", [])

    def _matmul_rows(self) -> list[dict[str, Any]]:
        return self._rows("tiles for decoding") + self._rows("tiles for prefill")

    def _limit(self, num_bytes: int, seconds: float, unit_s: float) -> list[str]:
        """Two cells: the least time in which so many bytes can move, and its share of the time taken."""
        if not self._bandwidth:
            return [_UNKNOWN, _UNKNOWN]
        limit_s = num_bytes / self._bandwidth
        return [_time(limit_s, unit_s), f"{limit_s / seconds:.0%}"]

    def _decoding(self) -> Table:
        table = [["decoding", "streams", "draft tokens", "tok/step", "tok/s", "step ms", "limit ms", "share"]]
        for row in self._rows("decode speed"):
            table.append(
                [
                    "sampled" if row["sampled"] else "greedy",
                    str(row["streams"]),
                    str(row["block_size"]),
                    f"{row['tokens_per_step']:.1f}",
                    f"{row['tokens_per_s']:,.0f}",
                    _time(row["step_s"], 1e-3),
                    *self._limit(row["bytes_per_step"], row["step_s"], 1e-3),
                ]
            )
        return table

    def _prefill(self) -> Table:
        table = [["prefill", "ms", "tok/s"]]
        for row in self._rows("prefill speed and memory"):
            rate = row["tokens"] / row["seconds"]
            table.append([f"{row['tokens']:,} tokens", _time(row["seconds"], 1e-3), f"{rate:,.0f}"])
        return table

    def _kernels(self) -> Table:
        table = [["kernel", "step", "launches", "ms"]]
        for kind, step in self._figures("profile").items():
            for kernel in step["kernels"][:_KERNELS_LISTED]:
                launches = f"{kernel['launches']:.0f}"
                table.append([kernel["name"], kind, launches, _time(kernel["seconds"], 1e-3)])
            table.append(["(idle)", kind, "", _time(step["idle_s"], 1e-3)])
        return table

    def _attention(self) -> Table:
        table = [["attention", "queries", "us", "limit us", "share"]]
        for row in self._rows("long contexts"):
            cells = [f"{row['context']:,} tokens", str(row["queries"]), _time(row["seconds"], 1e-6)]
            table.append(cells + self._limit(row["cache_bytes"], row["seconds"], 1e-6))
        return table

    def _matmuls(self) -> Table:
        table = [["matmul", "tokens", "default us", "cuBLAS us", "best us", "limit us", "share"]]
        rows = [row for row in self._matmul_rows() if row["tokens"] in _TOKENS_LISTED]
        for row in sorted(rows, key=lambda row: (*row["shape"].values(), row["tokens"])):
            shape = row["shape"]
            name = f"{shape['outputs']} x {shape['inputs']} {shape['weight_dtype']}"
            times = [_time(row[key], 1e-6) for key in ("default_s", "cublas_s", "best_s")]
            table.append(
                [name, str(row["tokens"]), *times, *self._limit(row["weight_bytes"], row["best_s"], 1e-6)]
            )
        return table


def _time(seconds: float | None, unit_s: float) -> str:
    return _UNKNOWN if seconds is None else f"{seconds / unit_s:,.2f}"


def _format(table: Sequence[Sequence[str]]) -> str:
    """Lay a table out with its first column to the left, and the others to the right."""
    widths = [max(len(cell) for cell in column) for column in zip(*table, strict=True)]
    lines = []
    for name, *cells in table:
        right = [cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=True)]
        lines.append("  ".join([name.ljust(widths[0]), *right]))
    return "\n".join(lines)
