"""A draft model as a Drafter actor runs it: its state is only a cache of the requests that it is sent."""

import pytest

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.request import Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.loading import load_standalone_drafter
from leadout.engine.spec.remote import DraftRequest
from leadout.policy.allocation import StopThresholds


def request_for(tokens, size=4, request="a", thresholds=None):
    return DraftRequest(request, list(tokens), Sampling(0.7, 0, 1.0, 3), "", size, thresholds)


@pytest.fixture(scope="module")
def model(target, drafter):
    speculative = SpeculativeSettings(model=drafter)
    settings = EngineSettings(
        target,
        max_model_len=128,
        max_num_seqs=2,
        max_num_batched_tokens=16,
        kv_cache_memory_bytes=8 * 16 * 2 * 2 * 2 * 10 * 2,  # eight pages
        speculative_config=speculative,
    )
    return load_standalone_drafter(ResolvedConfig.resolve(settings))


def afresh(model, tokens):
    (draft,) = model.propose([request_for(tokens, request="fresh")._replace(cache_salt=str(tokens))])
    model.release("fresh")
    return draft


def test_drafts_after_rejections_and_pauses_equal_those_of_a_fresh_start(model):
    tokens = [3, 1, 4, 1, 5]
    for accepted, unseen in (4, 1), (0, 1), (2, 1), (1, 20), (3, 1), (4, 2), (0, 0):
        (draft,) = model.propose([request_for(tokens)])
        assert draft == afresh(model, tokens)
        tokens += [*draft.tokens[:accepted], *[9] * unseen]
    model.release("a")
    assert model.pages.pool.used == 0


def test_an_unsure_drafter_stops_early_and_later_in_company(model):
    thresholds = StopThresholds(
        probability_by_confidence=[0.5] * 10, to_join_a_pass=[0] + [0.1] * 5, to_run_a_pass=[0] + [0.35] * 5
    )

    def lengths(*all_thresholds):
        drafts = model.propose(
            [request_for([1, 2], 6, str(i), thresholds) for i, thresholds in enumerate(all_thresholds)]
        )
        for i in range(len(drafts)):
            model.release(str(i))
        return [len(draft.tokens) for draft in drafts]

    assert lengths(thresholds) == [2]
    assert lengths(thresholds, thresholds) == [3, 3]  # each holds with 0.25, and is worth 0.6 of a pass
    assert lengths(thresholds, None) == [4, 6]


def test_when_pages_run_out_the_least_recent_request_is_forgotten_and_rebuilt(model):
    first, second = [1] * 90, [2] * 90
    (before,) = model.propose([request_for(first)])
    assert len(model.propose([request_for(second, request="b")])[0].tokens) == 4
    assert model.propose([request_for(first)]) == [before]
    both = model.propose([request_for([*first, 0]), request_for([*second, 0], request="b")])
    assert sorted(len(draft.tokens) for draft in both) == [0, 4]
    model.release("a"), model.release("b")
    assert model.pages.pool.used == 0


def test_a_probe_prefills_only_the_tail_and_changes_no_later_draft(model):
    tokens = [*range(1, 100)]
    probe = request_for(tokens, size=1)._replace(start=60, end=99, skips_prefix=True)
    assert len(model.propose([probe])[0].tokens) == 1 and model.pages.pool.used == 3
    assert model.propose([request_for([*tokens, 5])]) == [afresh(model, [*tokens, 5])]
    model.release("a")
    assert model.pages.pool.used == 0


def test_a_block_is_no_larger_than_the_drafter_was_built_for(model):
    """In a rolling restart, a Target may have a larger `num_speculative_tokens`."""
    (draft,) = model.propose([request_for([1, 2], size=40)])
    assert len(draft.tokens) == 8
    model.release("a")
