"""Cost curves from earlier starts. Timing a model's passes on a CPU takes longer than loading it."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings
from leadout.machine import cache_home, usable_cores
from leadout.policy.costs import CostCurve, TimePass

FORMAT_VERSION = 1

_CHECKED_SIZES = (1, 8, 16)  # memory limits the first, and arithmetic the last
# A pass that takes less than this fraction of its saved time shows that the saved timings were disturbed.
_LEAST_PLAUSIBLE_RATIO = 0.7
_LEAST_WEIGHT_BYTES = 64 << 20  # a smaller model is timed in well under a second


@dataclass(frozen=True)
class CostCache:
    """The file that keeps one model's cost curve, for one CPU and one version of the kernels."""

    path: Path

    @classmethod
    def for_model(
        cls, checkpoint: Checkpoint, settings: EngineSettings, device: torch.device
    ) -> "CostCache | None":
        """Name the file for all that decides how long a model's passes take, if they are slow to time.

        A GPU's are not, and timing them also compiles the kernels of each size.
        """
        if device.type != "cpu" or checkpoint.rank_cache_spec.weight_bytes < _LEAST_WEIGHT_BYTES:
            return None
        key = (
            checkpoint.source,
            sorted(vars(checkpoint.config).items()),
            checkpoint.precision,
            checkpoint.rank_cache_spec.weight_bytes,
            replace(settings, kv_cache_memory_bytes=None),  # which follows the RAM that happens to be free
            _machine_code_identity(),
        )
        name = hashlib.sha256(repr(key).encode()).hexdigest()[:24]
        return cls(cache_home() / "leadout" / "costs" / f"{name}.json")

    def load_and_check(self, time_pass: TimePass) -> CostCurve | None:
        """Return the saved curve at the machine's present load, unless a few timed passes refute it.

        Noise only ever adds time. So slower passes mean load, which the curve's level follows, while quicker
        ones mean that it should be measured again. So does one size that is much quicker than the others.
        """
        curve = self._read()
        if curve is None:
            return None
        lowest, middle, _ = sorted(time_pass(size, 0) / curve.seconds(size) for size in _CHECKED_SIZES)
        if lowest < _LEAST_PLAUSIBLE_RATIO * max(middle, 1):
            return None
        return replace(curve, level=lowest)

    def save(self, curve: CostCurve) -> None:
        """Keep a curve that has just been measured."""
        fields = {
            "format_version": FORMAT_VERSION,
            "points": curve.points(),
            "per_attended": curve.per_attended,
            "per_kv_token": curve.per_kv_token,
        }
        with suppress(OSError):  # the cache may be read-only
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_text(json.dumps(fields))

    def _read(self) -> CostCurve | None:
        """Return the saved curve, or None if the file is missing, damaged or of another version."""
        try:
            fields = json.loads(self.path.read_bytes())
            if fields["format_version"] != FORMAT_VERSION:
                return None
            curve = CostCurve(
                sizes=[int(size) for size, _ in fields["points"]],
                times=[float(seconds) for _, seconds in fields["points"]],
                per_attended=float(fields["per_attended"]),
                per_kv_token=float(fields["per_kv_token"]),
            )
        except (OSError, ValueError, LookupError, TypeError, OverflowError):
            return None
        return curve if _is_usable(curve) else None


def _machine_code_identity() -> tuple[object, ...]:
    """Return a key that changes with the CPU, its threads, the compiler, or the source of any kernel."""
    # A process that runs on a GPU need not spend the time of importing these.
    import llvmlite.binding
    import numba

    from leadout.kernels import cpu
    from leadout.kernels.cpu.compiler import CPU_FEATURES, source_hash

    return (
        llvmlite.binding.get_host_cpu_name(),
        sorted(CPU_FEATURES),
        min(usable_cores(), numba.config.NUMBA_NUM_THREADS),
        numba.__version__,
        torch.__version__,
        source_hash(Path(cpu.__file__)),
    )


def _is_usable(curve: CostCurve) -> bool:
    """Whether a curve's sizes rise from one token, and its times are times."""
    has_rising_sizes = curve.sizes[:1] == [1] and curve.sizes == sorted(set(curve.sizes))
    has_pass_times = all(0 < seconds < math.inf for seconds in curve.times)
    has_attention_times = all(0 <= seconds < math.inf for seconds in (curve.per_attended, curve.per_kv_token))
    return has_rising_sizes and has_pass_times and has_attention_times
