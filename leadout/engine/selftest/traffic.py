"""Made-up requests, a way to step an engine through them, and a script that makes a dummy drafter right."""

import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from leadout.engine.engine import Engine
from leadout.engine.request import GREEDY, Request, Sampling
from leadout.engine.spec.model_proposer import InlineProposer
from leadout.engine.step_plan import StepPlan
from leadout.policy.admission import Decision

SAMPLED = Sampling(temperature=1.0, top_k=20, top_p=0.95, seed=0)  # Qwen3.6's defaults


class Interval(NamedTuple):
    """Some consecutive steps."""

    steps: int
    tokens: int
    seconds: float


def make_request(engine: Engine, seed: int, prompt_length: int, reply_length: int, sampled: bool) -> Request:
    """Return a request that does not speculate. Its prompt and its reply depend only on the arguments."""
    prompt = random.Random(seed).choices(range(engine.target.loaded.vocab_size), k=prompt_length)
    sampling = SAMPLED if sampled else GREEDY
    return Request(prompt, reply_length, sampling._replace(seed=seed), id=str(seed))


class Traffic:
    """Steps an engine through requests that arrive together, and keeps their replies."""

    def __init__(self, engine: Engine, requests: Sequence[Request], block_size: int = 0) -> None:
        self._engine = engine
        self.replies: dict[str, list[int]] = {request.id: [] for request in requests}
        self.drafted = 0
        self.accepted = 0
        self._num_finished = 0
        for request in requests:
            engine.add(replace(request, decision=Decision(block_size, "set by the self-test")))

    def prefill(self) -> None:
        """Step until every request has its first token."""
        while not all(self.replies.values()):
            self._step()

    def decode(self, max_steps: float = math.inf) -> Interval:
        """Step until a request ends. After `prefill`, every one of these steps decodes every request."""
        if self._num_finished:
            raise AssertionError(f"the cache cannot hold {len(self.replies)} requests at once")
        steps = 0
        tokens = 0
        started_at = time.perf_counter()
        while not self._num_finished and steps < max_steps:
            tokens += self._step()
            steps += 1
        return Interval(steps, tokens, time.perf_counter() - started_at)

    def finish(self) -> dict[str, list[int]]:
        """Step until the engine is idle, and return the replies by request id."""
        while self._engine.scheduler.depth:
            self._step()
        self._engine.step()  # collects the step that was launched before the last reply was seen to end
        return self.replies

    def _step(self) -> int:
        """Take one step, and return how many tokens it gave."""
        num_tokens = 0
        for request_id, output in self._engine.step().items():
            self.replies[request_id] += output.tokens
            self.drafted += output.drafted
            self.accepted += len(output.tokens) - 1
            num_tokens += len(output.tokens)
            if output.finish_reason:
                self._num_finished += 1
        return num_tokens


class _Script:
    """Overwrites the drafter's tokens on the device with tokens that are known beforehand."""

    def __init__(self, drafter: InlineProposer, tokens_by_request: dict[str, np.ndarray]) -> None:
        self._batch = drafter.batch
        self._not_uploaded = tokens_by_request
        self._tokens = torch.zeros_like(self._batch.state.token_ids)
        self._depths = torch.arange(self._batch.largest_block, device=self._tokens.device)

    def overwrite(self, plan: StepPlan) -> None:
        """Queue the overwriting, between the drafter's pass and the target's."""
        sequences = [scheduled.sequence for scheduled in plan.scheduled]
        new_rows = {
            sequence.row: self._not_uploaded.pop(sequence.request.id)
            for sequence in sequences
            if sequence.request.id in self._not_uploaded
        }
        stream = self._batch.stream
        state = self._batch.state

        def write() -> None:
            for row, tokens in new_rows.items():
                self._tokens[row, : len(tokens)] = stream.upload(tokens)
            # What follows a sequence's tokens is read only as far as it has draft tokens.
            positions: Tensor = state.num_tokens[:, None] + self._depths
            state.token_ids.scatter_(1, positions, self._tokens.gather(1, positions))

        stream.submit(write)


@contextmanager
def scripted_acceptance(
    engine: Engine, requests: Sequence[Request], replies: dict[str, list[int]], tokens_per_step: int
) -> Iterator[None]:
    """Make the drafter right, except at every `tokens_per_step`th token of these requests' known replies.

    The drafter still does all its work. N-gram drafting has no drafter, and is left as it is.
    """
    drafter = engine.speculator.drafter if engine.speculator else None
    if not isinstance(drafter, InlineProposer):
        yield
        return
    tokens_by_request = {}
    for request in requests:
        reply = np.array(replies[request.id], np.int32)
        reply[::tokens_per_step] = (reply[::tokens_per_step] + 1) % engine.target.loaded.vocab_size
        tokens_by_request[request.id] = np.concatenate([request.prompt, reply], dtype=np.int32)
    with patch.object(drafter, "before_target_pass", _Script(drafter, tokens_by_request).overwrite):
        yield


def assert_same_replies(replies: dict[str, list[int]], expected: dict[str, list[int]], other_way: str) -> int:
    """Raise unless the replies have the expected tokens. Returns how many tokens were compared."""
    for request_id, expected_tokens in expected.items():
        for index, (token, expected_token) in enumerate(
            zip(replies[request_id], expected_tokens, strict=True)
        ):
            if token != expected_token:
                raise AssertionError(
                    f"token {index} of reply {request_id} is {token}, but {expected_token} {other_way}"
                )
    return sum(len(tokens) for tokens in expected.values())


def assert_mixed_acceptance(traffic: Traffic) -> str:
    """Raise unless some draft tokens were accepted and some rejected. Returns the counts, in words."""
    counts = f"{traffic.accepted} of {traffic.drafted} draft tokens accepted"
    if not 0 < traffic.accepted < traffic.drafted:
        raise AssertionError(f"{counts}, which leaves a case untested")
    return counts
