"""A reply that another engine takes up, as after a failover."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout import SamplingParams
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.resolved_config import ResolvedConfig
from leadout.policy.admission import Decision


@pytest.fixture(scope="module")
def resolved(target, drafter):
    speculative = SpeculativeSettings(model=drafter)
    return ResolvedConfig.resolve(
        EngineSettings(
            target, enable_prefix_caching=False, max_num_batched_tokens=16, speculative_config=speculative
        )
    )


@pytest.fixture(scope="module")
def engine(resolved):
    return Engine.load(resolved)


def run(engine, request):
    engine.add(request)
    tokens = []
    while engine.scheduler.depth:
        tokens += (token for step in engine.step().values() for token in step.tokens)
    return tokens


@settings(max_examples=25)
@given(seed=st.integers(0, 99), cut=st.integers(0, 39), block_size=st.integers(0, 8), revisable=st.booleans())
def test_it_goes_on_from_any_token_with_the_same_text(resolved, engine, seed, cut, block_size, revisable):
    request = resolved.limits.build_request(
        [seed, 7, 9], SamplingParams(seed=seed, max_tokens=40, ignore_eos=True)
    )
    whole = run(engine, request)
    decision = Decision(block_size, "", revisable=revisable)
    assert run(engine, replace(request, resumed=whole[:cut], decision=decision)) == whole[cut:]
    assert engine.pool.used == 0
