"""What leadout 0.1.0 wrote, in `samples/`, must open whole and be written again byte for byte."""

from pathlib import Path

from leadout.tools.simulate.profile import read_profile
from leadout.tools.simulate.report import SimulationReport

SAMPLES = Path(__file__).with_name("samples")


def test_a_cost_profile_survives_a_round_trip():
    path = SAMPLES / "cost_profile.json"
    assert read_profile(path).model_dump_json() + "\n" == path.read_text()


def test_a_simulation_report_survives_a_round_trip():
    stored = (SAMPLES / "simulation_report.json").read_text()
    assert SimulationReport.model_validate_json(stored).model_dump_json(indent=1) + "\n" == stored
