"""The step loop: schedule, guess, verify in one pass, and keep what the target agrees with."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence

from leadout.engine.checkpoint import Checkpoint
from leadout.engine.config import EngineSettings
from leadout.engine.guides import Guides
from leadout.engine.request import EngineOutput, FinishReason, Request, StepTiming, TokenLogprobs
from leadout.engine.resolved_config import ResolvedConfig
from leadout.engine.scheduler import Block, Job, Scheduler
from leadout.engine.spec.hidden_states import HiddenStateBuffer
from leadout.engine.spec.interface import Drafter
from leadout.engine.spec.loading import load_backlogs, load_inline
from leadout.engine.speculator import Speculator
from leadout.engine.worker.input_batch import Drawn, Run
from leadout.engine.worker.model_runner import ModelRunner, draw_timed
from leadout.engine.worker.sampler import Rule, Tally
from leadout.policy.admission import Forecast
from leadout.policy.costs import CostCurve
from leadout.structured_output.matcher_pool import MatcherPool


class Engine:
    def __init__(
        self,
        settings: EngineSettings,
        runner: ModelRunner,
        drafter: Drafter | None,
        clock: Callable[[], float] = time.monotonic,
        matchers: MatcherPool | None = None,
        backlogs: HiddenStateBuffer | None = None,
    ) -> None:
        self._settings, self._runner, self._clock = settings, runner, clock
        self.pool, self.costs = runner.pool, runner.measure_costs()
        self.scheduler = Scheduler(self.pool, settings.max_num_seqs, settings.token_budget)
        self.speculator = None
        if drafter and settings.speculative_config and settings.largest_block:
            self.speculator = Speculator(
                settings.speculative_config, drafter, self.pool, self.costs, clock, backlogs
            )
        self._guides = Guides(matchers, settings.largest_block if self.speculator else 0)
        self._jobs: dict[str, Job] = {}

    @classmethod
    def load(
        cls,
        resolved: ResolvedConfig,
        drafter: Drafter | None = None,
        load: Callable[[ResolvedConfig, Checkpoint], ModelRunner] = ModelRunner.load,
        matchers: MatcherPool | None = None,
    ) -> "Engine":
        """Loads the target, and any configured drafter that it is not given."""
        runner = load(resolved, resolved.target)
        if advice := resolved.built_in_drafter_hint():
            logging.getLogger(__name__).warning(advice)
        if drafter is None and resolved.method:
            drafter = load_inline(resolved, runner)
        backlogs = load_backlogs(resolved, runner.passes.kernels) if resolved.draft_network else None
        matchers = matchers or resolved.matchers()
        return cls(resolved.settings, runner, drafter, matchers=matchers, backlogs=backlogs)

    def add(self, request: Request) -> None:
        job = self._jobs[request.id] = Job(request, self._clock())
        if request.logits_options:
            job.tally = Tally(request.logits_options, request.sampling.temperature, self._runner.vocabulary)
        self.scheduler.waiting.append(job)

    def remove(self, request_id: str) -> None:
        """Frees a request's pages, here and on the drafter. One that has already ended is ignored."""
        if job := self._jobs.pop(request_id, None):
            self.scheduler.remove(job)
            self._guides.release(job)
            if self.speculator:
                self.speculator.release(job)

    def forecast(self) -> Forecast | None:
        return self.speculator.forecast(self._settings.max_num_seqs) if self.speculator else None

    def longest_step(self) -> float:
        """Seconds that a step could take with the requests now running, by the timed costs."""
        lengths = [len(job.context.tokens) for job in [*self.scheduler.running]]
        tokens = self._settings.token_budget + len(lengths) * self._settings.largest_block
        drafter = self.speculator.drafter.costs if self.speculator else CostCurve.free()
        catching_up = drafter.seconds(sum(lengths), sum(length**2 for length in lengths))
        return self.costs.seconds(tokens, tokens * max(lengths, default=0)) + catching_up

    def step(self) -> dict[str, EngineOutput]:
        """One target pass. Returns the requests that gained tokens, or ended."""
        chunks, began = self.scheduler.schedule(), self._clock()
        chunks = self._guides.ready(chunks, self.costs.seconds(len(chunks)))
        for job in chunks:
            if job.started is None:
                job.started = began
        steps = self._run(chunks, began) if chunks else {}
        for job, error in self._guides.failures().items():
            steps.setdefault(job, EngineOutput([], 0, False, "error", job.reused, error=error))
        for job, step in steps.items():
            if step.finish_reason:
                self.remove(job.request.id)
        return {job.request.id: step for job, step in steps.items()}

    def _run(self, chunks: Mapping[Job, int], began: float) -> dict[Job, EngineOutput]:
        blocks = self._guess(chunks)
        runs = [self._run_of(job, size, blocks.get(job, Block()).guesses) for job, size in chunks.items()]
        guessed = self._clock()
        results = draw_timed(self._runner, runs, self.costs, self._clock)
        timing = StepTiming(drafting_s=guessed - began, verifying_s=self._clock() - guessed)

        steps, features = {}, {}
        for (job, size), drawn in zip(chunks.items(), results, strict=True):
            block, truth = blocks.get(job, Block()), _past_the_prompt(job, size, drawn)
            tokens, finish_reason = job.extend(accept(block.guesses, truth.tokens))
            kept = size + max(len(tokens) - 1, 0)  # the newest token has not been through the model
            self.pool.commit(job.context, job.context.cached + kept)
            if truth.features is not None:
                features[job] = truth.features[:kept]
            if tokens or finish_reason:
                steps[job] = _report(job, block, tokens, finish_reason, truth.scores, timing)
            if tokens and not finish_reason:
                self._guides.advance(job, tokens)
        if self.speculator:
            self.speculator.learn(blocks, {job: step.tokens for job, step in steps.items()}, features)
        return steps

    def _guess(self, chunks: Mapping[Job, int]) -> Mapping[Job, Block]:
        """A block for each job that is decoding, cut to its grammar."""
        if not self.speculator:
            return {}
        return self._guides.check(self.speculator.guess(chunks, self.scheduler.crowd, self._guides.forced()))

    def _run_of(self, job: Job, size: int, guesses: Sequence[int]) -> Run:
        """A chunk that stops short of the prompt's end draws nothing, except to score the prompt."""
        request, context = job.request, job.context
        tokens = [*context.tokens[context.cached : context.cached + size], *guesses]
        draws = 1 + len(guesses) if size == job.uncached else 0
        tapped = self.speculator is not None and self.speculator.wants_features(job)
        given = [Rule(alternatives=request.prompt_logprobs, given=token) for token in job.to_score(size)]
        if not (given or job.tally or request.grammar or request.logprobs is not None):
            return Run(context, tokens, draws, request.sampling, tapped=tapped)
        steered = job.tally.rules(context.tokens, guesses, draws) if job.tally else [Rule()] * draws
        rules = given + [
            rule._replace(mask=mask, alternatives=request.logprobs)
            for rule, mask in zip(steered, self._guides.masks(job), strict=False)
        ]
        return Run(context, tokens, len(rules), request.sampling, rules=rules, tapped=tapped)


def accept(guesses: Sequence[int], truth: list[int]) -> list[int]:
    """The one verification rule: the target's own tokens, for as long as it was fed the right ones."""
    right = next((i for i, guess in enumerate(guesses) if guess != truth[i]), len(guesses))
    return truth[: right + 1]


def _past_the_prompt(job: Job, size: int, drawn: Drawn) -> Drawn:
    """The first draws may only score the prompt. The job holds those scores for its first step."""
    if not (given := len(job.to_score(size))):
        return drawn
    job.prompt_scores += drawn.scores[:given]
    return Drawn(drawn.tokens[given:], drawn.confidences[given:], drawn.scores[given:], drawn.features)


def _report(
    job: Job,
    block: Block,
    tokens: list[int],
    finish_reason: FinishReason | None,
    scores: Sequence[TokenLogprobs],
    timing: StepTiming,
) -> EngineOutput:
    """It also takes what the job has held since its last step."""
    assert job.started is not None
    timing = timing._replace(queued_s=job.started - job.arrived, preemptions=job.preemptions)
    logprobs = scores[: len(tokens)], job.prompt_scores
    job.preemptions, job.prompt_scores = 0, []
    return EngineOutput(
        tokens, len(block.guesses), block.copied, finish_reason, job.reused, timing, *logprobs
    )
