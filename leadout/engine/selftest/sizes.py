"""How large the self-test's work is: real sizes on a GPU, and tiny ones that take the same paths without."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from leadout.engine.selftest.configs import (
    REFERENCE_PAIR,
    SHALLOW_REFERENCE_PAIR,
    TINY_REFERENCE_PAIR,
    Pair,
)


class Sizes(NamedTuple):
    """Every number in which a run in the interpreter differs from one on a GPU. Lengths are in tokens."""

    dtype: str
    repeats: int  # of a timing, whose median counts
    probe_bytes: int  # to measure bandwidth with
    graph_nodes: int
    stress_repeats: int
    large_cache_elements: int
    max_compilers: int | None  # processes
    max_binaries: int | None  # that each of them compiles

    pair: Pair
    shallow_pair: Pair  # with the same launches as `pair`
    settings: Mapping[str, Any]  # of the engine that is timed
    check_settings: Mapping[str, Any]  # of one that is only checked
    streams: tuple[int, ...]
    prompt_length: int
    reply_length: int
    tokens_per_step: int  # that scripted acceptance gives
    profiled_steps: int
    prefill_lengths: tuple[int, ...]
    check_prompt_length: int
    check_reply_length: int
    sanitizer_prompt_length: int
    sanitizer_reply_length: int

    decode_sweep_tokens: tuple[int, ...]
    prefill_sweep_tokens: tuple[int, ...]
    sweep_bytes: int  # read between two uses of the same data, so that it has left the L2 cache
    max_candidates: int | None  # of the weights, of each one's tiles, and of its splits
    attention_queries: tuple[int, ...]
    contexts: tuple[int, ...]  # at which attention is timed


FULL = Sizes(
    dtype="bfloat16",
    repeats=9,
    probe_bytes=2 << 30,
    graph_nodes=1000,
    stress_repeats=1000,
    large_cache_elements=2**31,
    max_compilers=None,
    max_binaries=None,
    pair=REFERENCE_PAIR,
    shallow_pair=SHALLOW_REFERENCE_PAIR,
    settings={"max_model_len": 32768, "max_num_seqs": 32},
    check_settings={"max_model_len": 4096, "max_num_seqs": 8},
    streams=(1, 8, 32),
    prompt_length=256,
    reply_length=256,
    tokens_per_step=6,
    profiled_steps=20,
    prefill_lengths=(1024, 8192, 32000),
    check_prompt_length=1100,
    check_reply_length=48,
    sanitizer_prompt_length=37,  # several chunks, pages and windows
    sanitizer_reply_length=12,
    decode_sweep_tokens=(1, 16, 32, 64, 128),
    prefill_sweep_tokens=(256, 512, 1024),
    attention_queries=(1, 16, 1024),
    sweep_bytes=256 << 20,
    max_candidates=None,
    contexts=(1024, 8192, 32768, 131072),
)

_SMALL_SETTINGS = {"max_model_len": 32, "max_num_seqs": 2, "max_num_batched_tokens": 8}
SMALL = Sizes(
    dtype="float16",  # the interpreter gets bfloat16 matmuls wrong
    repeats=1,
    probe_bytes=1 << 20,
    graph_nodes=2,
    stress_repeats=1,
    large_cache_elements=2**12,
    max_compilers=1,
    max_binaries=2,
    pair=TINY_REFERENCE_PAIR,
    shallow_pair=TINY_REFERENCE_PAIR,
    settings=_SMALL_SETTINGS,
    check_settings=_SMALL_SETTINGS,
    streams=(1,),
    prompt_length=2,
    reply_length=4,
    tokens_per_step=2,
    profiled_steps=1,
    prefill_lengths=(4,),
    check_prompt_length=9,
    check_reply_length=4,
    sanitizer_prompt_length=2,
    sanitizer_reply_length=3,
    decode_sweep_tokens=(1,),
    prefill_sweep_tokens=(20,),
    attention_queries=(1,),
    sweep_bytes=1,
    max_candidates=2,
    contexts=(20,),
)
