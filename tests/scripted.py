"""A drafter that is right exactly where a test wants it to be."""

from dataclasses import replace
from unittest.mock import patch

from leadout import LLM
from leadout.engine import engine
from leadout.engine.spec.remote import Draft, RemoteProposer
from leadout.policy.costs import CostCurve


class Scripted:
    """A `DraftClient` that drafts `tokens`, prompt included, except at the positions in `wrong`."""

    costs = CostCurve.free()

    def __init__(self):
        self.tokens = [1]
        self.wrong = ()
        self.held = set()
        self.asked = 0

    def propose(self, requests):
        self.held |= {request.request_id for request in requests}
        self.asked += len(requests)
        drafts = []
        for request in requests:
            positions = range(len(request.tokens), len(request.tokens) + request.block_size)
            drafts.append(Draft([self._token_at(position) for position in positions], [0.5] * len(positions)))
        return drafts

    def release(self, request_id):
        self.held.discard(request_id)

    def _token_at(self, position):
        if position not in self.wrong:
            return self.tokens[position % len(self.tokens)]
        repeats_the_last = position < len(self.tokens) and position % 2
        return self.tokens[position - 1 if repeats_the_last else 0]


def scripted(folder, **settings):
    """An `LLM` whose drafter is a `Scripted`."""
    with patch.object(
        engine, "load_proposer", lambda _, target, batch, client: RemoteProposer(Scripted(), batch, 0)
    ):
        return LLM(folder, speculative_config={"method": "ngram"}, policy="fixed", **settings)


def script_of(llm):
    """The `Scripted` of such an `LLM`."""
    return llm._engine.speculator.drafter.client


def gist(reply):
    """All that must not depend on speculation."""
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    fields = "token_ids", "text", "reasoning", "finish_reason", "logprobs", "prompt_logprobs"
    return [calls, *(getattr(reply, name) for name in fields)]


def at_every_block_size(llm, answer, prompt, params, wrong=(), beyond=()):
    """Check that all agree, and return the replies. `beyond` is what the drafter proposes after the end."""
    (plain,) = answer([prompt], replace(params, block_size=0), progress=False)
    drafter = script_of(llm)
    drafter.tokens = [*plain.prompt_token_ids, *plain.token_ids, *beyond]
    drafter.wrong = {len(plain.prompt_token_ids) + at for at in wrong}
    replies = answer([prompt] * 8, [replace(params, block_size=size) for size in range(1, 9)], progress=False)
    for reply in replies:
        assert gist(reply) == gist(plain)
        assert len(reply.token_ids) in (0, 1 + reply.speculation.steps + reply.speculation.accepted)
    assert plain.speculation.drafted == llm._engine.pool.used == len(drafter.held) == 0
    return plain, *replies
