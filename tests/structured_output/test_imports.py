import subprocess
import sys

SCRIPT = """
import sys
sys.modules["llguidance"] = None
import leadout.engine.llm, leadout.engine.selftest.plan
"""


def test_the_engine_and_its_self_test_import_without_llguidance():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
