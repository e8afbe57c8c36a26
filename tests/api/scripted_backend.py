"""A backend whose replies a test dictates. Templates, tokenizing, parsing and the protocols stay real."""

import asyncio
import json
from contextlib import asynccontextmanager, nullcontext

from leadout.api.backend import Admitted, Outputs
from leadout.engine.request import EngineOutput
from leadout.policy.admission import Decision

DRAFT_TOKENS = 3  # in each step after the first
CACHED_TOKENS = 16


def thinking(text):
    """Reasoning, as Qwen3 writes it."""
    return f"<think>\n{text}\n</think>\n\n"


def calling(name, **arguments):
    """A tool call, as Qwen3 writes it."""
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


class ScriptedBackend:
    """A backend and monitor that answers with the next of `replies`, and with "Fine." once they run out."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.reset()

    def reset(self):
        self.replies = []
        self.requests = []
        self.block_sizes = []
        self.decision = Decision(DRAFT_TOKENS, "scripted")
        self.copied = False
        self.prefill_s = 0
        self.step_s = 0
        self.refusal = None  # raised in place of admission
        self.failure = None  # raised after two steps
        self.num_running = 0

    @property
    def prompts(self):
        return [
            self._tokenizer.decode(request.prompt, skip_special_tokens=False) for request in self.requests
        ]

    def require_room(self, client):
        pass

    def reserve(self, client):
        return nullcontext()

    async def generate(self, request, block_size, refusable):
        if self.refusal:
            raise self.refusal
        self.requests.append(request)
        self.block_sizes.append(block_size)
        text = self.replies.pop(0) if self.replies else "Fine."
        self.num_running += 1
        try:
            yield Admitted(self.decision, "scripted")
            await asyncio.sleep(self.prefill_s)
            for step, output in enumerate(self._outputs(request, text, block_size)):
                if self.failure and step == 2:
                    raise self.failure
                yield Outputs([output])
                await asyncio.sleep(self.step_s)
        finally:
            self.num_running -= 1

    def _outputs(self, request, text, block_size):
        tokens = [*self._tokenizer.encode(text, add_special_tokens=False), self._tokenizer.end_token]
        finish_reason = "stop" if len(tokens) <= request.max_tokens else "length"
        tokens = tokens[: request.max_tokens]
        drafted = DRAFT_TOKENS if block_size is None else block_size
        blocks = [tokens[:1]] + [
            tokens[start : start + drafted + 1] for start in range(1, len(tokens), drafted + 1)
        ]
        for step, block in enumerate(blocks):
            yield EngineOutput(
                tokens=block,
                drafted=drafted if step else 0,
                copied=self.copied,
                finish_reason=finish_reason if step == len(blocks) - 1 else None,
                reused=min(CACHED_TOKENS, len(request.prompt) - 1),
                predicted=bool(request.prediction),
            )

    async def healthy(self):
        return True

    async def status(self):
        load = {"running": self.num_running, "waiting": 0, "kv_pages_used": 0, "kv_pages": 1}
        target = load | {"speedup": 1.5, "block_size": 3.0, "acceptance": 0.75}
        speculation = {"method": "draft_model", "num_speculative_tokens": DRAFT_TOKENS}
        status = {"model": "tiny", "policy": "fixed", "speculation": speculation, "waiting": 0}
        return status | {
            "targets": [target],
            "drafters": [],
            "replicas": {"Target": {"running": 1, "starting": 1}},
        }

    async def gather_counts(self, counts):
        return [counts]


@asynccontextmanager
async def scripted_backend(resolved):
    backend = ScriptedBackend(resolved.target.tokenizer())
    yield backend, backend
