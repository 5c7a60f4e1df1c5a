"""Findings, as the pages are given them."""

import numpy as np
import pytest

from builders import episodes
from demoreel.dataset.view import view_of
from demoreel.tools.check.checking import check
from demoreel.tools.check.report import path_shortener
from demoreel.viewer.review import concerns, describe_findings


def idle_findings(folder, still_steps):
    """Each episode's action rests in so many steps at its start and its end, and rises in the ten between."""
    rises = [np.r_[np.zeros(first), 1:11, np.full(last, 11)] for first, last in still_steps]
    data = view_of(episodes.dataset(folder, [{"action": rise[:, None] + at} for at, rise in enumerate(rises)]))
    return [one for one in describe_findings(data, check(data))["findings"] if one["code"] == "idle"]


def test_idle_ends_are_the_steps_at_rest(tmp_path):
    found = idle_findings(tmp_path, [(5, 1), (1, 6), (4, 7), *[(1, 1)] * 4])
    spans = [[(span["step"], span["stop"]) for span in one["spans"]] for one in found]
    assert spans == [[(0, 5)], [(11, 17)], [(0, 4), (14, 21)]]
    assert found[0]["text"].startswith("It stands still")


def test_a_note_that_is_said_once_has_each_episodes_own_steps(tmp_path):
    found = idle_findings(tmp_path, [(1, 1), *[(1, 5 + more) for more in range(11)]])
    assert all(one["isShared"] for one in found)
    spans = [[one["spans"] for one in found if concerns(one, f"demo_{number}")] for number in range(12)]
    assert spans == [[], *([[{"step": 11, "stop": 16 + more}]] for more in range(11))]


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("{}/videos/a.mp4 is missing.", "videos/a.mp4 is missing."),
        ("{} lacks a file, as does {}.", "my data lacks a file, as does my data."),
    ],
)
def test_paths_are_given_from_the_datasets_folder(tmp_path, text, short):
    (root := tmp_path / "my data").mkdir()
    shorten = path_shortener(root)
    assert shorten(text.replace("{}", str(root))) == short
    assert shorten(f"{root}.old/a.mp4 is a link.") == f"{root}.old/a.mp4 is a link."
