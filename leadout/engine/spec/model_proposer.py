"""What the proposers that run a model in this process share: chunked prefill, and sampling draft tokens."""

from abc import abstractmethod
from collections.abc import Iterator

from leadout.engine.sequence import Sequence
from leadout.engine.spec.draft_pages import DraftPages
from leadout.engine.spec.proposer import Proposer
from leadout.engine.step_plan import ProposalRequest
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.input_builder import InputSource, LatestPass
from leadout.engine.worker.logits_processor import LogitsProcessor, SampleOptions
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.run import Run
from leadout.engine.worker.weight_update import WeightUpdate


class InlineProposer(Proposer):
    """A proposer whose draft tokens are made on the device, and stay there."""

    def __init__(self, batch: InputBatch) -> None:
        self.batch = batch
        self.stops_early = batch.stream.is_synchronous

    def collect(self, requests: list[ProposalRequest]) -> None:
        if not any(request.is_unread for request in requests):
            return
        state = self.batch.state
        wait = self.batch.stream.download(lambda: [state.draft_token_ids, state.draft_confidences])
        tokens, confidences = wait()
        for request in requests:
            request.read(tokens, confidences)


class ModelProposer(InlineProposer):
    """Drafts by running a model through a `ModelRunner`."""

    def __init__(
        self,
        runner: ModelRunner,
        source: InputSource,
        token_budget: int,
        context_runner: ModelRunner | None = None,
    ) -> None:
        """Time the model's passes, and capture the work around them.

        `token_budget` is the most tokens that one pass prefills. `ModelRunner.attach` explains the rest.
        """
        super().__init__(source.batch)
        self.runner = runner
        self.input_format = source.input_format
        self.costs = runner.measure_costs()
        self._token_budget = token_budget
        self._hidden_state_input = source.hidden_states
        runner.attach(source, context_runner)
        self._submit_append_drafts = runner.after_pass(self._append_drafts)

    def submit(self, requests: list[ProposalRequest]) -> None:
        if self.pages:
            self._prefill(self.pages, requests)
        drafting = [request for request in requests if request.block_size]
        if drafting:
            self._draft(drafting)

    def update_weights(self, update: WeightUpdate) -> Iterator[None]:
        yield from super().update_weights(update)
        yield from update.overwrite_model(self.runner.loaded.model)

    @abstractmethod
    def _draft(self, requests: list[ProposalRequest]) -> None:
        """Launch the passes that catch up on what is left of each sequence, and draft its block."""

    def _launch_prefill(self, runs: list[Run]) -> None:
        self.runner.launch(
            self.batch, runs, self.input_format, hidden_states=self._hidden_state_input, costs=self.costs
        )

    def _launch_draft(self, runs: list[Run], context_runs: list[Run] | None = None) -> None:
        """Launch a pass, and append its samples to the sequences as draft tokens."""
        self.runner.launch(
            self.batch,
            runs,
            self.input_format,
            hidden_states=self._hidden_state_input,
            processor=self._logits_processor(runs),
            returns_hidden_states=True,
            costs=self.costs,
            context_runs=context_runs or (),
        )
        self._submit_append_drafts()

    def _append_drafts(self, latest: LatestPass) -> None:
        inputs, samples, _ = latest.output
        kernels = self.runner.loaded.kernels.step
        kernels.append_drafts(self.batch.state, latest.runs, inputs, samples.tokens, samples.confidences)

    def _logits_processor(self, runs: list[Run]) -> LogitsProcessor | None:
        """Build a draft pass's logits processor, or return None if no request has `logits_options`.

        A drafter that applies the same penalties and biases as the target is right more often. One that
        samples in order has no logits until the token before is sampled, and goes without.
        """
        if self.runner.loaded.model.in_order_sampler:
            return None
        if not any(run.sequence.request.logits_options for run in runs):
            return None
        samples = []
        for run in runs:
            request = run.sequence.request
            options = SampleOptions(run.sequence.row, request.logits_options, request.sampling.temperature)
            samples += [options] * run.num_samples
        return self.runner.logits_processor(samples)

    def _prefill(self, pages: DraftPages, requests: list[ProposalRequest]) -> None:
        """Launch the drafter's prefill passes, each of at most `token_budget` tokens.

        They serve the requests that only prefill. Requests that draft catch up in their first draft pass,
        unless together they are more than one pass behind, in which case they are prefilled here too.
        """
        ends: dict[Sequence, int] = {}
        catching_up: dict[Sequence, int] = {}
        for request in requests:
            if request.block_size:
                catching_up[request.sequence] = len(request.sequence.tokens) - 1
            else:
                ends[request.sequence] = request.end + pages.token_offset
        if (
            sum(max(end - pages.computed_end(sequence), 0) for sequence, end in catching_up.items())
            > self._token_budget
        ):
            ends |= catching_up

        while runs := self._next_chunks(pages, ends):
            self._launch_prefill(runs)
            for run in runs:
                pages.advance(run.sequence, run.max_end)

    def _next_chunks(self, pages: DraftPages, ends: dict[Sequence, int]) -> list[Run]:
        """One pass's worth of the prefill that takes each sequence to its end in `ends`."""
        runs = []
        budget = self._token_budget
        for sequence, end in ends.items():
            start = pages.computed_end(sequence)
            size = min(end - start, budget)
            if size > 0:
                draft = sequence.draft
                assert draft.cache is not None
                runs.append(
                    Run.of_chunk(sequence, draft.cache, start, start + size, 0, draft.position_offset)
                )
                budget -= size
        return runs
