"""What `quantization` costs in perplexity, on the language reference that ships with Python.

python -m benchmarks.perplexity [MODEL]
"""

import math
import sys
from pydoc_data.topics import topics
from statistics import fmean, stdev

from leadout import LLM, SamplingParams

TOPICS, CHARACTERS = ("assignment", "exceptions", "import", "naming", "objects", "try"), 1500


def surprises(model: str, quantization: str | None) -> list[float]:
    llm, params = LLM(model, quantization=quantization), SamplingParams(max_tokens=1, prompt_logprobs=0)
    replies = llm.generate([topics[name][:CHARACTERS] for name in TOPICS], params, progress=False)
    return [
        -scores[token].logprob
        for reply in replies
        for token, scores in zip(reply.prompt_token_ids, reply.prompt_logprobs or (), strict=True)
        if scores
    ]


if __name__ == "__main__":
    model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    exact = surprises(model, None)
    print(f"exact: {math.exp(fmean(exact)):.3f}, over {len(exact)} tokens", flush=True)
    for quantization in "int8", "int4":
        rounded = surprises(model, quantization)
        more = [after - before for before, after in zip(exact, rounded, strict=True)]
        change, error = math.expm1(fmean(more)), stdev(more) / math.sqrt(len(more))
        print(f"{quantization}: {math.exp(fmean(rounded)):.3f}, {change:+.1%} ±{error:.1%}", flush=True)
