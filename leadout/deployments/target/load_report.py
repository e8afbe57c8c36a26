"""Builds a Target's report for the autoscaler."""

from leadout.autoscale.load import TargetLoad, TrafficRates, bypass_costs, drafter_saving
from leadout.engine.config import EngineSettings
from leadout.engine.engine import Engine
from leadout.policy.admission import Forecast


def report_load(
    engine: Engine,
    settings: EngineSettings,
    depth: int,
    traffic: TrafficRates,
    forecast: Forecast | None,
    gpus: float,
    drafter_gpus: float,
) -> TargetLoad:
    """Describe the load on an engine that has `depth` requests, and what its passes cost in bypass."""
    running = list(engine.scheduler.running)  # a copy, since the engine's thread changes it
    context = sum(len(sequence.tokens) for sequence in running) // max(len(running), 1)
    drafting = min(engine.speculator.sizer.demand, depth) if engine.speculator else 0
    overhead_s = engine.speculator.stats.plain_overhead.seconds if engine.speculator else 0.0
    decisions = [sequence.request.decision for sequence in running]
    fixed = [decision for decision in decisions if decision.block_size and not decision.revisable]
    return TargetLoad(
        queue_depth=depth,
        drafting=drafting,
        fixed_drafting=min(len(fixed), drafting),
        drafter_saving=drafter_saving(forecast, engine.costs, len(running)),
        kv_pressure=engine.scheduler.pressure,
        gpus=gpus,
        drafter_gpus=drafter_gpus,
        traffic=traffic,
        costs=bypass_costs(engine.costs, context, settings.max_num_seqs, settings.token_budget, overhead_s),
    )
