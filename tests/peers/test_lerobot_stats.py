"""LeRobot loads and merges a statistics file that demoreel wrote."""

from pathlib import Path

import numpy as np
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.io_utils import load_stats

from demoreel.tools.stats.compute import stats
from demoreel.tools.stats.files import save_stats

DATASET = Path(__file__).parents[1] / "fixtures" / "lerobot_v30"


def test_lerobot_reads_our_statistics(tmp_path):
    keys = ["action", "next.reward", "observation.images.wrist"]
    save_stats(stats(DATASET, keys), tmp_path / "meta" / "stats.json", "lerobot")
    ours, theirs = load_stats(tmp_path), load_stats(DATASET)
    merged = aggregate_stats([ours, theirs])
    for key in keys:
        assert {name: ours[key][name].shape for name in ours[key]} == {
            name: theirs[key][name].shape for name in theirs[key]
        }
        np.testing.assert_allclose(merged[key]["mean"], theirs[key]["mean"], rtol=1e-5, atol=1e-6)
