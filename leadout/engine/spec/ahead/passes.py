"""One pass of a drafter that works ahead: any rounds' branches, other rounds' trunks, and some prefill."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from leadout.engine.spec.ahead.branches import BranchPool
from leadout.engine.spec.ahead.choices import EXCLUDED, LogitsKeeper, top_choices
from leadout.engine.spec.ahead.rounds import ActiveRound
from leadout.engine.spec.ahead.trunks import Trunk, Trunks
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.input_builder import InputSource, PreparedPass
from leadout.engine.worker.logits_processor import SampleOptions
from leadout.engine.worker.model_runner import ModelRunner
from leadout.engine.worker.pass_buffers import PassShape
from leadout.kernels.interface import SamplingMetadata
from leadout.kernels.step import InputFormat
from leadout.policy.costs import CostCurve


@dataclass(eq=False)
class PassPlan:
    """What one pass does. Its samples come in the order of these fields."""

    drafting: list[ActiveRound] = field(default_factory=list)  # whose branches each gain a token
    starting: list[ActiveRound] = field(default_factory=list)  # whose trunks run the blocks being verified
    prefills: dict[Trunk, int] = field(default_factory=dict)  # how many tokens of each

    @property
    def is_empty(self) -> bool:
        return not (self.drafting or self.starting or self.prefills)

    @property
    def starting_trunks(self) -> set[Trunk]:
        return {member.trunk for active in self.starting for member in active.members}


class LaunchedPass(NamedTuple):
    """A pass in flight."""

    plan: PassPlan
    expected_s: float
    # Waits for the tokens and confidences of the branches that were drafting, both [branches]. If a round is
    # starting, those that its new branches start with follow.
    wait: Callable[[], list[np.ndarray]]


class _FirstTokens(NamedTuple):
    """Where a pass's new branches get their first tokens from. Samples count from the trunks' first."""

    sources: np.ndarray  # [3, branches]: each one's row of the input batch, its sample, and its choice's rank
    excluded: np.ndarray  # [2, draft tokens]: the sample at which each is verified, and the token


class PassLauncher:
    """Turns a `PassPlan` into work on the device."""

    def __init__(
        self, runner: ModelRunner, batch: InputBatch, trunks: Trunks, branches: BranchPool, costs: CostCurve
    ) -> None:
        """`costs` are the runner's, and each pass updates them."""
        self._runner = runner
        self._batch = batch
        self._trunks = trunks
        self._branches = branches
        self._costs = costs
        self._input_format = InputFormat(runner.loaded.vocab_size)
        runner.attach(InputSource(batch, self._input_format))

    def launch(self, plan: PassPlan) -> LaunchedPass:
        """Queue a pass, the forks that follow it, and a download. Its trunks' pages must be reserved."""
        parts = [
            self._branches.prepare(active.branches, active.num_passes)
            for active in plan.drafting
            if active.branches
        ]
        num_branches = sum(part.shape.sequences for part in parts)
        blocks = {member.trunk: member.draft_tokens for active in plan.starting for member in active.members}
        runs = [self._trunks.block_run(trunk, block) for trunk, block in blocks.items()]
        runs += [self._trunks.prefill_run(trunk, num_tokens) for trunk, num_tokens in plan.prefills.items()]
        if runs:
            self._trunks.upload(blocks | {trunk: [] for trunk in plan.prefills})
            parts.append(self._runner.prepare(runs))

        prepared = _concatenate(parts)
        processor = self._logits_processor(plan, num_branches)
        self._runner.launch_prepared(
            self._batch, prepared, self._input_format, processor=processor, costs=self._costs
        )
        for run in runs:
            self._trunks.advance(run)
        first_tokens = self._fork(plan.starting) if plan.starting else None
        wait = self._batch.stream.download(partial(self._finish, num_branches, processor, first_tokens))
        expected_s = self._costs.seconds(prepared.shape.tokens, prepared.num_attended, prepared.num_kv_tokens)
        return LaunchedPass(plan, expected_s, wait)

    def _fork(self, starting: list[ActiveRound]) -> _FirstTokens:
        """Fork a branch for each outcome of the rounds. The host does this while the device runs the pass."""
        sources = []
        excluded: list[tuple[int, int]] = []
        num_samples = 0
        for active in starting:
            assert active.outcomes is not None
            first_samples = []
            for member in active.members:
                first_samples.append(num_samples)
                # Where the target supplies the draft token, the step goes on, so that is no outcome.
                excluded += enumerate(member.block, num_samples)
                num_samples += 1 + len(member.draft_tokens)

            sequences, num_accepted, ranks = active.outcomes
            depths = num_accepted + active.head_starts()
            lengths = np.array([member.num_tokens + 1 for member in active.members])
            active.branch_trunks = [active.members[index].trunk for index in sequences.tolist()]
            active.branches = self._branches.fork(active.branch_trunks, lengths[sequences] + depths)
            samples = np.array(first_samples)[sequences] + depths
            sources.append(np.stack([self._branches.rows(active.branches), samples, ranks]))

        # A token that was copied from the context may be beyond the drafter's vocabulary.
        known = [(sample, token) for sample, token in excluded if token < self._input_format.vocab_size]
        return _FirstTokens(np.hstack(sources), np.array(known, np.int64).reshape(-1, 2).T.copy())

    def _finish(
        self, num_branches: int, keeper: LogitsKeeper | None, first_tokens: _FirstTokens | None
    ) -> list[Tensor]:
        """Append a token to each branch, old or new, and return the tensors to download."""
        runs, (inputs, samples, _) = self._runner.latest
        kernels = self._runner.loaded.kernels
        results = [samples.tokens[:num_branches], samples.confidences[:num_branches]]
        if num_branches:
            kernels.step.append_drafts(
                self._batch.state, runs[:num_branches], inputs, samples.tokens, samples.confidences
            )
        if keeper is None or first_tokens is None:
            return results

        logits = keeper.kept()
        excluded_samples, excluded_tokens = self._batch.stream.upload(first_tokens.excluded)
        logits.view(-1).index_fill_(0, excluded_samples * logits.shape[1] + excluded_tokens, EXCLUDED)
        # Copies, since Triton compiles another kernel for a pointer that is less aligned than usual.
        trunk_samples = slice(num_branches, num_branches + len(logits))
        sampling = SamplingMetadata(*(column[trunk_samples].clone() for column in inputs.sampling))
        num_choices = int(first_tokens.sources[2].max()) + 1
        choices, confidences = top_choices(kernels, logits, sampling, num_choices)

        rows, source_samples, ranks = self._batch.stream.upload(first_tokens.sources)
        tokens = choices[source_samples, ranks]
        self._branches.write_first_tokens(rows, tokens)
        return [*results, tokens, confidences[source_samples, ranks]]

    def _logits_processor(self, plan: PassPlan, num_branches: int) -> LogitsKeeper | None:
        """Build the pass's logits processor, or return None if it has no trunk samples and no options."""
        members = [member for active in plan.drafting for member in active.members]
        has_options = any(member.trunk.request.logits_options for member in members)
        if not has_options and not plan.starting:
            return None

        samples = [] if has_options else [SampleOptions()] * num_branches
        for active in plan.drafting:
            if has_options and active.branches:
                rows = self._branches.rows(active.branches).tolist()
                for row, trunk in zip(rows, active.branch_trunks, strict=True):
                    samples.append(_sample_options(trunk, row))
        for active in plan.starting:
            for member in active.members:
                count = 1 + len(member.draft_tokens)
                samples += [_sample_options(member.trunk, member.trunk.row)] * count
        return LogitsKeeper(self._batch.stream, self._runner.apply_penalties, samples, num_branches)


def _sample_options(trunk: Trunk, row: int) -> SampleOptions:
    request = trunk.request
    return SampleOptions(row, request.logits_options, request.sampling.temperature)


def _concatenate(parts: list[PreparedPass]) -> PreparedPass:
    """One pass that has the runs of all of `parts`, in order."""
    if len(parts) == 1:
        return parts[0]
    shape = PassShape(
        tokens=sum(part.shape.tokens for part in parts),
        sequences=sum(part.shape.sequences for part in parts),
        samples=sum(part.shape.samples for part in parts),
        pages=max(part.shape.pages for part in parts),
    )
    return PreparedPass(
        shape,
        np.concatenate([part.runs for part in parts]),
        np.concatenate([part.state_runs for part in parts]),
        sum(part.num_attended for part in parts),
        sum(part.num_kv_tokens for part in parts),
    )
