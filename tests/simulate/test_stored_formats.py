"""The files in `samples/`, one for each version of a format, must open whole."""

from pathlib import Path

import pytest

from leadout.tools.simulate.profile import read_profile
from leadout.tools.simulate.report import SimulationReport
from tests.stored_formats import assert_opens_whole

SAMPLES = Path(__file__).with_name("samples")


@pytest.mark.parametrize("name", ["cost_profile.json", "cost_profile_v2.json"])
def test_a_cost_profile_survives_a_round_trip(name):
    path = SAMPLES / name
    assert_opens_whole(read_profile(path), path.read_text())


def test_a_simulation_report_survives_a_round_trip():
    stored = (SAMPLES / "simulation_report.json").read_text()
    assert_opens_whole(SimulationReport.model_validate_json(stored), stored)
