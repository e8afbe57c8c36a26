"""One pass of a drafter that works ahead: any rounds' branches, other rounds' trunks, and some prefill."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from leadout.engine.spec.ahead.branches import BranchPool
from leadout.engine.spec.ahead.choices import LogitsKeeper, top_choices
from leadout.engine.spec.ahead.outcomes import NUM_CHOICES
from leadout.engine.spec.ahead.rounds import ActiveRound
from leadout.engine.spec.ahead.trunks import Trunk, Trunks
from leadout.engine.worker.input_batch import InputBatch
from leadout.engine.worker.logits_processor import SampleOptions
from leadout.engine.worker.model_runner import ModelRunner, PreparedPass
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


class LaunchedPass(NamedTuple):
    """A pass in flight."""

    plan: PassPlan
    expected_s: float
    # Waits for the tokens and confidences of the branches, both [branches]. If any round is starting, the
    # choices of its trunks and their probabilities follow, as `top_choices` gives them.
    wait: Callable[[], list[np.ndarray]]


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

    def launch(self, plan: PassPlan) -> LaunchedPass:
        """Queue a pass, and the download of its results. Its trunks must have their pages reserved."""
        parts = [
            self._branches.prepare(active.branches, active.num_passes)
            for active in plan.drafting
            if active.branches
        ]
        num_branches = sum(part.shape.sequences for part in parts)
        blocks = {member.trunk: member.block for active in plan.starting for member in active.members}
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
        num_trunk_samples = prepared.shape.samples - num_branches
        wait = self._batch.stream.download(partial(self._finish, num_branches, num_trunk_samples, processor))
        return LaunchedPass(plan, self._costs.seconds(prepared.shape.tokens, prepared.num_attended), wait)

    def _finish(self, num_branches: int, num_trunk_samples: int, keeper: LogitsKeeper | None) -> list[Tensor]:
        """Append the branches' samples, find the trunks' choices, and return the tensors to download."""
        runs, (inputs, samples, _) = self._runner.latest
        kernels = self._runner.loaded.kernels
        results = [samples.tokens[:num_branches], samples.confidences[:num_branches]]
        if num_branches:
            kernels.step.append_drafts(
                self._batch.state, runs[:num_branches], inputs, samples.tokens, samples.confidences
            )
        if keeper and num_trunk_samples:
            rows = slice(num_branches, num_branches + num_trunk_samples)
            # Copies, since Triton compiles another kernel for a pointer that is less aligned than usual.
            sampling = SamplingMetadata(*(column[rows].clone() for column in inputs.sampling))
            results += top_choices(kernels, keeper.kept(), sampling, NUM_CHOICES)
        return results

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
                max_position = int(active.branches.positions.max()) + 1 + active.num_passes
                for row, trunk in zip(rows, active.branch_trunks, strict=True):
                    samples.append(_sample_options(trunk, row, max_position))
        for active in plan.starting:
            for member in active.members:
                count = 1 + len(member.block)
                samples += [
                    _sample_options(member.trunk, member.trunk.row, member.num_tokens + count)
                ] * count
        return LogitsKeeper(self._batch.stream, self._batch.state.token_ids, samples, num_branches)


def _sample_options(trunk: Trunk, row: int, max_position: int) -> SampleOptions:
    request = trunk.request
    return SampleOptions(row, max_position, request.logits_options, request.sampling.temperature)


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
    )
