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
from unittest.mock import patch

from leadout.engine.config import EngineSettings, SpeculativeSettings, with_checkpoint_defaults
from leadout.engine.engine import Engine
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.policy.admission import Arrival
from leadout.training.cache import Example, FeatureCache

STRETCH = 16  # tokens


def tokens_per_step(
    engine: Engine, examples: Sequence[Example], size: int, salt: str, after: int = 0, bypass: bool = False
) -> float:
    """Over the steps that begin `after` so many tokens. With `bypass` the drafter is not asked until then."""
    steps = tokens = 0
    for example in examples:
        prompt, reply = example.tokens[: example.prompt_length], example.tokens[example.prompt_length :]
        speculative = SpeculativeSettings("ngram", num_speculative_tokens=size)
        policy = EngineSettings("-", speculative_config=speculative).policy("fixed")
        request = Request(prompt, len(reply), example.sampling, cache_salt=salt or uuid.uuid4().hex)
        engine.add(request.decided(policy.decide(Arrival(1, len(prompt), len(reply), size, None))))
        written: list[int] = []
        while engine.scheduler.depth:
            counts = len(written) > after
            with patch.object(engine.speculator, "_draft") if bypass and not counts else nullcontext():
                for step in engine.step().values():
                    written += step.tokens
                    steps, tokens = steps + counts, tokens + counts * len(step.tokens)
        assert written == reply, "the text has changed"
    return tokens / steps


def acceptance(drafter: str, path: Path, size: int | None) -> None:
    facts = json.loads(sqlite3.connect(path).execute("SELECT facts FROM about").fetchone()[0])
    given = {"model": drafter, "placement": "inline"} | ({"num_speculative_tokens": size} if size else {})
    settings = EngineSettings(
        facts["source"]["model"][0], speculative_config=SpeculativeSettings(**with_checkpoint_defaults(given))
    )
    engine, size = Engine.load(resolved := ResolvedConfig.resolve(settings)), settings.largest_block
    cache = FeatureCache(path, facts["source"], facts["taps"], resolved.target.config.hidden_size)
    examples = [cache[number] for number in cache.numbers(held_out=True)]
    print(f"Tokens a step at block size {size}, on {len(examples)} held-out prompts")
    for name, salt, after, bypass in [
        ("with no prefix hit", "", 0, False),
        ("after a prefix hit", "shared", 0, False),
        (f"from token {STRETCH} on", "shared", STRETCH, False),
        (f"from token {STRETCH} on, after bypass until then", "shared", STRETCH, True),
    ]:
        print(f"{tokens_per_step(engine, examples, size, salt, after, bypass):.2f}  {name}", flush=True)


def memory() -> None:
    """The target is tiny but wide, so that its features would show if they were held."""
    from tests.tiny import random_llama, save

    measured = (
        "import resource, leadout.cli as c\ntry: c.main()\nfinally: print(resource.getrusage(0).ru_maxrss)"
    )
    with tempfile.TemporaryDirectory() as name:
        folder, chance = Path(name), random.Random(0)
        model = save(random_llama(hidden_size=288, num_hidden_layers=6), folder / "target")
        for count in 200, 2000:
            texts = ("".join(chance.choices("abcdefgh ", k=100)) for _ in range(count))
            lines = (json.dumps({"prompt": text, "max_tokens": 16, "ignore_eos": True}) for text in texts)
            (prompts := folder / "prompts.jsonl").write_text("\n".join(lines))
            flags = {"model": model, "prompts": prompts, "out": folder / f"{count}", "max-minutes": 1.5}
            command = [sys.executable, "-c", measured, "train", *(f"--{k}={v}" for k, v in flags.items())]
            said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
            data = next(line for line in said if "to learn from" in line).split(maxsplit=1)[1]
            print(f"{data} Peak memory {int(said[-1]) / 1e3:.0f} MB.", flush=True)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["acceptance", drafter, cache, *size]:
            acceptance(drafter, Path(cache), int(size[0]) if size else None)
        case ["memory"]:
            memory()
        case _:
            sys.exit(__doc__)
