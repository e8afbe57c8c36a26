"""A `leadout serve` with a tiny model, whose steps can be made to last as long as a GPU's."""

import string
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests.serving import Server, eventually, serving, with_faults
from tests.tiny import TEMPLATE, random_llama, save

CONTEXT = 16_384
_PROCESS_TITLES = {"proxy": "ProxyActor", "Router": "leadout:Router", "Target": "leadout:Target"}


@contextmanager
def tiny_server(num_targets: int = 1, **args: Any) -> Iterator[Server]:
    """Serve a model with a token for each printable character. Every step sleeps 20 ms, as if on a GPU."""
    vocabulary = {text: token for token, text in enumerate(["<end>", *string.printable])}
    characters = Tokenizer(models.BPE(vocabulary, []))
    characters.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=characters, eos_token="<end>", chat_template=TEMPLATE
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = random_llama(vocab_size=len(vocabulary), max_position_embeddings=CONTEXT)
        args["model"] = save(model, folder / "model", tokenizer)
        with serving(folder, args, env=with_faults(folder), Target={"num_replicas": num_targets}) as server:
            yield server


@contextmanager
def full_speed(server: Server) -> Iterator[None]:
    """Leave out the steps' sleep, so that the engine competes with the Router for the cores."""
    marker = server.log.with_name("full-speed")
    marker.touch()
    try:
        yield
    finally:
        marker.unlink()


def process(server: Server, name: str) -> psutil.Process:
    """The server's "proxy", its "Router" or its first "Target"."""
    return server.named(_PROCESS_TITLES[name])[0]


def megabytes(server: Server) -> dict[str, int]:
    """The resident memory of the proxy, the Router and the first Target."""
    return {name: process(server, name).memory_info().rss >> 20 for name in _PROCESS_TITLES}


def describe_growth(before: dict[str, int], after: dict[str, int]) -> str:
    return ", ".join(f"{name} {after[name] - before[name]:+d} MB" for name in before)


def cpu_seconds(server: Server, name: str) -> float:
    times = process(server, name).cpu_times()
    return times.user + times.system


def seconds_until_idle(server: Server) -> float:
    started_at = time.perf_counter()
    eventually(server.idle)
    return time.perf_counter() - started_at
