"""A short run of benchmarks/repair_kills.py, whose assertions hold at whatever moment a kill comes."""

import subprocess
import sys
from pathlib import Path


def test_repair_recovers_what_a_killed_recorder_wrote_and_lerobot_goes_on_with_it():
    script = Path(__file__).parents[2] / "benchmarks" / "repair_kills.py"
    # A new recording and a resumed one. In a third, which was killed twice, the files may not tell two takes apart.
    outcome = subprocess.run([sys.executable, script, "--kills", "2"], capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr[-3000:]
