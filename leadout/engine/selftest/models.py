"""Engines for the self-test, on dummy weights, with no checkpoint and no tokenizer."""

import gc
import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.selftest.configs import Config, Pair
from leadout.engine.selftest.device import Device, without_start_up_timing
from leadout.engine.selftest.item import CannotRunError
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.stream import Stream
from leadout.kernels.gpu import GpuKernels
from leadout.kernels.interface import Kernels
from leadout.machine import gigabytes

# All that resolving a config asks of a tokenizer. Prompts are token ids here, and replies never become text.
_NO_TOKENIZER = SimpleNamespace(end_token=None, vocabulary={})
_MEMORY_PER_WEIGHT_BYTE = 1.4  # which leaves room for the cache and the activations


@contextmanager
def resolved_pair(pair: Pair, **settings: Any) -> Iterator[ResolvedConfig]:
    """Resolve a pair as a server on a GPU would, from configs that are on disk for the length of the block.

    `settings` are `EngineSettings`.
    """
    with TemporaryDirectory(prefix="leadout-selftest-") as root:
        target = _write_config(Path(root, pair.name), pair.target)
        drafter = _write_config(Path(root, "drafter"), pair.drafter) if pair.drafter else None
        speculative = SpeculativeSettings(
            method=pair.method,
            model=drafter,
            num_speculative_tokens=pair.block_size,
            placement="inline",
            copy_first=False,
        )
        engine_settings = EngineSettings(
            target, speculative_config=speculative, load_format="dummy", **settings
        )
        with patch.object(Checkpoint, "tokenizer", lambda checkpoint: _NO_TOKENIZER):
            resolved = ResolvedConfig.resolve(engine_settings.for_device("cuda"))
        yield resolved


def load_engine(
    device: Device,
    pair: Pair,
    kernels: Kernels | None = None,
    stream: Stream | None = None,
    timed: bool = True,
    **settings: Any,
) -> tuple[Engine, ResolvedConfig]:
    """Start an engine as a replica does. By default it has the device's Triton kernels and a new stream.

    Unless it is `timed`, it does not measure its cost curves.
    """
    gc.collect()  # an earlier engine may still hold memory and graphs
    device.release_memory()
    settings.setdefault("dtype", device.sizes.dtype)
    # Requests repeat their prompts, and each must be computed.
    with resolved_pair(pair, enable_prefix_caching=False, **settings) as resolved:
        _require_memory(device, pair, resolved)
        kernels = kernels or GpuKernels(device.gpu, resolved.target.dtype)
        load = partial(ModelRunner.load, kernels=kernels, stream=stream or device.new_stream())
        with nullcontext() if timed else without_start_up_timing():
            return Engine.load(resolved, load=load), resolved


def _write_config(folder: Path, config: Config) -> str:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _require_memory(device: Device, pair: Pair, resolved: ResolvedConfig) -> None:
    """Skip the item on a GPU that is too small for the pair. On one that is only taken, it is to fail."""
    weight_bytes = sum(checkpoint.cache_spec.weight_bytes for checkpoint in resolved.checkpoints)
    needed = _MEMORY_PER_WEIGHT_BYTE * weight_bytes
    total = device.memory().total
    if total < needed:
        raise CannotRunError(f"{pair.name} needs a GPU of {gigabytes(needed)}, not {gigabytes(total)}")
