import pytest

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.request import Sampling
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.spec.interface import Ask
from leadout.engine.spec.loading import load_model_drafter
from leadout.engine.spec.ngram import NgramDrafter
from leadout.policy.allocation import StopThresholds


def ask(tokens, size=4, request="a", patience=None):
    return Ask(request, list(tokens), Sampling(0.7, 0, 1.0, 3), "", size, patience)


@pytest.mark.parametrize(
    ("tokens", "guesses"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 8, 9, 2, 3, 7, 1, 2, 3], [8, 9, 2, 3]),  # the longest match beats the latest
        ([1, 2, 5, 1, 2, 6, 0, 1, 2], [6, 0, 1, 2]),  # and the latest beats the earliest
        ([7, 8, 7, 8], [7, 8, 7, 8]),
        ([200_000, 0xD800, 4, 200_000, 0xD800], [4, 200_000, 0xD800, 4]),
        ([1, 2, 3, 1], []),
        ([1], []),
    ],
)
def test_ngram_lookup(tokens, guesses):
    (draft,) = NgramDrafter(range(2, 4)).propose([ask(tokens)])
    assert list(draft.tokens) == guesses


def test_a_longer_match_is_more_confident():
    passage = list(range(10, 40))
    asks = [ask([*passage, 1, *passage[20 - length : 20]], request=str(length)) for length in (2, 20)]
    short, long = NgramDrafter(range(2, 4)).propose(asks)
    assert short.tokens == long.tokens
    assert (short.confidences[0], long.confidences[0]) == (2 / 4, 20 / 22)


@pytest.fixture(scope="module")
def model(target, drafter):
    speculative = SpeculativeSettings(model=drafter)
    settings = EngineSettings(
        target, max_model_len=128, max_num_seqs=1, max_num_batched_tokens=16, speculative_config=speculative
    )
    return load_model_drafter(ResolvedConfig.resolve(settings))


def afresh(model, tokens):
    (draft,) = model.propose([ask(tokens, request="fresh")._replace(salt=str(tokens))])
    model.release("fresh")
    return draft


@pytest.mark.parametrize("ahead", [False, True])
def test_guesses_after_rejections_and_pauses_equal_those_of_a_fresh_start(model, ahead):
    tokens = [3, 1, 4, 1, 5]
    for accepted, unseen in (4, 1), (0, 1), (2, 1), (1, 20), (3, 1), (4, 2), (0, 0):
        (draft,) = model.propose([ask(tokens)])
        assert draft == afresh(model, tokens)
        assert len([*model.draft_ahead(["a"] * ahead)]) == 5 * ahead
        tokens += [*draft.tokens[:accepted], *[9] * unseen]
    model.release("a")
    assert model.pool.used == 0


def test_a_block_drafted_ahead_needs_no_further_pass(model, monkeypatch):
    tokens = [2, 7, 1, 8]
    tokens_after = tokens + model.propose([ask(tokens, size=5, request="b")])[0].tokens
    expected = afresh(model, tokens_after)
    model.propose([ask(tokens)])
    assert len([*model.draft_ahead(["a"])]) == 5
    monkeypatch.setattr(model._runner, "draw", None)
    assert model.propose([ask(tokens_after)]) == [expected]
    model.release("a"), model.release("b")


def test_an_unsure_drafter_stops_early_and_later_in_company(model):
    patience = StopThresholds(odds_by_confidence=[0.5] * 10, joining=[0] + [0.1] * 5, alone=[0] + [0.35] * 5)

    def lengths(*patiences):
        drafts = model.propose([ask([1, 2], 6, str(i), each) for i, each in enumerate(patiences)])
        for i in range(len(drafts)):
            model.release(str(i))
        return [len(draft.tokens) for draft in drafts]

    assert lengths(patience) == [2]
    assert lengths(patience, patience) == [3, 3]  # each holds with 0.25, and is worth 0.6 of a pass
    assert lengths(patience, None) == [4, 6]


def test_when_pages_run_out_the_least_recent_request_is_forgotten_and_rebuilt(model):
    first, second = [1] * 90, [2] * 90
    (before,) = model.propose([ask(first)])
    assert len(model.propose([ask(second, request="b")])[0].tokens) == 4
    assert model.propose([ask(first)]) == [before]
    assert sorted(len(draft.tokens) for draft in model.propose([ask(first), ask(second, request="b")])) == [
        0,
        4,
    ]
    model.release("a"), model.release("b")
    assert model.pool.used == 0
