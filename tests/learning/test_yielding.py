"""The link from a Target to the Trainer, and the gate by which the Trainer gives way."""

import asyncio
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from leadout.config.settings import LearningControl
from leadout.deployments.link import LinkServer
from leadout.deployments.target.trainer_feed import TrainerFeed
from leadout.deployments.timeouts import DEFAULT_TIMEOUTS
from leadout.deployments.trainer import target_links
from leadout.deployments.trainer.target_links import TargetLinks
from leadout.learning.gate import Gate
from leadout.learning.promotion import judge_candidate
from leadout.learning.service import LearningService
from leadout.training.evaluation import AcceptanceStats
from tests.cluster.test_replica_start import until
from tests.learning.conftest import STEP_SECONDS
from tests.learning.test_examples import reply_to


def test_a_closed_gate_stops_a_backward_pass_at_its_next_operation():
    gate = Gate()
    gate.set_open(True)
    weight = torch.ones(3, requires_grad=True)
    has_closed = threading.Event()

    def close(gradient):
        gate.set_open(False)
        has_closed.set()

    def train():
        with gate:
            hidden = weight.exp()
            hidden.register_hook(close)
            hidden.sum().backward()

    thread = threading.Thread(target=train, daemon=True)
    thread.start()
    has_closed.wait()
    thread.join(0.05)
    assert thread.is_alive()
    assert weight.grad is None
    gate.set_open(True)
    thread.join()
    assert weight.grad is not None


@pytest.mark.parametrize(
    ("has_own_device", "control", "is_busy", "is_open"),
    [
        (False, LearningControl(), False, True),
        (False, LearningControl(), True, False),
        (True, LearningControl(), True, True),
        (True, LearningControl(paused=True), False, False),
        (True, LearningControl(pin=0), False, False),
    ],
)
def test_the_gate_is_open_only_when_the_trainer_may_work(has_own_device, control, is_busy, is_open):
    service = LearningService(Mock(), has_own_device)
    service.set_targets_busy(is_busy)
    assert not service._gate._is_open.is_set()
    service.set_control(control)
    assert service._gate._is_open.is_set() == is_open


def test_targets_feed_the_trainer_within_bounds_and_carry_on_without_it(monkeypatch):
    monkeypatch.setattr(target_links, "_MAX_BYTES_PER_S", 1e12)
    service = Mock()
    reply = reply_to([1, 2])._replace(hidden_states=[np.full((300, 1000), row, np.int16) for row in range(5)])

    async def scenario():
        links = TargetLinks(service, "here", DEFAULT_TIMEOUTS)
        server = LinkServer("127.0.0.1", links.accept)
        near, far = (TrainerFeed(node, DEFAULT_TIMEOUTS) for node in ("here", "there"))
        tasks = [asyncio.create_task(work) for work in (links.store_replies(), near.send_replies())]
        assert not near._take_slot()
        far.set_busy(True)
        near.connect(server.address)
        far.connect(server.address)
        await until(lambda: service.set_targets_busy.call_count == 2)
        service.set_targets_busy.assert_called_with(False)
        near.set_busy(True)
        await until(lambda: service.set_targets_busy.call_args.args[0])

        assert not near._take_slot()
        links.set_control(LearningControl())
        await until(near._take_slot)
        assert [near._take_slot() for _ in range(4)] == [True, True, True, False]
        near.collector._deliver(reply)
        await until(near._take_slot)
        (stored,) = service.add_reply.call_args.args
        assert stored.tokens == reply.tokens
        assert np.array_equal(np.concatenate(stored.hidden_states), np.concatenate(reply.hidden_states))

        # The Trainer stalls, and then dies.
        tasks[0].cancel()
        for _ in range(4):
            near.collector._deliver(reply)
        await until(links.replies.qsize)
        for link in list(links._links):
            link.close()
        service.set_targets_busy.assert_called_with(False)
        await until(lambda: near._slots._value == 4)
        assert not near._take_slot()
        near.connect(server.address)
        await until(near._take_slot)

    asyncio.run(scenario())


def stats_of(accepted_by_step):
    stats = AcceptanceStats([0] * 3)
    for num_accepted in accepted_by_step:
        stats.add_step(num_accepted)
    return stats


REQUESTS = st.lists(
    st.lists(st.integers(0, 3), min_size=1, max_size=9).map(stats_of), min_size=16, max_size=16
)


@given(REQUESTS)
def test_no_drafter_beats_itself_or_pays_where_every_draft_token_costs_a_step(by_request):
    assert not judge_candidate(by_request, by_request, STEP_SECONDS).is_faster
    assert not judge_candidate(by_request, None, [1.0, 2.1, 3.2, 4.3]).is_faster


def test_a_gain_on_one_request_is_no_evidence():
    present = [stats_of([1] * 12)] * 16
    assert not judge_candidate([stats_of([3] * 6), *present[1:]], present, STEP_SECONDS).is_faster
    assert judge_candidate([stats_of([2] * 8)] * 8 + present[8:], present, STEP_SECONDS).is_faster
