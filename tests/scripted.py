"""A drafter that is right exactly where a test wants it to be."""

from dataclasses import replace

from leadout import LLM
from leadout.engine.spec.interface import Draft
from leadout.policy.costs import CostCurve


class Scripted:
    """It guesses `tokens`, which begin with the prompt, except at the positions in `wrong`."""

    costs = CostCurve.free()

    def __init__(self):
        self.tokens, self.wrong, self.held, self.asked = [1], (), set(), 0

    def propose(self, asks):
        self.held |= {ask.request_id for ask in asks}
        self.asked += len(asks)
        places = [range(len(ask.tokens), len(ask.tokens) + ask.block_size) for ask in asks]
        return [Draft([*map(self._guess, each)], [0.5] * len(each)) for each in places]

    def release(self, request_id):
        self.held.discard(request_id)

    def _guess(self, at):
        token = self.tokens[at % len(self.tokens)]
        return self.tokens[at - 1 if at < len(self.tokens) and at % 2 else 0] if at in self.wrong else token


def scripted(folder, **settings):
    llm = LLM(folder, speculative_config={"method": "ngram"}, policy="fixed", **settings)
    llm._engine.speculator.drafter = Scripted()
    return llm


def gist(reply):
    """All that must not depend on speculation."""
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    fields = "token_ids", "text", "reasoning", "finish_reason", "logprobs", "prompt_logprobs"
    return [calls, *(getattr(reply, name) for name in fields)]


def at_every_block_size(llm, answer, prompt, params, wrong=(), beyond=()):
    """Checks that all agree, and returns the replies. `beyond` is what the drafter guesses after the end."""
    (plain,) = answer([prompt], replace(params, block_size=0), progress=False)
    drafter = llm._engine.speculator.drafter
    drafter.tokens = [*plain.prompt_token_ids, *plain.token_ids, *beyond]
    drafter.wrong = {len(plain.prompt_token_ids) + at for at in wrong}
    replies = answer([prompt] * 8, [replace(params, block_size=size) for size in range(1, 9)], progress=False)
    for reply in replies:
        assert gist(reply) == gist(plain)
        assert len(reply.token_ids) in (0, 1 + reply.speculation.steps + reply.speculation.accepted)
    assert plain.speculation.drafted == llm._engine.pool.used == len(drafter.held) == 0
    return plain, *replies
