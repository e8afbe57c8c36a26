"""Decides what the Trainer does next: check a version's service, train a round, or make more examples."""

import random
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.drafter_design import grown_drafter_config
from leadout.engine.resolved_config import ResolvedConfig
from leadout.errors import StartupError
from leadout.learning import promotion
from leadout.learning.example_store import MAX_REPLIES_PER_PROMPT, Entry
from leadout.learning.journal import MAX_RECENT_BLOCKS
from leadout.learning.lineage import Lineage
from leadout.learning.repeats import MAX_PROMPT_TOKENS, NUM_STREAMS, Repeater
from leadout.loader.hub import Source
from leadout.policy.payoff import ServiceCounts
from leadout.training.design import DrafterDesign, fine_tuning_config
from leadout.training.evaluation import AcceptanceStats
from leadout.training.feature_cache import Example
from leadout.training.frozen_target import FrozenTarget
from leadout.training.loop import TrainingLoop
from leadout.training.memory import free_memory

NUM_HELD_OUT = 16  # the newest prompts. Each joins the training examples once so many newer ones have come.
MIN_PROMPTS = 2 * NUM_HELD_OUT

_STEPS_PER_ROUND = 100
_BATCH_SIZES = {"cpu": 4, "cuda": 16}
# Each new example pays for so many uses of some example. With more, a drafter memorises them.
_USES_PER_EXAMPLE = 16
_MAX_ROUNDS_IN_HAND = 20
_STALLED = 1.01  # of the present version's speed. A round that ends below this has gained nothing.
_DIVERGED = 0.6  # of the present version's accepted tokens. A candidate with fewer is given up.
_PROMPTS_FOR_TOKEN_COUNTS = 128
_REPEATER_RETRY_S = 600.0
# A version's service is checked early, for a large drop, and again later, for a small one.
_BLOCKS_AT_CHECKS = (promotion.MIN_GRADED_BLOCKS, MAX_RECENT_BLOCKS)


class _Fallback(NamedTuple):
    """A version that has been replaced, and the record against which its successors are checked."""

    number: int
    service: ServiceCounts
    held_out_rate: float  # of its first draft token, on the newest requests when it was replaced


class Learner:
    """Trains one candidate, round after round, and promotes it whenever it beats the present version.

    One thread drives it, by calling `work`.
    """

    def __init__(
        self, resolved: ResolvedConfig, lineage: Lineage, device: torch.device, wait: Callable[[], object]
    ) -> None:
        """Load nothing yet. `wait` returns once the Trainer may use the device."""
        self.activity = "waiting"
        self.step_seconds: Sequence[float] = ()  # one stream's, at each block size, as a Target has timed it
        self.last_verdict: str | None = None
        self._resolved = resolved
        self.lineage = lineage
        self._examples = lineage.examples
        self._device = device
        self._wait = wait
        self._rng = random.Random(0)
        self._batch_size = _BATCH_SIZES[device.type]
        self._loop: TrainingLoop | None = None
        self._repeater: Repeater | None = None
        self._load_repeater_at = 0.0
        self._repeated: deque[int] = deque(maxlen=1 << 14)  # the `first_id` of each prompt, each time
        self._fallback: _Fallback | None = None
        self._last_check = (0, 0)  # the version, and how many of `_BLOCKS_AT_CHECKS` it had reached
        self._uses_left = 0  # of examples, that new ones have paid for
        current = lineage.current()
        self._counted_id = min(current.newest_example if current else 0, self._examples.newest_id)

    def work(self) -> bool:
        """Do the most useful piece of work, and return False if there is none."""
        prompts = self._examples.by_prompt()
        if len(prompts) < MIN_PROMPTS or not self.step_seconds:
            self.unload()
            return False
        self._count_new_examples()
        if self._is_service_check_due():
            self._check_service()
        elif self._uses_left >= self._uses_per_round:
            self._train_round(last_prompt_id=prompts[-NUM_HELD_OUT - 1][0].first_id)
            self.lineage.journal.clear_fault("training")
        elif not self._repeat_prompts(prompts[:-NUM_HELD_OUT]):
            self._unload_repeater()
            self.activity = "waiting"
            return False
        return True

    def unload(self) -> None:
        """Drop the candidate and the copy of the target. The next round starts from the present version."""
        self._loop = None
        self._unload_repeater()
        self.activity = "waiting"

    def _unload_repeater(self) -> None:
        if self._repeater:
            self._repeater = None
            free_memory()

    @property
    def _uses_per_round(self) -> int:
        return _STEPS_PER_ROUND * self._batch_size

    def _count_new_examples(self) -> None:
        newest_id = self._examples.newest_id
        num_uses = self._uses_left + _USES_PER_EXAMPLE * (newest_id - self._counted_id)
        self._uses_left = min(num_uses, _MAX_ROUNDS_IN_HAND * self._uses_per_round)
        self._counted_id = newest_id

    def _train_round(self, last_prompt_id: int) -> None:
        """Run one learning-rate schedule on the prompts up to an id, and judge the result on later ones."""
        self.activity = "training"
        self._uses_left -= self._uses_per_round
        if self._device.type == "cuda":  # where the two together may not fit
            self._unload_repeater()
        loop = self._loaded_loop()
        recent = self._newest_examples(_PROMPTS_FOR_TOKEN_COUNTS)
        loop.drafter.target.count_tokens(example.tokens[example.prompt_length :] for example in recent)
        schedule = (step / _STEPS_PER_ROUND for step in range(_STEPS_PER_ROUND))
        for _ in loop.train(self._examples.sample(last_prompt_id, self._rng), schedule):
            pass

        # Otherwise a version that did badly during this round would become the standard for the next.
        if self._is_service_check_due():
            self._check_service()
        if self._loop is None:
            return
        unseen = [
            entries[0] for entries in self._examples.by_prompt() if entries[0].first_id > last_prompt_id
        ]
        held_out = list(self._examples.read(unseen[-NUM_HELD_OUT:]))
        if len(held_out) == NUM_HELD_OUT:
            self._judge_candidate(loop, held_out)

    def _judge_candidate(self, loop: TrainingLoop, held_out: list[Example]) -> None:
        self.activity = "evaluating"
        number = self.lineage.current_number()
        checkpoint = self._checkpoint(number)
        candidate = loop.evaluator.evaluate(held_out)
        present = self._evaluate(checkpoint, held_out) if checkpoint else None
        verdict = promotion.judge_candidate(candidate, present, self.step_seconds)
        self.last_verdict = verdict.reason

        if verdict.is_faster:
            self._wait()
            self.lineage.promote(loop.drafter.save, verdict.reason)
            service = self.lineage.journal.recent_service(number)
            if present and service.graded_blocks >= promotion.MIN_GRADED_BLOCKS:
                self._fallback = _Fallback(number, service, promotion.first_token_rate(present))
        if verdict.candidate_speed_up < _STALLED * verdict.present_speed_up:
            self._uses_left = 0  # so that more examples come before more steps
        if present and _accepted_per_step(candidate) < _DIVERGED * _accepted_per_step(present):
            self._loop = None

    def _is_service_check_due(self) -> bool:
        """Whether the current version has served enough to be compared with the one that it replaced."""
        number, num_checks = self._service_progress()
        if self._fallback is None or number <= self._fallback.number:
            return False
        return num_checks > 0 and (number, num_checks) != self._last_check

    def _service_progress(self) -> tuple[int, int]:
        """The current version, and how many of `_BLOCKS_AT_CHECKS` it has reached."""
        number = self.lineage.current_number()
        num_blocks = self.lineage.journal.recent_service(number).graded_blocks
        return number, sum(num_blocks >= at_check for at_check in _BLOCKS_AT_CHECKS)

    def _check_service(self) -> None:
        """Bring the earlier version back, if the current one does worse in service than that would."""
        fallback = self._fallback
        assert fallback is not None
        self._last_check = self._service_progress()
        number, _ = self._last_check
        service = self.lineage.journal.recent_service(number)
        is_kept = fallback.number == 0 or fallback.number in self.lineage.versions.numbers()
        if not is_kept or not promotion.reason_to_roll_back(service, fallback.service, traffic_ratio=1.0):
            return

        self.activity = "evaluating"
        checkpoint = self._checkpoint(fallback.number)
        assert checkpoint is not None
        rate_now = promotion.first_token_rate(self._evaluate(checkpoint, self._newest_examples(NUM_HELD_OUT)))
        traffic_ratio = rate_now / fallback.held_out_rate if fallback.held_out_rate else 1.0
        reason = promotion.reason_to_roll_back(service, fallback.service, traffic_ratio)
        if reason:
            self.lineage.roll_back(fallback.number, reason)
            self._fallback = None
            self._loop = None
            self._uses_left = 0

    def _repeat_prompts(self, prompts: Sequence[list[Entry]]) -> bool:
        """Answer the newest of the least answered prompts again. Returns False if none is left to answer."""
        attempts = Counter(self._repeated)
        repeatable = [entries[0] for entries in reversed(prompts) if _is_repeatable(entries, attempts)]
        if not repeatable or self._examples.is_full:
            return False
        repeater = self._loaded_repeater()
        if repeater is None:
            return False

        self.activity = "generating"
        chosen = sorted(repeatable, key=lambda entry: attempts[entry.first_id])[:NUM_STREAMS]
        self._repeated.extend(entry.first_id for entry in chosen)
        originals = [reply for reply in map(self._examples.read_reply, chosen) if reply]
        for reply in repeater.answer_again(originals, self._rng, self._wait):
            self.lineage.add_example(reply, is_repeat=True)
        return True

    def _loaded_repeater(self) -> Repeater | None:
        """The copy of the target, or None if there has lately been no room for it."""
        if self._repeater is None and time.monotonic() >= self._load_repeater_at:
            try:
                self._repeater = Repeater(self._resolved, self._device)
            except (StartupError, torch.OutOfMemoryError) as error:
                self._load_repeater_at = time.monotonic() + _REPEATER_RETRY_S
                message = f"It has only served replies to learn from, as it cannot load the target: {error}"
                self.lineage.journal.note_fault("repeats", message)
            else:
                self.lineage.journal.clear_fault("repeats")
        return self._repeater

    def _loaded_loop(self) -> TrainingLoop:
        """The training loop, which is built on the present version if there is no candidate."""
        if self._loop is None:
            design = _design(self._resolved, self._batch_size)
            with self._resolved.unchanged_files(["weights", "drafter"]):
                target = FrozenTarget(design.target, self._newest_examples(MIN_PROMPTS), self._device)
                loop = TrainingLoop(design, target, is_continual=True)
            checkpoint = self._checkpoint(self.lineage.current_number())
            if checkpoint:
                loop.drafter.load(checkpoint)
            self._loop = loop
        return self._loop

    def _evaluate(self, checkpoint: Checkpoint, examples: Sequence[Example]) -> list[AcceptanceStats]:
        """Measure a saved version's acceptance, by lending it the candidate's network."""
        loop = self._loaded_loop()
        own_weights = [parameter.detach().clone() for parameter in loop.parameters]
        loop.drafter.load(checkpoint)
        by_request = loop.evaluator.evaluate(examples)
        for parameter, weight in zip(loop.parameters, own_weights, strict=True):
            parameter.detach().copy_(weight)
        return by_request

    def _checkpoint(self, number: int) -> Checkpoint | None:
        """A version's checkpoint. Version 0 is the config's drafter, or None if it names none."""
        drafter = self._resolved.drafter
        assert drafter is not None
        if number:
            return drafter.with_source(Source(str(self.lineage.versions.read(number).folder)))
        return None if self._resolved.has_blank_drafter else drafter

    def _newest_examples(self, count: int) -> list[Example]:
        return list(self._examples.read([entries[0] for entries in self._examples.by_prompt()[-count:]]))


def _design(resolved: ResolvedConfig, batch_size: int) -> DrafterDesign:
    """What to train: the very network that the replicas have loaded."""
    assert resolved.drafter is not None and resolved.method is not None
    drafter = replace(resolved.drafter, bits=0)
    block_size = resolved.settings.largest_block
    if resolved.has_blank_drafter:
        initial = None
        config = grown_drafter_config(resolved.target, block_size)
    else:
        initial = drafter
        config = fine_tuning_config(drafter, resolved.method, block_size)
    return DrafterDesign(resolved.method, config, drafter, resolved.target, initial, block_size, batch_size)


def _is_repeatable(entries: Sequence[Entry], attempts: Counter[int]) -> bool:
    """Whether a prompt is worth another reply. Attempts count too, since one may give a known reply."""
    first = entries[0]
    has_room = max(len(entries), 1 + attempts[first.first_id]) < MAX_REPLIES_PER_PROMPT
    return has_room and not first.has_grammar and first.prompt_length <= MAX_PROMPT_TOKENS


def _accepted_per_step(by_request: Sequence[AcceptanceStats]) -> float:
    return promotion.total(by_request).tokens_per_step() - 1
