"""Checks on `leadout train` that `leadout bench` cannot make.

    python -m benchmarks.training acceptance DRAFTER CACHE   # served, beside the figure from training
    python -m benchmarks.training memory                     # the peak, with ten times the data

CACHE is the file that `leadout train --cache` kept. It names the target, and holds the held-out prompts.
"""

import json
import random
import sqlite3
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from leadout.engine.config import EngineSettings, SpeculativeSettings, with_checkpoint_defaults
from leadout.engine.engine import Engine
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.block_sizes import BlockSizer
from leadout.policy.admission import Arrival
from leadout.training.feature_cache import Example, FeatureCache

BYPASSED_TOKENS = 16

RUN_AND_PRINT_PEAK_MEMORY = """
import resource, leadout.cli
try:
    leadout.cli.main()
finally:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def tokens_per_step(
    engine: Engine,
    examples: Sequence[Example],
    block_size: int,
    cache_salt: str | None = None,
    skip_tokens: int = 0,
    bypass_skipped: bool = False,
) -> float:
    """Generate the examples' replies, and return the mean tokens of the steps after the first `skip_tokens`.

    Without a `cache_salt` no request has a prefix hit. With `bypass_skipped` only the counted steps draft.
    """
    speculative = SpeculativeSettings("ngram", num_speculative_tokens=block_size)
    fixed_policy = EngineSettings("-", speculative_config=speculative).policy("fixed")
    step_lengths = []
    for example in examples:
        prompt = example.tokens[: example.prompt_length]
        reply = example.tokens[example.prompt_length :]
        request = Request(prompt, len(reply), example.sampling, cache_salt=cache_salt or uuid.uuid4().hex)
        decision = fixed_policy.decide(Arrival(1, len(prompt), len(reply), block_size, None))
        engine.add(request.with_decision(decision))
        generated: list[int] = []
        while engine.scheduler.depth:
            is_counted = len(generated) > skip_tokens
            bypass = bypass_skipped and not is_counted
            with patch.object(BlockSizer, "_ask_drafter") if bypass else nullcontext():
                outputs = engine.step()
            for output in outputs.values():
                generated += output.tokens
                if is_counted:
                    step_lengths.append(len(output.tokens))
        assert generated == reply, "the text has changed"
    return sum(step_lengths) / len(step_lengths)


def print_acceptance(drafter: str, cache_path: Path, block_size: int | None) -> None:
    header = json.loads(sqlite3.connect(cache_path).execute("SELECT facts FROM about").fetchone()[0])
    fields: dict[str, Any] = {"model": drafter, "placement": "inline"}
    if block_size:
        fields["num_speculative_tokens"] = block_size
    speculative = SpeculativeSettings(**with_checkpoint_defaults(fields))
    settings = EngineSettings(header["source"]["model"][0], speculative_config=speculative)
    resolved = ResolvedConfig.resolve(settings)
    engine = Engine.load(resolved)
    cache = FeatureCache(cache_path, header["source"], header["taps"], resolved.target.config.hidden_size)
    examples = [cache[example_id] for example_id in cache.example_ids(held_out=True)]

    def print_case(name: str, **options: Any) -> None:
        print(
            f"{tokens_per_step(engine, examples, settings.largest_block, **options):.2f}  {name}", flush=True
        )

    print(f"Tokens a step at block size {settings.largest_block}, on {len(examples)} held-out prompts")
    print_case("with no prefix hit")
    print_case("after a prefix hit", cache_salt="shared")
    print_case(f"from token {BYPASSED_TOKENS} on", cache_salt="shared", skip_tokens=BYPASSED_TOKENS)
    print_case(
        f"from token {BYPASSED_TOKENS} on, after bypass until then",
        cache_salt="shared",
        skip_tokens=BYPASSED_TOKENS,
        bypass_skipped=True,
    )


def print_peak_memory() -> None:
    """Train for a target that is tiny but wide, so that hidden states kept in RAM would show."""
    from tests.tiny import random_llama, save

    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = save(random_llama(hidden_size=288, num_hidden_layers=6), folder / "target")
        prompts = folder / "prompts.jsonl"
        for count in 200, 2000:
            texts = ("".join(rng.choices("abcdefgh ", k=100)) for _ in range(count))
            lines = (json.dumps({"prompt": text, "max_tokens": 16, "ignore_eos": True}) for text in texts)
            prompts.write_text("\n".join(lines))
            flags = [f"--model={model}", f"--prompts={prompts}", f"--out={folder / str(count)}"]
            command = [sys.executable, "-c", RUN_AND_PRINT_PEAK_MEMORY, "train", *flags, "--max-minutes=1.5"]
            output = subprocess.run(
                command, stdout=subprocess.PIPE, text=True, check=True
            ).stdout.splitlines()
            dataset_line = next(line for line in output if "to learn from" in line)
            _, dataset_summary = dataset_line.split(maxsplit=1)  # after the time
            print(f"{dataset_summary} Peak memory {int(output[-1]) / 1e3:.0f} MB.", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["acceptance", drafter, cache]:
            print_acceptance(drafter, Path(cache), None)
        case ["acceptance", drafter, cache, size]:
            print_acceptance(drafter, Path(cache), int(size))
        case ["memory"]:
            print_peak_memory()
        case _:
            sys.exit(__doc__)
