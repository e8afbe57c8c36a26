"""The drafter's end of drafting ahead: what a Drafter actor runs on a GPU of its own."""

from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import replace

import numpy as np

from leadout.engine.config import EngineSettings
from leadout.engine.spec.ahead.branches import BranchPool
from leadout.engine.spec.ahead.messages import AheadRequest, Block, DraftRound
from leadout.engine.spec.ahead.outcomes import Outcomes, likeliest_outcomes, row_budget
from leadout.engine.spec.ahead.passes import LaunchedPass, PassLauncher, PassPlan
from leadout.engine.spec.ahead.rounds import ActiveRound, Answer, Member
from leadout.engine.spec.ahead.trunks import Trunk, Trunks
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.weight_update import WeightUpdate

_MAX_BRANCHES = 256
_PREFILL_CHUNK = 256  # tokens in one pass. It is small, since any target's next round may wait for it.
_MAX_TAIL = 2  # tokens
_ACTIVE_S = 0.5  # a target that has sent a round this recently counts when the rows are shared out


def settings_with_branches(settings: EngineSettings) -> EngineSettings:
    """Enlarge a target's settings to those of its drafter, with rows for branches and two full targets."""
    num_rows = 2 * settings.max_num_seqs + _MAX_BRANCHES
    return replace(settings, max_num_seqs=num_rows, max_num_batched_tokens=max(num_rows, _PREFILL_CHUNK))


class AheadDrafter:
    """Drafts blocks for the likely outcomes of several targets' steps. One thread drives it, by `step`.

    It batches continuously. A round joins the very next pass, beside whatever other rounds are in progress,
    and each active target gets an equal share of the branches. Prompts are prefilled in small chunks, for
    the targets by turns.
    """

    def __init__(self, runner: ModelRunner, batch: InputBatch) -> None:
        """Time the model's passes. Both arguments must have been built for `settings_with_branches`."""
        num_trunk_rows = batch.num_rows - _MAX_BRANCHES
        self.costs = runner.measure_costs()
        self.runner = runner
        self.pool = runner.pool
        self._stream = batch.stream
        self._largest_block = batch.largest_block
        self._max_model_len = runner.max_model_len
        self._trunks = Trunks(runner, batch, num_trunk_rows)
        self._branches = BranchPool(runner, batch, range(num_trunk_rows, batch.num_rows))
        self._num_branch_pages = self.pool.used
        self._launcher = PassLauncher(runner, batch, self._trunks, self._branches, self.costs)

        self._rounds: list[ActiveRound] = []  # oldest first
        self._lagging: dict[Hashable, dict[Trunk, None]] = {}  # by target, whose turn comes in this order
        self._prefill_is_overdue = False  # the last pass left it out
        self._last_round_at: dict[Hashable, float] = {}  # by target
        self._last_steps: dict[Hashable, ActiveRound] = {}  # each target's latest round for a step
        self._pause_s = 0.0  # from a round's deadline to the arrival of the next, as it last was
        self._in_flight: deque[LaunchedPass] = deque()
        self._free_at = 0.0  # when the device should finish the passes in flight
        self._answers: list[Answer] = []

    @property
    def has_work(self) -> bool:
        return bool(self._rounds or self._lagging or self._in_flight or self._answers)

    @property
    def num_requests(self) -> int:
        return len(self._trunks.by_id)

    @property
    def pages_used(self) -> int:
        """The pages that the targets' requests hold."""
        return self.pool.used - self._num_branch_pages

    def longest_step(self) -> float:
        """Estimate the most seconds that one step could take."""
        tokens = _PREFILL_CHUNK + _MAX_BRANCHES + 2 * (1 + self._largest_block) * self._trunks.rows.size
        return 2 * self.costs.seconds(tokens, tokens * self._max_model_len)

    def add(self, target: Hashable, message: DraftRound) -> None:
        """Queue a target's round. Its requests hold only the tokens that are new since their last."""
        last_step = self._last_steps.get(target) if message.is_verifying and message.block_size else None
        members = [
            self._new_member(target, index, request, last_step)
            for index, request in enumerate(message.requests)
        ]
        if not message.block_size:
            for member in members:
                self._queue_prefill(member.trunk)
            return

        if message.is_verifying:  # so the target has picked from its earlier rounds, or gone without
            for earlier in list(self._rounds):
                if earlier.target == target and earlier.message.is_verifying:
                    self._close(earlier)
        now = self._stream.clock()
        self._last_round_at[target] = now
        block_size = min(message.block_size, self._largest_block)
        members = members[: self._trunks.rows.size]
        active = ActiveRound(target, message, members, now + message.seconds, block_size)
        self._rounds.append(active)
        if last_step:
            self._pause_s = now - last_step.deadline
        if message.is_verifying:
            self._last_steps[target] = active

    def release(self, target: Hashable, request_id: str) -> None:
        """Forget one request of a target."""
        self._trunks.release(target, request_id)

    def remove_target(self, target: Hashable) -> None:
        """Forget a target that has gone, with its rounds and its requests."""
        for active in list(self._rounds):
            if active.target == target:
                self._close(active)
        for trunk in list(self._trunks.by_id.values()):
            if trunk.target == target:
                self._trunks.release(target, trunk.request.id)
        self._last_round_at.pop(target, None)
        self._last_steps.pop(target, None)
        self._answers = [answer for answer in self._answers if answer.target != target]

    def update_weights(self, update: WeightUpdate) -> Iterator[None]:
        """Overwrite the drafter's weights, as in `Proposer`. All targets must have been removed."""
        self._trunks.pages.invalidate_prefixes()
        return update.overwrite_model(self.runner.loaded.model)

    def step(self) -> list[Answer]:
        """Launch a pass if there is work for one, collect the oldest, and return the answers to send."""
        plan = self._schedule()
        if not plan.is_empty:
            self._launch(plan)
        # A second pass in flight hides the host's time. But a round from another target would wait for both.
        has_branches = bool(plan.drafting or plan.starting)
        may_stay = 1 if has_branches and self._has_one_target and not self._stream.is_synchronous else 0
        if len(self._in_flight) > may_stay:
            self._collect()
        answers = self._answers
        self._answers = []
        return answers

    @property
    def _has_one_target(self) -> bool:
        return len(self._last_round_at) == 1

    def _new_member(
        self, target: Hashable, index: int, request: AheadRequest, last_step: ActiveRound | None
    ) -> Member:
        """Bring a request's trunk up to date, and find the tail of its block in the round before."""
        trunk = self._trunks.update(target, request)
        block = self._trunks.fit_block(trunk, request.block)
        tail = last_step.tail_after(trunk, request.block) if last_step else Block([], [])
        tail_size = len(self._trunks.fit_block(trunk, request.block + tail.tokens)) - len(block)
        tail = Block(tail.tokens[:tail_size], tail.confidences[:tail_size])
        confidences = request.confidences[: len(block)]
        return Member(index, trunk, len(trunk.tokens), trunk.newest[0], block, confidences, tail)

    def _schedule(self) -> PassPlan:
        """Plan a pass: every forked round, the rounds that can start, and some prefill."""
        now = self._stream.clock()
        self._last_round_at = {
            target: sent_at for target, sent_at in self._last_round_at.items() if now - sent_at < _ACTIVE_S
        }
        plan = PassPlan(drafting=[active for active in self._rounds if active.branches])
        budget = _PREFILL_CHUNK
        earliest_token_at = max(now, self._free_at) + 2 * self.costs.seconds(1)
        for active in [active for active in self._rounds if active.outcomes is None]:
            if active.wants_token(earliest_token_at):
                budget -= self._try_to_start(active, plan, budget)
            else:
                self._close(active)
        # A round's first pass is the most urgent. But with many targets, nearly every pass is one.
        self._prefill_is_overdue = bool(plan.starting and self._lagging) and not self._prefill_is_overdue
        if not self._prefill_is_overdue:
            self._schedule_prefill(plan, budget)
        return plan

    def _try_to_start(self, active: ActiveRound, plan: PassPlan, budget: int) -> int:
        """Add a round's trunks to a plan, and return how many of `budget` tokens they prefill.

        A trunk that lags by more is left out of the round, and prefilled in later passes. If its sequence is
        sitting out, the round waits for that.
        """
        planned = plan.starting_trunks
        has_rows = len(planned) + len(active.members) <= self._trunks.rows.size
        if not has_rows or any(member.trunk in planned for member in active.members):
            return 0
        num_claimed = sum(len(starting.outcomes.ranks) for starting in plan.starting if starting.outcomes)
        num_available = self._branches.num_free - num_claimed
        if self._branches.size and not num_available:
            return 0

        ready = []
        num_prefilled = 0
        is_prefilling = False
        for member in active.members:
            if not member.is_current or not self._trunks.reserve(member.trunk, member.draft_tokens):
                continue
            # One step's tokens are not counted, so that no running sequence is ever left out.
            lag = max(self._trunks.lag(member.trunk) - 1 - self._largest_block, 0)
            if num_prefilled + lag <= budget:
                ready.append(member)
                num_prefilled += lag
            else:
                self._queue_prefill(member.trunk)
                is_prefilling = True
        if is_prefilling and not active.message.is_verifying:
            return 0
        if not ready or not self._branches.size:
            self._close(active)
            return 0
        active.members = ready
        active.outcomes = self._choose_outcomes(active, num_available)
        plan.starting.append(active)
        return num_prefilled

    def _choose_outcomes(self, active: ActiveRound, num_available: int) -> Outcomes:
        """Choose a round's outcomes, within its target's equal share of the branches that a pass affords."""
        members = active.members
        if not active.message.is_verifying:  # each sequence needs one branch, from the drafter's first choice
            sequences = np.arange(min(len(members), num_available))
            return Outcomes(sequences, np.zeros_like(sequences), np.zeros_like(sequences))
        context = sum(member.num_tokens for member in members) // len(members)
        affordable = max(row_budget(self.costs, context, self._branches.size), len(members))
        share = max(affordable // max(len(self._last_round_at), 1), 1)
        return likeliest_outcomes([member.confidences for member in members], min(share, num_available))

    def _queue_prefill(self, trunk: Trunk) -> None:
        self._lagging.setdefault(trunk.target, {})[trunk] = None

    def _schedule_prefill(self, plan: PassPlan, budget: int) -> None:
        """Give `budget` tokens of prefill to the target whose turn it is, for its requests in order."""
        if not self._lagging:
            return
        planned = plan.starting_trunks
        target = next(iter(self._lagging))
        still_lagging: dict[Trunk, None] = {}
        for trunk in self._lagging.pop(target):
            if trunk in planned:  # it catches up in its round
                continue
            if not budget or len(planned) + len(plan.prefills) == self._trunks.rows.size:
                still_lagging[trunk] = None
            elif self._trunks.reserve(trunk, []) and self._trunks.lag(trunk):
                plan.prefills[trunk] = min(self._trunks.lag(trunk), budget)
                budget -= plan.prefills[trunk]
                if plan.prefills[trunk] < self._trunks.lag(trunk):
                    still_lagging[trunk] = None
        if still_lagging:
            self._lagging[target] = still_lagging

    def _launch(self, plan: PassPlan) -> None:
        """Launch a pass, and free the branches of each round for which it is the last."""
        starts_at = max(self._stream.clock(), self._free_at)
        launched = self._launcher.launch(plan)
        self._in_flight.append(launched)
        self._free_at = starts_at + launched.expected_s
        for active in plan.drafting:
            active.num_passes += 1
            active.num_launched += 1
        for active in plan.starting:
            if not active.message.is_verifying:
                active.num_launched = 1
        for active in plan.drafting + plan.starting:
            next_ready_at = self._free_at + launched.expected_s
            if active.num_in_time is None and not active.wants_token(next_ready_at):
                active.num_in_time = active.num_launched
            if active.num_in_time is not None and not self._has_time_for_tail(active, next_ready_at):
                self._free_branches(active)

    def _has_time_for_tail(self, active: ActiveRound, ready_at: float) -> bool:
        """Whether one more pass, which would end at `ready_at`, is likely to keep no round waiting."""
        assert active.num_in_time is not None
        has_room = active.num_launched < min(active.num_in_time + _MAX_TAIL, active.block_size)
        is_idle = self._has_one_target and len(self._rounds) == 1 and not self._lagging
        return has_room and is_idle and ready_at <= active.deadline + self._pause_s

    def _collect(self) -> None:
        """Wait for the oldest pass, and add its tokens to their rounds' blocks."""
        plan, _, wait = self._in_flight.popleft()
        tokens, confidences, *first_tokens = wait()
        self._free_at = self._stream.clock() + sum(launched.expected_s for launched in self._in_flight)
        for active, branches in _open_rounds(plan.drafting):
            active.append(tokens[branches], confidences[branches])
            self._answer(active)
        for active, branches in _open_rounds(plan.starting):
            active.start_blocks(*(column[branches] for column in first_tokens))
            self._answer(active)

    def _answer(self, active: ActiveRound) -> None:
        """Send a round's blocks as they stand, and close it if no more tokens are coming."""
        if active.branches is None and active.num_collected == active.num_launched:
            self._close(active)
        elif active.num_collected == active.num_in_time:
            self._send_final_answer(active)
        elif active.blocks.sizes.any() and not active.is_answered:
            self._answers.append(active.answer())

    def _close(self, active: ActiveRound) -> None:
        """End a round, with a final answer if it has had none."""
        self._free_branches(active)
        self._rounds.remove(active)
        active.is_closed = True
        self._send_final_answer(active)

    def _send_final_answer(self, active: ActiveRound) -> None:
        if not active.is_answered:
            active.is_answered = True
            self._answers.append(active.answer())

    def _free_branches(self, active: ActiveRound) -> None:
        if active.branches:
            self._branches.free(active.branches)
            active.branches = None


def _open_rounds(rounds: list[ActiveRound]) -> Iterator[tuple[ActiveRound, slice]]:
    """Yield each of a pass's rounds that is not closed, with its part of the results for their branches."""
    first = 0
    for active in rounds:
        assert active.outcomes is not None
        branches = slice(first, first + len(active.outcomes.ranks))
        first = branches.stop
        if not active.is_closed:
            yield active, branches
