"""The step loop: schedule, launch, collect, commit."""

import logging
from collections.abc import Iterator

from leadout.engine.config import DUMMY_WEIGHTS_WARNING, EngineSettings
from leadout.engine.grammars import GrammarManager
from leadout.engine.observer import HiddenStateObserver
from leadout.engine.request import EngineOutput, Request, StepTiming
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.scheduler import Scheduler
from leadout.engine.sequence import Sequence
from leadout.engine.spec.loading import DrafterClient, LoadRunner, load_proposer
from leadout.engine.spec.proposer import Proposer
from leadout.engine.spec.speculator import Speculator
from leadout.engine.step_plan import DraftSource, SequenceOutput, StepOutput, StepPlan
from leadout.engine.step_runner import StepRunner
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.memory_budget import explaining_out_of_memory
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.weight_update import WeightUpdate
from leadout.policy.admission import Forecast
from leadout.policy.costs import CostCurve
from leadout.structured_output.matcher_pool import MatcherPool

logger = logging.getLogger(__name__)


class Engine:
    """Generates tokens for a changing set of requests. One thread drives it, by calling `step`."""

    def __init__(
        self,
        settings: EngineSettings,
        target: ModelRunner,
        batch: InputBatch,
        drafter: Proposer | None = None,
        matchers: MatcherPool | None = None,
        observer: HiddenStateObserver | None = None,
    ) -> None:
        self._settings = settings
        self._clock = target.stream.clock
        self._sequences: dict[str, Sequence] = {}
        self._observer = observer
        self.target = target
        self.pool = target.pool
        self.costs = target.measure_costs()
        self.speculator = None
        if settings.speculative_config and settings.largest_block:
            self.speculator = Speculator(
                settings.speculative_config, settings.token_budget, drafter, batch, self.costs
            )
        self.grammars = GrammarManager(matchers, settings.largest_block, self.costs)
        overlaps_steps = not target.stream.is_synchronous
        self.scheduler = Scheduler(
            settings, self.pool, self.grammars, self.speculator, self._clock, overlaps_steps
        )
        self._runner = StepRunner(target, batch, self.costs, self.grammars, self.speculator, observer)

    @classmethod
    @explaining_out_of_memory()
    def load(
        cls,
        resolved: ResolvedConfig,
        draft_client: DrafterClient | None = None,
        load: LoadRunner = ModelRunner.load,
        matchers: MatcherPool | None = None,
        observer: HiddenStateObserver | None = None,
    ) -> "Engine":
        """Load the target, and any configured drafter unless a `draft_client` reaches one elsewhere."""
        target = load(resolved, resolved.target)
        if resolved.settings.has_dummy_weights:
            logger.warning(DUMMY_WEIGHTS_WARNING)
        hint = resolved.built_in_drafter_hint()
        if hint:
            logger.warning(hint)
        batch = InputBatch(target.stream, resolved.settings, target.max_model_len)
        drafter = load_proposer(resolved, target, batch, draft_client)
        engine = cls(resolved.settings, target, batch, drafter, matchers or resolved.matchers(), observer)
        if engine.speculator and resolved.has_blank_drafter:
            engine.speculator.suspend_drafter([])
        return engine

    def add(self, request: Request) -> Sequence:
        """Queue a request, and return its sequence."""
        sequence = Sequence(request, self._clock())
        self._sequences[request.id] = sequence
        self.scheduler.add(sequence)
        if self._observer:
            self._observer.note_added(sequence)
        return sequence

    def remove(self, request_id: str) -> None:
        """Cancel a request, and free its pages here and on the drafter. One that has ended is ignored."""
        sequence = self._sequences.get(request_id)
        if sequence:
            self.scheduler.remove(sequence)
            self._forget(sequence)

    def step(self) -> dict[str, EngineOutput]:
        """Launch a step, and commit the oldest in flight. Returns the requests that gained tokens or ended.

        On a GPU the step that is committed is the one before, so the device never waits for the host.
        """
        plan = self.scheduler.schedule(self._runner.in_flight)
        self._launch(plan)
        if not self._must_collect(plan):
            return self._fail_broken_grammars({})
        return self._commit_oldest_step()

    def finish_step(self) -> dict[str, EngineOutput]:
        """Commit the step that is in flight, if there is one, and launch no other."""
        return self._commit_oldest_step() if self._runner.in_flight else {}

    def update_drafter(self, update: WeightUpdate | None) -> Iterator[None]:
        """Give the drafter other weights, or with None take it out of use.

        Between two of its yields the caller may run steps, which go without the drafter, but must then
        call `finish_step`. If it raises, the drafter stays out of use.
        """
        speculator = self.speculator
        assert speculator is not None and speculator.loaded_drafter is not None
        speculator.suspend_drafter(self.scheduler.running)
        if update:
            yield from speculator.loaded_drafter.update_weights(update)
            speculator.resume_drafter()

    def note_new_remote_weights(self) -> None:
        """Forget how well the remote drafter did, since it has other weights. No step may be in flight."""
        assert self.speculator is not None
        self.speculator.suspend_drafter(self.scheduler.running)
        self.speculator.resume_drafter()

    def forecast(self) -> Forecast | None:
        """The planner's best block size at each queue depth, for admission to decide by."""
        return self.speculator.sizer.forecast(self._settings.max_num_seqs) if self.speculator else None

    def reset_drafter(self) -> None:
        """Forget what the remote drafter had cached, because another process has replaced it."""
        if self.speculator:
            self.speculator.reset_drafter(self.scheduler.running)

    def longest_step(self) -> float:
        """Estimate the most seconds that one step could take with the requests now running."""
        running = list(self.scheduler.running)  # a copy, since another thread reads this
        lengths = [len(sequence.tokens) for sequence in running]
        tokens = self._settings.token_budget + len(lengths) * self._settings.largest_block
        drafter_costs = self.speculator.drafter_costs if self.speculator else CostCurve.free()
        # A drafter that has lost its cache prefills everything at once.
        catching_up_s = drafter_costs.seconds(sum(lengths), sum(length**2 for length in lengths))
        return self.costs.seconds(tokens, tokens * max(lengths, default=0)) + catching_up_s

    def _launch(self, plan: StepPlan) -> None:
        if plan.scheduled:
            self._runner.launch(plan)
            self.scheduler.note_launched(plan)

    def _must_collect(self, plan: StepPlan) -> bool:
        """Whether to wait for the oldest step now. One that has just been launched may stay in flight."""
        may_stay = 1 if plan.scheduled and plan.overlaps_next else 0
        return self._runner.num_steps_in_flight > may_stay

    def _commit_oldest_step(self) -> dict[str, EngineOutput]:
        step = self._runner.collect()
        self.scheduler.commit(step)
        return self._fail_broken_grammars(self._report(step))

    def _forget(self, sequence: Sequence) -> None:
        del self._sequences[sequence.request.id]
        if self._observer:
            self._observer.note_ended(sequence)

    def _report(self, step: StepOutput) -> dict[str, EngineOutput]:
        """Return a committed step's outputs by request id, and forget the requests that it finished."""
        outputs = {}
        now = self._clock()
        for output in step.sequences:
            request_id = output.scheduled.sequence.request.id
            if output.scheduled.samples_token:
                outputs[request_id] = self._engine_output(output, step, now)
            if output.finish_reason:
                self._forget(output.scheduled.sequence)
        return outputs

    def _engine_output(self, output: SequenceOutput, step: StepOutput, now: float) -> EngineOutput:
        """Build a sequence's output for one step. Prompt logprobs and preemptions are reported only once."""
        scheduled = output.scheduled
        sequence = scheduled.sequence
        assert sequence.start_time is not None
        has_drafter = self.speculator is not None and self.speculator.loaded_drafter is not None
        queued_s = sequence.start_time - sequence.arrival_time
        since_last_output_s = None if sequence.output_time is None else now - sequence.output_time
        engine_output = EngineOutput(
            tokens=output.tokens,
            drafted=output.num_verified,
            copied=has_drafter and scheduled.draft_source in (DraftSource.CONTEXT, DraftSource.GRAMMAR),
            finish_reason=output.finish_reason,
            reused=sequence.num_reused,
            timing=StepTiming(
                step.drafting_s, step.verifying_s, queued_s, sequence.num_preemptions, since_last_output_s
            ),
            logprobs=output.logprobs[: len(output.tokens)],
            prompt_logprobs=sequence.prompt_logprobs,
            predicted=scheduled.draft_source is DraftSource.PREDICTION,
        )
        sequence.output_time = now
        sequence.num_preemptions = 0
        sequence.prompt_logprobs = []
        return engine_output

    def _fail_broken_grammars(self, outputs: dict[str, EngineOutput]) -> dict[str, EngineOutput]:
        """Add an error for each request whose grammar has failed, once its last tokens have been reported."""
        for sequence, error in self.grammars.failures().items():
            request_id = sequence.request.id
            if request_id not in outputs and not sequence.num_in_flight:
                outputs[request_id] = EngineOutput([], 0, False, "error", sequence.num_reused, error=error)
                self.remove(request_id)
        return outputs
