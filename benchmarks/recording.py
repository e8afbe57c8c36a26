"""Records the default pair's replies, with the drafter's token and confidence at every position.

python -m benchmarks.recording    # rewrites benchmarks/recordings/default_pair.json
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.request import Request
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.sampling_params import SamplingParams
from leadout.engine.sequence import Sequence as EngineSequence
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.run import Run
from leadout.kernels.step import InputFormat
from leadout.text.chat import chat_prompt
from leadout.tools.bench.workloads import built_in

PATH = Path(__file__).parent / "recordings" / "default_pair.json"
SETTINGS = EngineSettings(
    "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    speculative_config=SpeculativeSettings(model="HuggingFaceTB/SmolLM2-135M-Instruct"),
)
NUM_KINDS = 5  # of prompt, which the mix takes in turn
_NUM_PROMPTS = 20
_REPLY_TOKENS = 48


class Recorded(NamedTuple):
    """One reply, and what the drafter proposes at each of its positions if it is right until there."""

    prompt: list[int]
    reply: list[int]
    draft_tokens: list[int]
    confidences: list[float]


def load(temperature: int) -> list[Recorded]:
    """The recorded replies at temperature 0 or 1. Each one's seed is its index."""
    return [Recorded(*fields) for fields in json.loads(PATH.read_text())["replies"][str(temperature)]]


def record() -> dict[str, list[Recorded]]:
    """Run the default pair on the first prompts of the mix, and return the replies by temperature."""
    resolved = ResolvedConfig.resolve(SETTINGS)
    assert resolved.drafter is not None
    drafter = ModelRunner.load(resolved, resolved.drafter)
    engine = Engine.load(ResolvedConfig.resolve(EngineSettings(SETTINGS.model)))
    tokenizer = resolved.target.tokenizer()
    bodies = built_in("mix").bodies[:_NUM_PROMPTS]
    prompts = [chat_prompt(tokenizer, body["messages"]).tokens for body in bodies]

    def record_replies(temperature: float) -> list[Recorded]:
        requests = [
            resolved.limits.build_request(
                prompt, SamplingParams(temperature=temperature, seed=seed, max_tokens=_REPLY_TOKENS)
            )
            for seed, prompt in enumerate(prompts)
        ]
        replies: dict[str, list[int]] = {request.id: [] for request in requests}
        for request in requests:
            engine.add(request)
        while engine.scheduler.depth:
            for request_id, output in engine.step().items():
                replies[request_id] += output.tokens
        return [_teacher_forced(drafter, request, replies[request.id]) for request in requests]

    return {str(temperature): record_replies(temperature) for temperature in (0, 1)}


def _teacher_forced(drafter: ModelRunner, request: Request, reply: list[int]) -> Recorded:
    """Run the drafter over a whole reply in one pass, and sample after each of its tokens."""
    sequence = EngineSequence(replace(request, resumed=reply[:-1]))
    sequence.row = 0
    batch = InputBatch(drafter.stream, SETTINGS, drafter.max_model_len)
    batch.upload(sequence)
    drafter.pool.reserve(sequence.cache, len(sequence.tokens))
    run = Run.of_chunk(sequence, sequence.cache, 0, len(sequence.tokens), num_samples=len(reply))
    drafter.launch(batch, [run], InputFormat(drafter.loaded.vocab_size))
    tokens, confidences = drafter.stream.download(lambda: drafter.latest.output.samples[:2])()
    drafter.pool.free(sequence.cache)
    rounded = [round(confidence, 3) for confidence in confidences[: len(reply)].tolist()]
    return Recorded(request.prompt, reply, tokens[: len(reply)].tolist(), rounded)


if __name__ == "__main__":
    PATH.write_text(json.dumps({"replies": record()}, separators=(",", ":")) + "\n")
