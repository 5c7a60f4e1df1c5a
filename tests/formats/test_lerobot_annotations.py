"""Depth, language and the columns whose numbers stand for texts: through windows, merges, packs and conversions."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import demoreel as dr
from builders import episodes
from builders.lerobot import Built
from demoreel.dataset.field import format_dimensions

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
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.reshape(theirs.shape), theirs, atol=1e-6 * (key == FAR))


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


def test_a_file_of_subtasks_in_another_layout_is_no_damage(tmp_path):
    built = Built(tmp_path, files=[[2]], camera=False)
    (tmp_path / "meta/subtasks.jsonl").write_text('{"episode_index": 0, "spans": [[0, 2, "reach"]]}')
    assert "subtask" not in dr.open(tmp_path).fields
    built.set_column(0, "subtask_index", [0, 1])
    with pytest.raises(dr.DataError, match=r"no list of texts: .*subtasks\.jsonl"):
        dr.open(tmp_path)[0]["subtask"]


def test_each_column_that_points_into_the_tasks_has_its_text(tmp_path):
    data = with_task_columns(tmp_path, ["tidy up", "good"])
    texts = {key: data[1][key][0] for key, field in data.fields.items() if field.kind == "text"}
    assert texts == {"task": "place", "coarse_task": "tidy up", "quality": "good", "annotation.valid.text": "good"}


def convert(data, out, to="lerobot-v3.0", **options):
    return dr.convert(data, out, to, progress=False, **options)


def features(conversion):
    return json.loads((conversion.path / "meta/info.json").read_text())["features"]


def packed(data, out):
    return dr.open(dr.pack(data, out, progress=False))


def test_depth_and_language_are_converted_without_loss(tmp_path):
    out = convert(dr.merge([dr.open(ANNOTATED)[2:], dr.open(ANNOTATED)[:2]]), tmp_path / "out")
    assert_as_lerobot_reads(dr.open(out), np.roll(np.arange(16), 6))
    source = json.loads((ANNOTATED / "meta/info.json").read_text())["features"]
    assert {key: one["dtype"] for key, one in features(out).items()} == {key: source[key]["dtype"] for key in source}

    again = convert(dr.open(out), tmp_path / "again")
    assert {field.name: field.stored_as for field in again.fields}[NEAR] == "hevc video, copied, in mm"
    assert_as_lerobot_reads(dr.open(again), np.roll(np.arange(16), 6))


def test_depth_and_language_are_packed_without_loss(tmp_path):
    data = dr.open(ANNOTATED)
    pack = packed(data, tmp_path / "pack")
    for key in (NEAR, FAR, EXACT, *LANGUAGE):
        np.testing.assert_array_equal(whole(pack, key), whole(data, key), strict=True)
    assert features(convert(pack, tmp_path / "out"))["language_persistent"]["dtype"] == "language"


def test_depth_and_language_go_through_version_2(tmp_path):
    assert_as_lerobot_reads(older := dr.open(convert(dr.open(ANNOTATED), tmp_path / "older", "lerobot-v2.1")))
    assert_as_lerobot_reads(dr.open(newer := convert(older, tmp_path / "newer")))
    assert features(newer)["language_events"]["dtype"] == "language"


@pytest.mark.parametrize(
    "edit", [{"trim": (2, 0)}, {"trim": (0, 2)}, {"resample": 10}, {"resample": 20}], ids=lambda edit: str(edit)
)
def test_messages_hold_for_the_same_steps_after_an_edit(tmp_path, edit):
    data = dr.open(ANNOTATED).edit(drop_fields=[NEAR, FAR, EXACT, "action"], **edit)
    out = dr.open(convert(data, tmp_path / "out"))
    assert whole(out, "subtask").tolist() == whole(data, "subtask").tolist()
    assert "gieße ein" in whole(out, "subtask")


@pytest.mark.parametrize(
    ("value", "unit"),
    [
        (np.float32(0.75), "m"),
        (np.float32(75), "mm"),
        (np.uint16(750), "mm"),
        (np.float32(0.75), None),
        (np.uint16(7500), None),
    ],
)
def test_converted_depth_declares_its_unit_and_guesses_none(tmp_path, value, unit):
    data = episodes.dataset(tmp_path, [{"action": np.zeros((2, 2)), "obs/depth": np.full((2, 5, 6), value)}], fps=10)
    out = convert(data.describe(units={"obs/depth": unit}) if unit else data, tmp_path / "out")
    key = "observation.images.depth"
    assert features(out)[key]["info"] == {"is_depth_map": True} | ({"depth_unit": unit} if unit else {})
    assert dr.open(out).fields[key].kind == "depth"
    assert (dr.open(out).fields[key].unit, dr.open(out)[0][key][0].max()) == (unit, value)


def test_depth_in_two_units_does_not_merge():
    data = dr.open(ANNOTATED)
    with pytest.raises(dr.DataError, match=r"in m .*in mm"):
        dr.merge([data, data.describe(units={FAR: "mm"})])


@pytest.mark.parametrize("through", ["nothing", "a pack", "lerobot-v3.0", "lerobot-v2.1", "a pack, then lerobot"])
def test_merged_subtask_numbers_keep_their_texts(tmp_path, through):
    data = dr.merge(
        [with_subtasks(tmp_path / name, texts.split()) for name, texts in [("a", "reach grasp"), ("b", "lift reach")]]
    )
    data = packed(data, tmp_path / "pack") if "pack" in through else data
    if "lerobot" in through:
        data = dr.open(convert(data, tmp_path / "out", through.split()[-1]))
        listed = pq.read_table(tmp_path / "out/meta/subtasks.parquet").to_pydict()
        assert listed == {"subtask_index": [0, 1, 2], "subtask": ["reach", "grasp", "lift"]}
        assert "subtask" not in pq.read_schema(next((tmp_path / "out/data").rglob("*.parquet"))).names
    assert whole(data, "subtask").tolist() == ["reach", "grasp", "grasp", "", "lift", "reach", "reach", ""]
    assert whole(data, "subtask_index").tolist() == [0, 1, 1, -1, 2, 0, 0, -1]


def test_an_output_with_subtasks_can_be_overwritten(tmp_path):
    convert(with_subtasks(tmp_path / "a", ["reach", "grasp"]), tmp_path / "out")
    out = convert(with_subtasks(tmp_path / "b", ["lift", "drop"]), tmp_path / "out", overwrite=True)
    assert dr.open(out)[0]["subtask"][0] == "lift"


def test_merged_columns_that_point_into_the_tasks_keep_their_texts(tmp_path):
    parts = [with_task_columns(tmp_path / "a", ["tidy up", "good"]), with_task_columns(tmp_path / "b", ["cook", "bad"])]
    out = convert(dr.merge(parts).edit(drop_fields=["annotation.age"]), tmp_path / "out")
    tasks = pq.read_table(out.path / "meta/tasks.parquet")["task"].to_pylist()
    keys = ["task_index", "coarse_task_index", "quality_index", "annotation.valid"]
    assert [[tasks[episode[key][0]] for key in keys] for episode in dr.open(out)] == [
        [task, goal, quality, quality]
        for goal, quality in [("tidy up", "good"), ("cook", "bad")]
        for task in ("pick", "place")
    ]


def test_a_number_that_stands_for_several_texts_is_not_changed_by_a_merge(tmp_path):
    for name, texts in (("a", "wxyz"), ("b", "abcd")):
        built = Built(tmp_path / name, files=[[2, 2]], camera=False)
        built.set_column(0, "stage_index", [0, 1, 0, 1])
        built.set_column(0, "stage", list(texts))
    assert whole(dr.merge([dr.open(tmp_path / name) for name in "ab"]), "stage_index").tolist() == [0, 1] * 4


def test_modality_tells_what_dimensions_mean(tmp_path):
    built = Built(tmp_path, files=[[2]], camera=False)
    built.set_column(0, "action", [[0.0] * 12] * 2)
    entries = {
        "eef": {"start": 0, "end": 3, "absolute": False},
        "turn": {"start": 3, "end": 6, "absolute": False, "rotation_type": "axis_angle"},
        "gripper": {"start": 6, "end": 7, "absolute": True},
        "base": {"start": 7, "end": 11, "rotation_type": "quaternion"},
        "mode": {"start": 11, "end": 12},
    }
    (tmp_path / "meta/modality.json").write_text(json.dumps({"action": entries}))
    fields = dr.open(tmp_path).fields
    assert (
        format_dimensions(fields["action"].dimensions) == "3 delta, delta rotvec, position gripper, 4 rotation, unknown"
    )
    assert format_dimensions(fields["action.turn"].dimensions) == "delta rotvec"


def test_a_written_modality_lists_a_gripper_of_one_value(tmp_path):
    built = Built(tmp_path / "source", files=[[2]], camera=False)
    built.set_column(0, "action.gripper", [0.0, 1.0])
    out = convert(dr.open(built.root), tmp_path / "out", "lerobot-v2.1", modality=True)
    listed = json.loads((out.path / "meta/modality.json").read_text())["action"]
    assert listed["gripper"] == {"start": 0, "end": 1, "original_key": "action.gripper"}
