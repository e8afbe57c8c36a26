"""Workloads: named sets of requests, built in or from the user's file."""

import random
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from leadout.errors import LeadoutError
from leadout.prompt_file import Body, chat_body, read_prompts


@dataclass(frozen=True)
class Workload:
    """A named set of request bodies to measure with."""

    name: str
    bodies: list[Body]
    min_requests: int = 1  # in a measurement, unless --requests says otherwise

    def take(self, count: int, repeat: int) -> list[Body]:
        """The `count` bodies for a repeat. Each goes on from the last, so that a run sees more prompts."""
        return [self.bodies[(repeat * count + i) % len(self.bodies)] for i in range(count)]


def built_in(name: str) -> Workload:
    """One kind of prompt from prompts.toml, or "mix", which takes the kinds in turn."""
    kinds = tomllib.loads(files("leadout.tools.bench").joinpath("prompts.toml").read_text(encoding="utf-8"))
    kinds["mix"] = [prompt for one_of_each in zip(*kinds.values(), strict=True) for prompt in one_of_each]
    if name not in kinds:
        raise LeadoutError(f"--workload: no workload is called {name!r}; choose from {', '.join(kinds)}")
    return Workload(name, [chat_body(prompt) for prompt in kinds[name]])


def from_file(path: Path, sample: int | None, seed: int) -> list[Workload]:
    """One workload for each category in the file, of at most `sample` prompts."""
    categories: dict[str, list[Body]] = defaultdict(list)
    for category, body in read_prompts(path):
        categories[category or path.name].append(body)
    workloads = []
    for name, bodies in categories.items():
        if sample is not None and sample < len(bodies):
            bodies = random.Random(seed).sample(bodies, sample)
        workloads.append(Workload(name, bodies, min_requests=len(bodies)))
    return workloads
