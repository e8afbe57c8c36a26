from functools import cache

import pytest

from leadout import LLM, SamplingParams
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.resolved_config import ResolvedConfig

PROMPT = tuple(range(40, 48))


class Models:
    """Engines for in-memory Targets, requests for them, and the replies that those must get."""

    def __init__(self, target, drafter):
        self._llm = LLM(target, max_model_len=128)
        self.expected_tokens = cache(self._expected_tokens)
        # Replicas that speculate differently give the same text, so any can take over from another.
        methods = [{"model": drafter}, {"method": "ngram"}, {"method": "ngram"}]
        self.replicas = [self._load(target, method) for method in methods]
        self.resolved = self.replicas[0][0]

    def request(self, seed=1, max_tokens=24, prompt=PROMPT):
        return self.resolved.limits.build_request(prompt, self._params(seed, max_tokens))

    def expected(self, request):
        """The reply of an undisturbed engine with no drafter."""
        return self.expected_tokens(request.sampling.seed, request.max_tokens, tuple(request.prompt))

    def _expected_tokens(self, seed, max_tokens, prompt):
        (reply,) = self._llm.generate([list(prompt)], self._params(seed, max_tokens), progress=False)
        return list(reply.token_ids)

    def _params(self, seed, max_tokens):
        return SamplingParams(seed=seed, max_tokens=max_tokens, ignore_eos=True)

    def _load(self, target, method):
        speculative = SpeculativeSettings(num_speculative_tokens=3, **method)
        settings = EngineSettings(target, max_model_len=128, max_num_seqs=2, speculative_config=speculative)
        resolved = ResolvedConfig.resolve(settings.for_device("cpu"))
        return resolved, Engine.load(resolved)


@pytest.fixture(scope="session")
def models(target, drafter):
    return Models(target, drafter)
