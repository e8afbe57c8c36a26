"""What `quantization` costs in perplexity, on the language reference that ships with Python.

python -m benchmarks.perplexity [MODEL]
"""

import math
import sys
from pydoc_data.topics import topics
from statistics import fmean, stdev

from leadout import LLM, SamplingParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOPICS = ("assignment", "exceptions", "import", "naming", "objects", "try")
CHARACTERS_PER_TOPIC = 1500


def token_losses(model: str, quantization: str | None) -> list[float]:
    """The negative log-likelihood of every token of the texts but each one's first."""
    llm = LLM(model, quantization=quantization)
    texts = [topics[name][:CHARACTERS_PER_TOPIC] for name in TOPICS]
    completions = llm.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0), progress=False)
    return [
        -logprobs[token].logprob
        for completion in completions
        for token, logprobs in zip(completion.prompt_token_ids, completion.prompt_logprobs or (), strict=True)
        if logprobs
    ]


def main(model: str) -> None:
    exact = token_losses(model, None)
    print(f"exact: {math.exp(fmean(exact)):.3f}, over {len(exact)} tokens", flush=True)
    for quantization in "int8", "int4":
        quantized = token_losses(model, quantization)
        increases = [after - before for before, after in zip(exact, quantized, strict=True)]
        change = math.expm1(fmean(increases))
        standard_error = stdev(increases) / math.sqrt(len(increases))
        perplexity = math.exp(fmean(quantized))
        print(f"{quantization}: {perplexity:.3f}, {change:+.1%} ±{standard_error:.1%}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_MODEL)
