import re
import runpy
import sys
from pathlib import Path

import numpy as np

import demoreel as dr

ROOT = Path(__file__).parents[2]
RLDS, LEROBOT = ROOT / "tests/fixtures/rlds", ROOT / "tests/fixtures/lerobot_v30"


def test_each_dataset_is_masked_and_restored_in_its_own_way(monkeypatch, capsys):
    flags = ["--rlds-fps", "5", "--rlds-camera", "observation/jpeg", "--rlds-action", "action/world_vector"]
    monkeypatch.setattr(sys, "argv", ["mix_datasets.py", str(RLDS), str(LEROBOT), *flags])
    runpy.run_path(str(ROOT / "examples/mix_datasets.py"), run_name="__main__")
    printed = capsys.readouterr().out

    assert re.findall(r"(\w+) at (\d+) Hz: (\d+)", printed) == [("rlds", "5", "11"), ("lerobot", "30", "31")]
    assert re.search(r"action +\(42, 4, 7\)", printed)  # a hand's three deltas, apart from the other four
    assert re.findall(r"masked: (.*)", printed) == [
        "cameras ['wrist'], action dimensions [0 1 2 3]",
        "cameras ['scene'], action dimensions [4 5 6]",
    ]
    restored = [np.array(line.split(), float) for line in re.findall(r"as recorded: (.*)", printed)]
    for action, (path, key) in zip(restored, [(RLDS, "action/world_vector"), (LEROBOT, "action")], strict=True):
        recorded = np.concatenate([episode[key][:] for episode in dr.open(path)])
        assert np.isclose(recorded, action, rtol=0.01).all(axis=1).any()
