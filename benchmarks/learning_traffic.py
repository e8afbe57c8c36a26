"""Endless streams of different requests, for a server that learns."""

import ast
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from benchmarks.traffic import KINDS as TEMPLATES
from benchmarks.traffic import expand
from leadout.prompt_file import Body

KINDS = (*TEMPLATES, "docstrings")

_MIN_FUNCTION_CHARACTERS = 120
_MAX_FUNCTION_CHARACTERS = 320


def requests_of(kind: str) -> Iterator[Body]:
    """Yield chat requests of one kind, each with a seed. No prompt comes twice."""
    if kind == "docstrings":
        system = "Say in a few sentences what this Python function does."
        prompts = _library_functions()
        options = {"temperature": 0.7, "max_tokens": 64}
    else:
        system, template = TEMPLATES[kind]
        prompts = _expansions(template)
        options = {"temperature": 0, "max_tokens": 96}
    seen = set()
    for seed, prompt in enumerate(prompts):
        if prompt not in seen:
            seen.add(prompt)
            messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
            yield {"messages": messages, "seed": seed, **options}


def _expansions(template: str) -> Iterator[str]:
    rng = random.Random(template)
    while True:
        yield expand(template, rng)


def _library_functions() -> Iterator[str]:
    """The short functions of Python's standard library, without their docstrings, in a random order."""
    functions = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                if ast.get_docstring(node):
                    node.body = node.body[1:] or [ast.Pass()]
                functions.append(ast.unparse(node))
    random.Random(0).shuffle(functions)
    return (text for text in functions if _MIN_FUNCTION_CHARACTERS <= len(text) <= _MAX_FUNCTION_CHARACTERS)
