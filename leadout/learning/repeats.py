"""Makes more examples out of few, by answering their prompts again under other seeds.

The Trainer does this on a copy of the target of its own, so that it never occupies a Target's step, or
pushes users' prefixes out of its cache.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from leadout.engine.kv_cache.spec import CacheLayout
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.worker.cache_sizing import desired_cache_size
from leadout.errors import StartupError
from leadout.learning.collector import MAX_REPLY_TOKENS, ReplyCollector, ServedReply
from leadout.machine import available_memory, gigabytes
from leadout.training.generation import load_observed_engine
from leadout.training.resampling import with_other_seed

NUM_STREAMS = 16
MAX_PROMPT_TOKENS = 2048  # a longer prompt would cost more to prefill than another reply to it is worth

# A Target's KV cache takes its RAM only as it fills, so much of what looks free is spoken for.
_RAM_MARGIN = 2


class Repeater:
    """The Trainer's own copy of the target. Creating one raises a StartupError if there is no room for it."""

    def __init__(self, resolved: ResolvedConfig, device: torch.device) -> None:
        own = _for_few_short_streams(resolved)
        needed = own.target.rank_cache_spec.weight_bytes + (own.settings.kv_cache_memory_bytes or 0)
        if device.type == "cpu" and available_memory() < _RAM_MARGIN * needed:
            raise StartupError(f"there is no room for another {gigabytes(needed)} of RAM.")
        self._max_model_len = own.target.max_model_len
        self._replies: list[ServedReply | None] = []
        collector = ReplyCollector(take_slot=lambda: True, deliver=self._replies.append)
        with resolved.unchanged_files(["weights"]):
            self._engine = load_observed_engine(own, resolved.returned_layers, collector)

    def answer_again(
        self, originals: Sequence[ServedReply], rng: random.Random, before_step: Callable[[], object]
    ) -> list[ServedReply]:
        """Return another reply to each prompt, of at most twice the length of the original."""
        for original in originals:
            prompt = original.tokens[: original.prompt_length]
            max_tokens = min(2 * (len(original.tokens) - len(prompt)), self._max_model_len - len(prompt))
            sampling = with_other_seed(original.sampling, rng.getrandbits(63))
            end_tokens = frozenset(original.end_tokens)
            self._engine.add(
                Request(prompt, min(max_tokens, MAX_REPLY_TOKENS), sampling, end_tokens, may_learn=True)
            )
        while self._engine.scheduler.depth:
            before_step()
            self._engine.step()
        replies = [reply for reply in self._replies if reply]
        self._replies.clear()
        return replies


def _for_few_short_streams(resolved: ResolvedConfig) -> ResolvedConfig:
    """The served target on one device, with no drafter, no graphs and a small cache."""
    max_model_len = min(resolved.target.max_model_len, MAX_PROMPT_TOKENS + MAX_REPLY_TOKENS)
    target = replace(resolved.target, max_model_len=max_model_len).sharded(1, "tensor_parallel_size")
    settings = replace(
        resolved.settings,
        speculative_config=None,
        tensor_parallel_size=1,
        max_num_seqs=NUM_STREAMS,
        kv_cache_memory_bytes=None,
        enforce_eager=True,
    )
    cache_size = desired_cache_size(settings, target.rank_cache_spec, max_model_len, torch.device("cpu"))
    cache_bytes = CacheLayout(settings, max_model_len).bytes([target.rank_cache_spec], cache_size)
    settings = replace(settings, kv_cache_memory_bytes=cache_bytes)
    return replace(resolved, settings=settings, target=target, drafter=None, tile_config=None)
