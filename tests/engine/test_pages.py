"""The pools and the scheduler, against a model of what every page, state and log holds."""

import random
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.stand_ins import CPU, StandIn
from leadout.engine.config import EngineSettings, SpeculativeSettings
from leadout.engine.engine import Engine
from leadout.engine.kv_cache.pages import PagePool
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.kv_cache.spec import CacheLayout, CacheSize
from leadout.engine.request import Request, Sampling
from leadout.engine.spec.draft_model import DraftModelProposer
from leadout.engine.spec.remote import DraftRequest
from leadout.engine.spec.standalone import StandaloneDrafter
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.stream import Stream
from leadout.kernels.constants import PAGE_SIZE
from leadout.kernels.cpu.step import CpuStepKernels
from leadout.kernels.interface import DeltaShape, StateSlot
from leadout.kernels.step import ROW
from leadout.models.interface import KVShape
from leadout.policy.admission import Decision
from tests.late_stream import LateStream

ATTENTION = KVShape(1, 1)
RECURRENT = DeltaShape(1, 1, 1, 1, 2)
BLOCK = 4
SETTINGS = EngineSettings(
    "any", speculative_config=SpeculativeSettings(model="any", num_speculative_tokens=BLOCK), max_num_seqs=4
)


class NotingKernels(CpuStepKernels):
    """Notes the salt and the tokens of each sequence in the coming pass. A request's seed is its salt."""

    def prepare_inputs(self, state, runs, input_format, inputs):
        super().prepare_inputs(state, runs, input_format, inputs)
        rows = runs[:, ROW].tolist()
        self.texts = [[int(state.seeds[row]), *state.token_ids[row].tolist()] for row in rows]


@dataclass
class Historian(StandIn):
    """A model whose cache holds, in place of numbers, the salt and the tokens that those would depend on."""

    contents: dict = field(default_factory=dict)  # by layer, then by slot
    logs: dict = field(default_factory=dict)
    script: object = None  # gives the token at a position

    def token(self, seed, position):
        return self.script(position) if self.script else 1

    def forward(self, inputs, aux_layers=()):
        for shape, (batch, _) in zip(self.cache_shapes, inputs.cache, strict=True):
            starts = batch.starts.tolist()
            positions = batch.positions.tolist()
            runs = [
                (text, range(starts[index], starts[index + 1]), table)
                for index, (text, table) in enumerate(
                    zip(self.step.texts, batch.page_tables.tolist(), strict=False)
                )
                if starts[index] < starts[index + 1]
            ]
            contents = self.contents.setdefault(shape, {})
            if shape is RECURRENT:
                self._recur(contents, runs, positions)
            else:
                self._attend(contents, shape.window, runs, positions, batch.slots.tolist())
        return super().forward(inputs, aux_layers)

    def _attend(self, contents, window, runs, positions, slots):
        for text, tokens, _ in runs:
            for token in tokens:
                contents[slots[token]] = text[: positions[token] + 2]
        for text, tokens, table in runs:
            first = max(positions[tokens[0]] - window, 0) if window else 0
            for position in range(first, positions[tokens[-1]] + 1):
                slot = table[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
                assert contents[slot] == text[: position + 2]

    def _recur(self, states, runs, positions):
        entries = [StateSlot(*table) for _, _, table in runs]
        written = [slot for entry in entries for slot in (entry.slot, entry.snapshot) if slot >= 0]
        assert len(set(written)) == len(written)
        for (text, tokens, _), entry in zip(runs, entries, strict=True):
            assert entry.source == entry.slot or entry.source not in written
            start = positions[tokens[0]]
            state = states[entry.source] if entry.source >= 0 else text[:1]
            rows = self.logs.get(entry.slot, [])[: entry.replayed] + text[start + 1 : start + 1 + len(tokens)]
            assert state + rows == text[: start + 1 + len(tokens)]
            assert entry.replayed >= 0 and 0 <= len(rows) - entry.certain <= 2 * BLOCK + 2
            states[entry.slot] = state + rows[: entry.certain]
            self.logs[entry.slot] = rows[entry.certain :]
            if entry.snapshot >= 0:
                assert 1 <= entry.snapshot_after <= entry.certain
                states[entry.snapshot] = state + rows[: entry.snapshot_after]


@dataclass
class Cache:
    """The kinds of layer in a model, and the size of its cache."""

    shapes: list
    size: CacheSize
    token_budget: int = 128
    lookahead_pages: int = 0
    usual_size: CacheSize | None = None
    max_model_len: int = 192

    @property
    def settings(self):
        return replace(SETTINGS, max_num_batched_tokens=self.token_budget)

    def runner(self, stream, script=None):
        model = Historian(
            lambda tokens: 1.0,
            lambda seconds: None,
            float,
            max_model_len=self.max_model_len,
            cache_shapes=list(self.shapes),
            step=NotingKernels(),
            script=script,
        )
        layout = CacheLayout(self.settings, self.max_model_len)
        pool = layout.pool(list(self.shapes), self.size, self.usual_size, self.lookahead_pages)
        return replace(model.runner(self.settings, stream), pool=pool)

    def proposer(self, batch, script=None):
        return DraftModelProposer(self.runner(batch.stream, script), batch, self.token_budget)


class Chats:
    """An engine with no drafter, which gives each prompt the reply that a test chooses."""

    def __init__(self, cache):
        stream = Stream(CPU)
        self._text = []
        runner = cache.runner(stream, lambda position: (self._text + [0] * position)[position])
        self._engine = Engine(cache.settings, runner, InputBatch(stream, cache.settings, cache.max_model_len))

    def reused_of(self, prompt, reply=()):
        self._text = [*prompt, *reply, 0]
        self._engine.add(Request(list(prompt), len(reply) + 1, Sampling(0, 0, 1, 0)))
        outputs = []
        while self._engine.scheduler.depth:
            outputs += self._engine.step().values()
        return outputs[0].reused


def assert_idle(pool):
    allocators = [pool.allocator, *(part.allocator for part in getattr(pool, "layer_pools", {}).values())]
    assert pool.used == 0 and not any(allocator.ref_counts for allocator in allocators)


prompts = st.lists(st.sampled_from([[1] * 32, [2] * 16, [1] * 5]), min_size=1, max_size=4).map(
    lambda pieces: [token for piece in pieces for token in piece]
)
caches = st.builds(
    Cache,
    st.lists(
        st.sampled_from([ATTENTION, RECURRENT, *(KVShape(1, 1, size) for size in (1, 16, 23))]),
        min_size=1,
        unique=True,
    ),
    st.builds(CacheSize, st.integers(12, 40), st.integers(1, 4)),
    st.integers(4, 70),
    st.integers(0, 1),
)
requests = st.lists(st.tuples(prompts, st.integers(1, 40), st.integers(0, 1)), max_size=10)


@settings(max_examples=120)
@given(caches, requests, st.integers(0, 999), st.booleans())
def test_every_request_finishes_and_reads_its_own_history_whatever_is_rejected(cache, requests, seed, late):
    chance = random.Random(seed)
    stream = LateStream(seed) if late else Stream(CPU)
    batch = InputBatch(stream, cache.settings, cache.max_model_len)
    drafter = cache.proposer(batch, lambda position: chance.choice([1, 1, 1, 2]))
    engine = Engine(cache.settings, cache.runner(stream), batch, drafter)
    left = {}
    for index, (prompt, length, salt) in enumerate(requests):
        decision = Decision(chance.choice([0, 1, BLOCK, BLOCK]), "")
        engine.add(
            Request(prompt, length, Sampling(0, 0, 1, salt), frozenset(), str(salt), decision, str(index))
        )
        left[str(index)] = length
    while engine.scheduler.depth:
        for request_id, output in engine.step().items():
            left[request_id] -= len(output.tokens)
        assert engine.pool.used <= engine.pool.size
        if left and chance.random() < 0.03:
            cancelled = chance.choice(sorted(left))
            engine.remove(cancelled)
            del left[cancelled]
    assert not any(left.values())
    assert_idle(engine.pool)
    assert_idle(drafter.pages.pool)


@given(requests, st.integers(11, 14), st.integers(1, 50), st.none() | st.integers(1, 20))
def test_a_pass_keeps_to_the_budget_and_the_prefix_cache_to_its_usual_size(
    requests, pages, token_budget, usual
):
    cache = Cache([ATTENTION], CacheSize(pages, 4), token_budget, usual_size=usual and CacheSize(usual, 4))
    stream = Stream(CPU)
    engine = Engine(
        cache.settings, cache.runner(stream), InputBatch(stream, cache.settings, cache.max_model_len)
    )
    model = engine.target.loaded.model
    used = [0]
    model.spend = lambda seconds: used.append(engine.pool.used)
    for prompt, length, salt in requests:
        engine.add(Request(prompt, length, Sampling(0, 0, 1, salt), cache_salt=str(salt)))
    while engine.scheduler.depth:
        engine.step()
        held = {page for sequence in engine.scheduler.running for page in sequence.cache.full.pages}
        assert engine.pool.used == len(held)
    assert all(0 < tokens <= token_budget for _, _, tokens in model.passes)
    assert_idle(engine.pool)
    touched = {slot // PAGE_SIZE for slot in model.contents.get(ATTENTION, {})}
    assert len(touched) <= max(usual or pages, *used)


rounds = st.tuples(st.sets(st.integers(0, 5), min_size=1), st.integers(0, BLOCK + 1))


@settings(max_examples=120)
@given(caches, st.lists(prompts, min_size=6, max_size=6), st.lists(rounds, max_size=9))
def test_a_drafter_in_an_actor_drops_rejected_draft_tokens(cache, texts, rounds):
    """It has more requests than rows, too."""
    drafter = StandaloneDrafter(cache.proposer(InputBatch(Stream(CPU), cache.settings, cache.max_model_len)))
    for turn, (asking, right) in enumerate(rounds):
        messages = [
            DraftRequest(str(index), texts[index], Sampling(0, 0, 1, 0), "", BLOCK) for index in asking
        ]
        assert [1] * BLOCK in [draft.tokens for draft in drafter.propose(messages)]
        for index in asking:
            texts[index] = texts[index] + [1] * right + [1 + (turn + index) % 2]
    for index in range(6):
        drafter.release(str(index))
    assert_idle(drafter.pages.pool)


def test_the_least_recent_prefix_is_evicted_first_and_from_its_end():
    pool = PagePool(4, prefix_caching=True)

    def run(token, length):
        cache = SequenceCache([token] * length)
        pool.reuse(cache, length - 1)
        reused = cache.num_computed
        assert pool.reserve(cache, length)
        pool.commit(cache, length)
        pool.free(cache)
        return reused

    assert [run(1, 32), run(2, 32), run(3, 16)] == [0, 0, 0]
    assert [run(1, 33), run(2, 17)] == [16, 0]


def test_sliding_layers_hold_only_a_window_and_the_chunk_in_hand():
    layout = CacheLayout(SETTINGS, 100_000)
    pool = layout.pool([KVShape(1, 1, 64)], layout.min_size, None, 0)
    cache = SequenceCache([1] * 100_000)
    assert pool.reserve(cache, 100_000)
    for end in range(125, 100_001, 125):
        pool.prepare_pass(cache, end, 0)
        table = cache.windows[64]
        assert max(table.pages[table.first_held :]) < (64 + 125) / PAGE_SIZE + 5
        pool.commit(cache, end)
        assert len(pool.layer_pools[64].allocator.ref_counts) <= 64 / PAGE_SIZE + 1


@pytest.mark.parametrize("lookahead", [0, 1])
def test_snapshots_lie_where_later_requests_begin(lookahead):
    def hits(*turns):
        chats = Chats(Cache([ATTENTION, RECURRENT], CacheSize(100, 4), 48, lookahead, max_model_len=256))
        return [chats.reused_of(*turn) + lookahead * PAGE_SIZE for turn in turns][1:]

    system = [1] * 70
    question = [2] * 60
    reply = [3] * 40
    assert hits([system + reply[:20]], [system + reply[:20]]) == [64]
    assert hits([system, reply], [system + reply + question]) == [96]
    assert hits([[1] * 62 + [4] * 3, reply], [[1] * 62 + reply + question]) == [48]
    assert hits(*([system + [token] * 110] for token in (4, 5, 6)))[1] == 64
    assert hits([[1] * 160 + question[:20]], [[1] * 160 + reply])[0] >= 160 - 48


@pytest.mark.parametrize("shapes", [[ATTENTION], [KVShape(1, 1, 20)]])
def test_the_lookahead_must_match_beyond_what_is_reused(shapes):
    chats = Chats(Cache(shapes, CacheSize(20, 4), lookahead_pages=1))
    assert [chats.reused_of(prompt) for prompt in ([1] * 64, [1] * 64, [1] * 48 + [2] * 20)] == [0, 48, 32]


@pytest.mark.parametrize("lookahead", [0, 1])
def test_a_long_text_leaves_other_windows_cached(lookahead):
    chats = Chats(Cache([ATTENTION, KVShape(1, 1, 20)], CacheSize(200, 4), 32, lookahead, max_model_len=816))
    prompt = [1] * 70
    reply = [3] * 104
    long = [2] * 800
    chats.reused_of(prompt, reply)
    chats.reused_of(long)
    hits = [
        chats.reused_of(text) + lookahead * PAGE_SIZE for text in (prompt, [*prompt, *reply, 4], [*long, 4])
    ]
    assert hits == [64, 160, 800]
