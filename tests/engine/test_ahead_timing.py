"""Who waits for a drafter that works ahead, and who gets its time, on a simulated clock."""

from itertools import count, pairwise

import numpy as np
import pytest

from benchmarks.recorded_pair import VERIFY_S, Clock, Recording, ahead_drafter, target_engine
from leadout.engine.kv_cache.sequence_cache import SequenceCache
from leadout.engine.request import Request, Sampling
from leadout.engine.spec.ahead.messages import AheadRequest, Blocks, DraftRound
from leadout.engine.spec.ahead.outcomes import likeliest_outcomes, row_budget
from leadout.engine.spec.ahead.tickets import SentRound, Ticket
from leadout.engine.spec.remote import COOL_DOWN_S
from leadout.kernels.constants import PAGE_SIZE
from leadout.policy.admission import Decision
from leadout.policy.costs import CostCurve
from tests.ahead import LocalClient

AUTO = Decision(4, "", revisable=True)
FIXED = Decision(3, "")
BYPASS = Decision(0, "")
GREEDY = Sampling(0, 0, 1, 0)
SALTS = map(str, count())


class ManualClock(Clock):
    """Time passes only when somebody sleeps."""

    time = 0.0

    def now(self):
        return self.time

    def sleep_until(self, moment):
        self.time = max(self.time, moment)


class SleepingClient(LocalClient):
    """Lets the whole of a timeout pass on the target's clock, if no answer comes."""

    def __init__(self, drafter, clock):
        super().__init__(drafter)
        self._clock = clock

    def receive(self, timeout_s):
        answers = super().receive(timeout_s)
        if not answers:
            self._clock.time += timeout_s
        return answers


@pytest.fixture(scope="module")
def recording():
    return Recording.load()


@pytest.fixture
def drafter(recording):
    return ahead_drafter(recording, ManualClock())


class Target:
    """An engine, with the time of each of its requests' outputs."""

    def __init__(self, recording, drafter):
        self.clock = ManualClock()
        self.client = SleepingClient(drafter, self.clock)
        self.engine = target_engine(recording, self.clock, self.client)
        self._recording = recording

    def serve(self, *decisions, freeze_after=None):
        """Return each request's outputs, as (seconds since the start, draft tokens)."""
        started_at = self.clock.now()
        outputs = {}
        for seed, decision in enumerate(decisions):
            prompt = self._recording.prompts[seed]
            request = Request(prompt, 40, Sampling(0, 0, 1, seed), cache_salt=next(SALTS), decision=decision)
            self.engine.add(request)
            outputs[request.id] = []
        steps = count()
        while self.engine.scheduler.depth:
            if next(steps) == freeze_after:
                self.client.is_frozen = True
            for request_id, output in self.engine.step().items():
                drafted = 0 if output.copied else output.drafted
                outputs[request_id].append((self.clock.now() - started_at, drafted))
        return list(outputs.values())


def gaps(outputs):
    return [later - earlier for (earlier, _), (later, _) in pairwise(outputs)]


def test_a_drafter_that_freezes_costs_auto_no_time_and_is_used_again_when_it_thaws(recording, drafter):
    target = Target(recording, drafter)
    (outputs,) = target.serve(AUTO, freeze_after=5)
    assert outputs[3][1] and not any(drafted for _, drafted in outputs[7:])
    assert max(gaps(outputs)) < 1.1 * VERIFY_S

    target.client.is_frozen = False
    (outputs,) = target.serve(AUTO)
    assert sum(drafted > 0 for _, drafted in outputs) > len(outputs) / 2


def test_a_long_prompts_steps_do_not_make_the_host_wait_as_long_afterwards(recording, drafter):
    target = Target(recording, drafter)
    for _ in range(10):
        target.engine.add(Request([1] * 1000, 1, GREEDY, cache_salt=next(SALTS), decision=BYPASS))
    while target.engine.scheduler.depth:
        target.engine.step()
    (outputs,) = target.serve(AUTO, freeze_after=0)
    assert max(gaps(outputs)) < 1.1 * VERIFY_S


def test_auto_verifies_no_draft_tokens_beside_a_long_prompts_chunks(recording, drafter):
    engine = Target(recording, drafter).engine
    request = Request(recording.prompts[0], 60, Sampling(0, 0, 1, 0), cache_salt=next(SALTS), decision=AUTO)
    engine.add(request)

    def draft_tokens_in(num_steps):
        outputs = [engine.step().get(request.id) for _ in range(num_steps)]
        return sum(output.drafted for output in outputs if output)

    assert draft_tokens_in(6) > 0
    for _ in range(10):
        engine.add(Request([1] * 1000, 1, GREEDY, cache_salt=next(SALTS), decision=BYPASS))
    draft_tokens_in(2)  # a step may be in flight
    assert draft_tokens_in(4) == 0
    assert request.id in engine.step()


def test_a_fixed_block_size_sits_out_until_the_timeout_and_holds_up_nobody(recording, drafter, caplog):
    target = Target(recording, drafter)
    fixed, bypass = target.serve(FIXED, BYPASS, freeze_after=4)
    assert [drafted for _, drafted in fixed[1:3]] == [3, 3]
    assert max(gaps(bypass)) < 1.1 * VERIFY_S
    (pause,) = [gap for gap in gaps(fixed) if gap > 5 * VERIFY_S]
    assert 1 < pause < 1.1 and caplog.text.count("The drafter is late") == 1

    # Nothing waits for it again for as long as it is silent.
    target.clock.time += 2 * COOL_DOWN_S
    (fixed,) = target.serve(FIXED)
    assert max(gaps(fixed)) < 1.1 * VERIFY_S

    target.client.is_frozen = False
    (fixed,) = target.serve(FIXED)
    assert {drafted for _, drafted in fixed[2:-2]} == {3}


def test_a_request_that_bypasses_is_never_sent(recording, drafter):
    target = Target(recording, drafter)
    target.serve(BYPASS)
    assert target.client.rounds == []


def test_the_demand_for_a_drafter_arises_while_there_is_none(recording, drafter):
    target = Target(recording, drafter)
    target.client.disconnect()
    target.engine.add(Request(recording.prompts[0], 40, GREEDY, decision=AUTO))
    for _ in range(20):
        target.engine.step()
    assert target.engine.speculator.sizer.demand == 1


def round_of(num_requests, prompt_length=5, block_size=4, **options):
    requests = [
        AheadRequest(next(SALTS), [1] * prompt_length, [2, 3], [0.6, 0.6], GREEDY, next(SALTS))
        for _ in range(num_requests)
    ]
    return DraftRound(0, requests, block_size, **options)


def final_answers(drafter):
    """The final answer to each target, in the order in which they come."""
    finals = {}
    while drafter.has_work:
        finals |= {target: blocks for target, blocks in drafter.step() if blocks.is_final}
    return finals


def test_targets_get_equal_shares_of_the_branches_however_many_requests_they_have(drafter):
    drafter.add("greedy", round_of(16))
    (alone,) = final_answers(drafter).values()
    drafter.add("greedy", round_of(16))
    drafter.add("modest", round_of(4))
    greedy, modest = final_answers(drafter).values()
    assert len(greedy.lengths) == len(modest.lengths) == pytest.approx(len(alone.lengths) / 2, rel=0.2)
    assert greedy.block_size == modest.block_size == 4


def test_a_round_joins_the_next_pass_whatever_other_targets_have_queued(drafter):
    drafter.add("long prompts", round_of(8, prompt_length=1000, block_size=0))
    drafter.add("early", round_of(2, block_size=8))
    drafter.step()
    drafter.add("late", round_of(2, block_size=2))
    drafter.add("sitting out", round_of(1, prompt_length=400, block_size=1, is_verifying=False))
    assert list(final_answers(drafter)) == ["late", "sitting out", "early"]


def test_a_prompt_is_prefilled_even_if_some_round_starts_in_every_pass(drafter):
    drafter.add("sitting out", round_of(1, prompt_length=1000, block_size=1, is_verifying=False))
    answered = set()
    for other_target in range(12):
        drafter.add(other_target, round_of(1, block_size=1))
        answered |= {answer.target for answer in drafter.step()}
    assert "sitting out" in answered


def test_a_block_is_cut_to_the_time_that_there_is_unless_its_size_is_fixed(drafter):
    sizes = []
    for options in {"seconds": 0.001}, {"seconds": 0.006}, {"seconds": 0.001, "min_block_size": 3}:
        drafter.add("target", round_of(1, **options))
        sizes.append(final_answers(drafter)["target"].block_size)
    assert sizes == [0, 2, 3]


def test_in_a_full_cache_a_round_that_has_waited_long_keeps_the_pages_of_its_own_pass(recording):
    clock = ManualClock()
    drafter = ahead_drafter(recording, clock)
    all_but_one = drafter.pool.size - drafter.pool.used - 1
    assert drafter.pool.reserve(SequenceCache([]), all_but_one * PAGE_SIZE)
    drafter.add("target", round_of(2))
    clock.time += 5
    (blocks,) = final_answers(drafter).values()
    assert set(blocks.request_indices.tolist()) == {0}


def test_branches_go_where_the_step_is_likely_to_end():
    sure, unsure = [0.99, 0.99], [0.1, 0.99]
    outcomes = likeliest_outcomes([sure, unsure], budget=3)
    assert list(zip(*outcomes, strict=True)) == [(0, 2, 0), (1, 0, 0), (1, 0, 1)]
    assert len(likeliest_outcomes([[float("nan")]], budget=3).ranks) == 3


def test_long_contexts_get_fewer_branches():
    costs = CostCurve([1, 512], [1e-3, 1e-3], per_kv_token=1e-9)
    assert [row_budget(costs, context, 256) for context in (100, 10_000, 1_000_000)] == [256, 31, 1]


def test_the_host_repeats_the_devices_pick_though_a_fuller_answer_has_come_since():
    def answer(*sizes):
        tokens = np.array([[1, 2, 3], [4, 5, 6]])
        return Blocks(
            0, np.array([0, 0]), np.array([2, 2]), np.array([8, 9]), np.array(sizes), tokens, tokens, False
        )

    sent = SentRound(is_verifying=True, pick_at=0, times_out_at=0)
    sent.note_answer(answer(3, 1))
    sent.picked_from = sent.blocks
    for late in answer(3, 3), answer(3, 2):
        sent.note_answer(late)
    ticket = Ticket(sent, request_index=0, length=1)
    assert ticket.find_block([7, 9], as_picked=True).tokens == [4]
    assert ticket.find_block([7, 9]).tokens == [4, 5, 6]
