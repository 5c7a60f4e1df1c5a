"""`check` goes by what fields are known to mean, whatever they are called."""

import numpy as np

import demoreel as dr
from builders.episodes import dataset

SMOOTH = np.sin(np.arange(80)[:, None] / [11, 13])


def codes(data, key):
    return {finding.code for finding in dr.check(data).findings if finding.field == key}


def test_a_described_action_and_state_are_checked_as_such(tmp_path):
    drive = np.concatenate([np.zeros((6, 2)), SMOOTH])
    sensed = np.roll(drive, 2, axis=0)
    data = dataset(tmp_path, [{"info_drive": drive, "sensed": sensed}])
    assert not codes(data, "info_drive")
    assert codes(data.describe(action="info_drive", state="sensed"), "info_drive") == {"idle", "action-lag"}


def test_described_dimensions_say_what_may_jump(tmp_path):
    values = SMOOTH + (np.arange(80)[:, None] > 40) * [9, 0]
    data = dataset(tmp_path, [{"action": values, "hand": values}]).describe(state="hand")
    assert ("jump" in codes(data, "action"), "jump" in codes(data, "hand")) == (True, False)
    data = data.describe(dimensions={"action": "velocity, joint", "hand": "2 position joints"})
    assert ("jump" in codes(data, "action"), "jump" in codes(data, "hand")) == (False, True)


def test_a_length_does_not_wrap(tmp_path):
    data = dataset(tmp_path, [{"action": (np.arange(80.0)[:, None] * 5) % 360}])
    assert "angle-wrap" in codes(data.describe(units={"action": "deg"}), "action")
    assert codes(data.describe(units={"action": "mm"}), "action") == {"jump"}
