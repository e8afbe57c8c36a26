"""What rounding and quantization cost in perplexity, on the language reference that ships with Python.

python -m benchmarks.perplexity [MODEL] [--gguf FILE]...
"""

import argparse
import math
from pydoc_data.topics import topics
from statistics import fmean, stdev
from typing import Any

from leadout import LLM, SamplingParams
from leadout.engine.config import EngineSettings
from leadout.engine.resolved_config import ResolvedConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOPICS = ("assignment", "exceptions", "import", "naming", "objects", "try")
CHARACTERS_PER_TOPIC = 1500


def tokenize_texts(model: str) -> list[list[int]]:
    tokenizer = ResolvedConfig.resolve(EngineSettings(model)).target.tokenizer()
    return [tokenizer.encode(topics[name][:CHARACTERS_PER_TOPIC]) for name in TOPICS]


def token_losses(texts: list[list[int]], model: str, **settings: Any) -> list[float]:
    """The negative log-likelihood of every token of the texts but each one's first."""
    llm = LLM(model, **settings)
    completions = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), progress=False)
    return [
        -logprobs[token].logprob
        for completion in completions
        for token, logprobs in zip(completion.prompt_token_ids, completion.prompt_logprobs or (), strict=True)
        if logprobs
    ]


def describe_change(before: list[float], after: list[float]) -> str:
    """The change in perplexity, with its standard error, from the two losses of each token."""
    increases = [second - first for first, second in zip(before, after, strict=True)]
    standard_error = stdev(increases) / math.sqrt(len(increases))
    return f"{math.expm1(fmean(increases)):+.2%} ±{standard_error:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--gguf", action="append", default=[], help="a quantized file of the same model")
    options = parser.parse_args()

    texts = tokenize_texts(options.model)
    exact = token_losses(texts, options.model, cpu_activation_dtype="float32")
    print(f"exact: {math.exp(fmean(exact)):.3f}, over {len(exact)} tokens", flush=True)
    cases = {
        "bfloat16 activations": {"model": options.model, "cpu_activation_dtype": "bfloat16"},
        "int8": {"model": options.model, "quantization": "int8"},
        "int4": {"model": options.model, "quantization": "int4"},
    }
    for path in options.gguf:
        cases[path] = {"model": path}
    for name, settings in cases.items():
        losses = token_losses(texts, **settings)
        perplexity = math.exp(fmean(losses))
        print(f"{name}: {perplexity:.3f}, {describe_change(exact, losses)}", flush=True)


if __name__ == "__main__":
    main()
