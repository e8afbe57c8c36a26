"""Pools of sliding and recurrent layers, against a model of what every page, state and log holds."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.kv_cache.pages import Context
from leadout.engine.kv_cache.spec import FULL_ATTENTION, RECURRENT, CacheLayout, CacheSize, layer_kind
from leadout.engine.request import Request, Sampling
from leadout.engine.scheduler import Job, Scheduler
from leadout.engine.spec.draft_model import DraftModel
from leadout.engine.spec.interface import Ask
from leadout.engine.worker.input_batch import Drawn, Run
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.interface import DeltaShape, StateSlot
from leadout.models.interface import KVShape
from leadout.policy.costs import CostCurve

ATTENTION, DELTA, BLOCK, GREEDY = KVShape(1, 1), DeltaShape(1, 1, 1, 1, 2), 4, Sampling(0, 0, 1, 0)
SETTINGS = EngineSettings(
    "any", speculative_config=SpeculativeSettings(model="any", num_speculative_tokens=BLOCK), max_num_seqs=4
)


class LoadTable:
    """A runner whose stores hold, in place of numbers, the tokens that those would depend on."""

    model, max_length, vocabulary = None, 192, 10

    def __init__(self, shapes, room, most_tokens=128, margin=0):
        self.plan = CacheLayout(replace(SETTINGS, max_num_batched_tokens=most_tokens), self.max_length)
        self.pool, self.kinds = self.plan.pool(shapes, room, None, margin), {*map(layer_kind, shapes)}
        self.slots, self.logs, self.guessed = {kind: {} for kind in self.kinds}, {}, {}

    def measure_costs(self):
        return CostCurve([1], [1.0])

    def draw(self, runs):
        histories = {}
        for context, tokens, *_ in runs:
            earlier = [*context.tokens, *self.guessed.get(context, [])[len(context.tokens) :]]
            histories[context] = self.guessed[context] = [*earlier[: context.cached], *tokens]
        for kind in self.kinds:
            lay_out = self.pool.of_kind(kind).lay_out
            placed = {each: lay_out(each, range(each.cached, len(histories[each]))) for each in histories}
            self._recur(histories, placed) if kind == RECURRENT else self._attend(kind, histories, placed)
        return [Drawn([1] * run.draws, [1.0] * run.draws) for run in runs]

    def _attend(self, window, histories, placed):
        slots = self.slots[window]
        for context, history in histories.items():
            for position, slot in enumerate(placed[context][0], context.cached):
                slots[slot] = context.salt, history[: position + 1]
        for context, history in histories.items():
            for at in range(max(context.cached - window, 0) if window else 0, len(history)):
                slot = placed[context][1][at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE
                assert slots[slot] == (context.salt, history[: at + 1])

    def _recur(self, histories, placed):
        states, seats = (
            self.slots[RECURRENT],
            {each: StateSlot(*table) for each, (_, table) in placed.items()},
        )
        written = [slot for seat in seats.values() for slot in (seat.slot, seat.snapshot) if slot >= 0]
        assert len({*written}) == len(written)
        for context, seat in seats.items():
            assert seat.source == seat.slot or seat.source not in written
            state = states[seat.source] if seat.source >= 0 else [context.salt]
            rows = self.logs.get(seat.slot, [])[: seat.replayed] + histories[context][context.cached :]
            assert state + rows == [context.salt, *histories[context]]
            states[seat.slot], self.logs[seat.slot] = state + rows[: seat.certain], rows[seat.certain :]
            if seat.snapshot >= 0:
                assert 1 <= seat.snapshot_after <= seat.certain
                states[seat.snapshot] = state + rows[: seat.snapshot_after]

    def chat(self, prompt, reply=()):
        """Returns how much of the prompt it reused."""
        self.pool.reuse(context := Context([*prompt]))
        reused, reply = context.cached, [*reply]
        while context.cached < len(context.tokens):
            assert self.pool.reserve(context, len(context.tokens))
            chunk = context.tokens[context.cached :][: self.plan.settings.token_budget]
            self.draw([Run(context, chunk, 0, GREEDY)])
            if reply and context.cached + len(chunk) == len(context.tokens):
                context.tokens.append(reply.pop(0))
            self.pool.commit(context, context.cached + len(chunk))
        self.pool.free(context)
        return reused

    def assert_idle(self):
        pools = [self.pool.of_kind(kind) for kind in self.kinds | {FULL_ATTENTION}]
        assert self.pool.used == 0 and not any(each._shelf.holders for each in pools)


prompts = st.lists(st.sampled_from([[1] * 32, [2] * 16, [1] * 5]), min_size=1, max_size=4).map(
    lambda pieces: [token for piece in pieces for token in piece]
)
ledgers = st.builds(
    LoadTable,
    st.sets(st.sampled_from([ATTENTION, DELTA, *(KVShape(1, 1, size) for size in (1, 16, 23))]), min_size=1),
    st.builds(CacheSize, st.integers(12, 40), st.integers(1, 4)),
    st.integers(4, 70),
    st.integers(0, 1),
)


@settings(max_examples=120)
@given(ledgers, st.lists(st.tuples(prompts, st.integers(1, 40), st.sampled_from(["", "salt"])), max_size=10))
def test_every_request_finishes_and_reads_its_own_history_whatever_is_rejected(ledger, requests):
    pool, chance = ledger.pool, random.Random(0)
    scheduler = Scheduler(pool, 4, ledger.plan.settings.token_budget)
    scheduler.waiting.extend(Job(Request(*request, GREEDY, cache_salt=salt)) for *request, salt in requests)
    while scheduler.depth:
        chunks = scheduler.schedule()
        assert chunks and 0 < pool.used <= pool.size
        runs = []
        for job, size in chunks.items():
            context, length = job.context, len(job.context.tokens)
            guesses = min(BLOCK, job.left - 1, pool.room(context) - length) if job.decoding else 0
            assert guesses >= 0 and pool.reserve(context, length + guesses)
            tokens = context.tokens[context.cached :][:size] + chance.choices([1, 1, 1, 2], k=guesses)
            runs.append(Run(context, tokens, 0, GREEDY))
        ledger.draw(runs)
        for (job, size), run in zip(chunks.items(), runs, strict=True):
            accepted = [*run.tokens[size:], 2].index(2)
            job.context.tokens += [1] * (accepted + 1) * (size == job.uncached)
            pool.commit(job.context, job.context.cached + size + accepted)
            if not job.left:
                scheduler.remove(job)
    ledger.assert_idle()


rounds = st.tuples(st.sets(st.integers(0, 3), min_size=1), st.integers(0, 6), st.integers(0, BLOCK + 1))


@settings(max_examples=120)
@given(ledgers, st.lists(prompts, min_size=4, max_size=4), st.lists(rounds, max_size=9))
def test_a_drafter_drops_guesses_that_it_made_several_passes_ago(ledger, texts, rounds):
    model = DraftModel(ledger, ledger.plan.settings.token_budget)
    for turn, (asking, passes_ahead, right) in enumerate(rounds):
        drafts = model.propose([Ask(str(each), texts[each], GREEDY, "", BLOCK) for each in asking])
        assert [1] * BLOCK in [draft.tokens for draft in drafts]
        for _ in zip(range(passes_ahead), model.draft_ahead([*map(str, asking)]), strict=False):
            pass
        for each in asking:
            texts[each] = texts[each] + [1] * right + [1 + (turn + each) % 2]
    for each in range(4):
        model.release(str(each))
    ledger.assert_idle()


def test_sliding_layers_hold_only_a_window_and_the_chunk_in_hand():
    plan = CacheLayout(SETTINGS, 100_000)
    pool = plan.pool([KVShape(1, 1, 64)], plan.min_size, None, 0)
    context = Context([1] * 100_000)
    assert pool.reserve(context, 100_000)
    while (start := context.cached) < 100_000:
        _, table = pool.of_kind(64).lay_out(context, range(start, start + 125))
        assert max(table[-14:]) < (64 + 125) / PAGE_SIZE + 5
        pool.commit(context, start + 125)
        assert len(pool.of_kind(64)._shelf.holders) <= 64 / PAGE_SIZE + 1


@pytest.mark.parametrize("margin", [0, 1])
def test_snapshots_lie_where_later_requests_begin(margin):
    def hits(*chats):
        ledger = LoadTable([ATTENTION, DELTA], CacheSize(100, 4), 48, margin)
        return [ledger.chat(*each) + margin * PAGE_SIZE for each in chats][1:]

    system, question, reply = [1] * 70, [2] * 60, [3] * 40
    assert hits([system + reply[:20]], [system + reply[:20]]) == [64]
    assert hits([system, reply], [system + reply + question]) == [96]
    assert hits([[1] * 62 + [4] * 3, reply], [[1] * 62 + reply + question]) == [48]
    assert hits(*([system + [token] * 110] for token in (4, 5, 6)))[1] == 64
    assert hits([[1] * 160 + question[:20]], [[1] * 160 + reply])[0] >= 160 - 48


@pytest.mark.parametrize("shapes", [[ATTENTION], [KVShape(1, 1, 20)]])
def test_a_margin_must_match_beyond_what_is_reused(shapes):
    ledger = LoadTable(shapes, CacheSize(20, 4), margin=1)
    assert [ledger.chat(each) for each in ([1] * 64, [1] * 64, [1] * 48 + [2] * 20)] == [0, 48, 32]


@pytest.mark.parametrize("margin", [0, 1])
def test_a_long_text_leaves_other_windows_cached(margin):
    ledger = LoadTable([ATTENTION, KVShape(1, 1, 20)], CacheSize(200, 4), 32, margin)
    prompt, reply, long = [1] * 70, [3] * 104, [2] * 800
    ledger.chat(prompt, reply)
    ledger.chat(long)
    hits = [ledger.chat(each) + margin * PAGE_SIZE for each in (prompt, [*prompt, *reply, 4], [*long, 4])]
    assert hits == [64, 160, 800]
