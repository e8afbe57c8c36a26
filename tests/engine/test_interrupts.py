"""Ctrl-C, wherever in a step it lands, leaves `LLM` usable and its pages free."""

from operator import attrgetter
from unittest.mock import patch

import pytest

from leadout import LLM, SamplingParams

PARAMS = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, block_size=2)
PROMPTS = [[1] * 20, [2] * 20, [3] * 20]


@pytest.fixture(scope="module")
def llm(target, drafter):
    return LLM(target, speculative_config={"model": drafter}, max_num_seqs=2)


@pytest.mark.parametrize(
    "place",
    [
        "pool.reserve",
        "grammars.start",
        "speculator.drafter.submit",
        "target.launch",
        "scheduler.note_launched",
        "scheduler.commit",
        "speculator.learn",
        "speculator.release",
        "_report",
    ],
)
@pytest.mark.parametrize("call", [1, 2, 3])
def test_after_an_interrupt(llm, place, call):
    expected = [reply.token_ids for reply in llm.generate(PROMPTS, PARAMS, progress=False)]
    owner_path, _, name = f"_engine.{place}".rpartition(".")
    owner = attrgetter(owner_path)(llm)
    method = getattr(owner, name)
    calls = []

    def interrupted(*args, **kwargs):
        calls.append(args)
        if len(calls) == call:
            raise KeyboardInterrupt
        return method(*args, **kwargs)

    with patch.object(owner, name, interrupted), pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, PARAMS, progress=False)
    engine = llm._engine
    assert engine.scheduler.depth == engine.pool.used == engine.speculator.drafter.pages.pool.used == 0
    assert sorted(engine.scheduler._free_rows) == [0, 1]
    assert [reply.token_ids for reply in llm.generate(PROMPTS, PARAMS, progress=False)] == expected
