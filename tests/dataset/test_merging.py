import numpy as np
import pytest

import demoreel as dr
from builders import episodes, packs
from builders.packs import ArrayColumn
from demoreel.dataset.view import view_of


@pytest.fixture
def parts(tmp_path):
    return [episodes.counting(tmp_path / task, [4], task=task) for task in ("pick", "place")]


def test_each_episode_keeps_its_text_and_gets_a_distinct_id(parts, tmp_path):  # F15
    merged = dr.merge(parts)
    for data in (merged, dr.open(dr.pack(merged, tmp_path / "out", progress=False))):
        assert [(one.id, one.task) for one in data] == [("0/demo_0", "pick"), ("1/demo_0", "place")]
    assert [one.id for one in dr.merge({"a": parts[0], "b": merged[1:]})] == ["a/demo_0", "b/1/demo_0"]


def test_splits_and_metadata_follow_their_episodes(tmp_path):
    first = packs.dataset(tmp_path)
    second = packs.dataset(tmp_path, splits={"valid": np.array([0]), "test": np.array([3])}, format="other")
    merged = dr.merge([first, second])
    splits = {name: members.tolist() for name, members in view_of(merged).source.splits.items()}
    assert splits == {"train": [0, 1, 3], "valid": [2, 4], "test": [7]}
    assert [one.meta["number"] for one in merged] == [0, 1, 2, 3] * 2
    assert (merged.format, dr.merge([first, first]).format) == ("merged", "memory")


@pytest.mark.parametrize(
    ("columns", "changes", "message"),
    [
        ({"y": ArrayColumn(np.zeros((16, 2)))}, {}, "only the first has 'x'; only the second has 'y'"),
        ({"x": ArrayColumn(np.zeros((16, 3)))}, {}, r"float64 \(2,\) named a, b in .*one.*float64 \(3,\) in .*two"),
        ({"x": ArrayColumn(np.zeros((16, 2), "f4"))}, {}, "float64.*float32"),
        ({"x": ArrayColumn(np.zeros((16, 2)), names=("b", "c"))}, {}, "named a, b.*named b, c"),
        ({"x": ArrayColumn(np.zeros((16, 2)))}, {"fps": 10.0}, "unknown and 10 fps"),
    ],
)
def test_datasets_that_differ_are_refused_naming_both(tmp_path, columns, changes, message):
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
    first = packs.dataset(tmp_path / "one", {"x": ArrayColumn(np.zeros((16, 2)), names=("a", "b"))})
    with pytest.raises(dr.DataError, match=message):
        dr.merge([first, packs.dataset(tmp_path / "two", columns, **changes)])


def test_dimension_names_are_not_lent_to_a_dataset_without_them(tmp_path):
    parts = [packs.dataset(tmp_path, {"x": ArrayColumn(np.zeros((16, 1)), names=own)}) for own in (("a",), None)]
    assert dr.merge(parts).fields["x"].names is None


@pytest.mark.parametrize("given", [[], "a path", ["a path"]])
def test_only_datasets_are_merged(given):
    with pytest.raises((TypeError, ValueError), match="merge"):
        dr.merge(given)


def test_no_merged_source_is_written_to(parts, tmp_path):  # F24
    inner = dr.open(dr.pack(parts[1], tmp_path / "second", progress=False))
    for out in (inner.path, inner.path / "below"):
        with pytest.raises(dr.DataError, match="is in the source"):
            dr.pack(dr.merge([parts[0], dr.merge([inner]).edit(trim=(1, 0))]), out, progress=False)
    assert dr.diff(parts[1], inner.path).same


def test_a_pack_notices_a_change_to_any_source_and_outlives_each(parts, tmp_path):
    dr.pack(dr.merge(parts), tmp_path / "out", progress=False)
    values = {"obs": np.ones((4, 1), "f4"), "action": np.ones((4, 1), "f4")}
    changed = episodes.dataset(tmp_path / "place", [values], task="place")
    packed = dr.open(dr.pack(dr.merge([parts[0], changed]), tmp_path / "out", progress=False))
    assert packed[1]["obs"][:, 0].tolist() == [1, 1, 1, 1]
    changed.path.unlink()
    with pytest.raises(FileExistsError, match="only copy of episode 1/demo_0"):
        dr.pack(dr.merge(parts[:1]), tmp_path / "out", progress=False)
