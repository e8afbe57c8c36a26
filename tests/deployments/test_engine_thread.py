"""The engine's real thread, and its watchdog."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from leadout.autoscale.load import TrafficMeter
from leadout.deployments.target import engine_thread
from leadout.deployments.target.engine_thread import EngineThread
from leadout.deployments.target.load_report import report_load
from leadout.deployments.watchdog import Watchdog
from leadout.engine.engine import Engine


@pytest.fixture
def engine(models):
    """An engine of the test's own, because its thread never ends."""
    return Engine.load(models.replicas[1][0])


async def generate_all(thread, requests):
    """Start the thread, run the requests to their ends, and return each one's tokens."""
    steps = asyncio.Queue()
    thread.start(steps.put_nowait)
    tokens = {request.id: [] for request in requests}
    for request in requests:
        thread.add(request)
    while thread.depth:
        for request_id, output in (await asyncio.wait_for(steps.get(), 60)).items():
            tokens[request_id] += output.tokens
            if output.finish_reason:
                thread.remove(request_id)
    return list(tokens.values())


def test_outputs_reach_their_requests_on_the_event_loop(models, engine):
    async def generate():
        return await generate_all(EngineThread(engine, Watchdog()), requests)

    requests = [models.request(seed) for seed in range(3)]
    expected = [models.expected(request) for request in requests]
    assert asyncio.run(generate()) == expected


def test_the_autoscaler_is_told_the_traffic_and_the_costs(models, engine):
    request = models.request()

    async def generate():
        thread = EngineThread(engine, Watchdog())
        thread.traffic = TrafficMeter(now=0.0)
        await generate_all(thread, [request])
        return thread.traffic

    meter = asyncio.run(generate())
    settings = models.replicas[1][0].settings
    load = report_load(engine, settings, 0, meter.take_rates(2.0), engine.forecast(), gpus=1, drafter_gpus=0)
    assert load.traffic == (0.5, 0.5, len(request.prompt) / 2, request.max_tokens / 2)
    assert meter.take_rates(3.0) == (0, 0, 0, 0)
    metrics = load.as_metrics()
    assert metrics["step_s_at_1"] >= engine.costs.seconds(1)
    assert metrics[f"step_s_at_{settings.max_num_seqs}"] > 0
    assert {type(value) for value in metrics.values()} == {float}


def test_an_error_in_a_step_is_logged_and_ends_the_process(models, engine, monkeypatch, caplog):
    def failing_step():
        raise RuntimeError("a broken kernel")

    exit_codes = []
    exited = threading.Event()

    def record_exit(code):
        exit_codes.append(code)
        exited.set()

    async def submit():
        thread = EngineThread(engine, Watchdog())
        thread.start(print)
        thread.add(models.request())
        assert await asyncio.to_thread(exited.wait, 60)

    engine.step = failing_step
    monkeypatch.setattr(engine_thread, "os", SimpleNamespace(_exit=record_exit))
    asyncio.run(submit())
    assert exit_codes == [1]
    assert "a broken kernel" in caplog.text


@pytest.mark.parametrize(
    ("expected_s", "elapsed_s", "hung"), [(0, 20, False), (0, 21, True), (5, 70, False), (5, 71, True)]
)
def test_a_task_has_hung_after_the_grace_period_and_ten_times_its_expected_time(expected_s, elapsed_s, hung):
    clock = SimpleNamespace(now=100.0)
    watchdog = Watchdog(grace_s=20, clock=lambda: clock.now)
    with watchdog.watching(lambda: expected_s):
        clock.now += elapsed_s
        assert watchdog.hung == hung
    assert not watchdog.hung
