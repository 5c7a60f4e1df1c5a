"""A short run of benchmarks/repair_kills.py."""

import subprocess
import sys
from pathlib import Path


def test_repair_gives_no_wrong_value_of_a_killed_recording_and_lerobot_goes_on_with_it():
    """A few moments leave too little to prove an episode. tests/tools/repair holds what must come back of others."""
    script = Path(__file__).parents[2] / "benchmarks" / "repair_kills.py"
    outcome = subprocess.run([sys.executable, script, "--kills", "3"], capture_output=True, text=True, check=False)
    assert "recovered exactly. 0 trials failed." in outcome.stdout, outcome.stdout + outcome.stderr[-3000:]
    assert "recovered [0, 1" in outcome.stdout  # the run that was finished before the second kill
