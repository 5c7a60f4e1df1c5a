"""Depth, language and the columns whose numbers stand for texts: through windows, merges, packs and conversions."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import demoreel as dr
from builders.lerobot import Built

ANNOTATED = Path(__file__).parents[1] / "fixtures" / "lerobot_v30_annotated"
NEAR, FAR, EXACT = (f"observation.images.{name}" for name in ("near", "far", "exact"))
LANGUAGE = ["language_persistent", "language_events", "subtask"]


def whole(data, key):
    return np.concatenate([episode[key][:] for episode in data])


def as_lerobot_reads(key):
    with np.load(ANNOTATED / "expected.npz") as arrays:
        return np.concatenate([arrays[f"{episode}:{key}"] for episode in range(3)])


def assert_as_lerobot_reads(data, rows=slice(None)):
    assert [data.fields[key].unit for key in (NEAR, FAR, EXACT)] == ["mm", "m", "m"]
    for key in LANGUAGE:
        assert whole(data, key).tolist() == as_lerobot_reads(key)[rows].tolist()
    for key in (NEAR, FAR, EXACT):  # an exponential in float32 may differ in its last bit
        ours, theirs = whole(data, key), as_lerobot_reads(key)[rows]
        np.testing.assert_allclose(ours.reshape(theirs.shape), theirs, atol=1e-6 * (key == FAR), strict=True)


def test_depth_and_language_read_as_in_lerobot():
    data = dr.open(ANNOTATED)
    assert_as_lerobot_reads(data)
    assert not [finding for finding in dr.check(data, deep=True).findings if finding.severity == "error"]


def test_depth_and_language_in_windows():
    windows = {"depth": dr.Window(NEAR, offsets=[0, 1], size=(8, 10)), "said": dr.Window("subtask", offsets=[-3, 0, 1])}
    sample = dr.Samples(dr.open(ANNOTATED), windows)[3]
    assert list(sample["said"]) == ["", "boil", "gieße ein"]
    np.testing.assert_array_equal(sample["depth"], as_lerobot_reads(NEAR)[3:5, ::8, ::8], strict=True)


def test_language_columns_without_any_message(tmp_path):
    built = Built(tmp_path, files=[[2], [1]], camera=False)
    built.set_column(0, "language_events", [[], None])
    built.set_column(1, "language_events", [[{"role": "user", "tool_calls": ['{"name": "say"}']}]])
    first, second, third = map(json.loads, whole(dr.open(tmp_path), "language_events"))
    assert (first, second, third[0]["tool_calls"], third[0]["content"]) == ([], [], [{"name": "say"}], None)


def with_subtasks(root, texts, numbers=(0, 1, 1, -1)):
    Built(root, files=[[2, 2]], camera=False).set_column(0, "subtask_index", numbers)
    pq.write_table(pa.table({"subtask_index": range(len(texts)), "subtask": texts}), root / "meta/subtasks.parquet")
    return dr.open(root)


def with_task_columns(root, tasks):
    """As Galaxea and GR00T write them."""
    built = Built(root, files=[[2, 2]], camera=False)
    for key, number in {"coarse_task_index": 2, "quality_index": 3, "annotation.valid": 3, "annotation.age": 9}.items():
        built.set_column(0, key, [number] * 4)
    pq.write_table(pa.table({"task_index": range(4), "task": ["pick", "place", *tasks]}), root / "meta/tasks.parquet")
    return dr.open(root)


def test_a_subtask_index_has_its_text(tmp_path):
    data = with_subtasks(tmp_path / "a", ["reach", "grasp"])
    assert whole(data, "subtask").tolist() == ["reach", "grasp", "grasp", ""]
    assert with_subtasks(tmp_path / "a2", ["lift", "drop"])[0]["subtask"][0] == "lift"
    with pytest.raises(dr.DataError, match=r"subtasks\.parquet has no subtask 1"):
        with_subtasks(tmp_path / "b", ["reach"])[0]["subtask"][1]


def test_each_column_that_points_into_the_tasks_has_its_text(tmp_path):
    data = with_task_columns(tmp_path, ["tidy up", "good"])
    texts = {key: data[1][key][0] for key, field in data.fields.items() if field.kind == "text"}
    assert texts == {"task": "place", "coarse_task": "tidy up", "quality": "good", "annotation.valid.text": "good"}
