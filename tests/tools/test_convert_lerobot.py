"""Names, values, metadata and statistics of LeRobot outputs."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import demoreel as dr
from builders import episodes
from builders.lerobot import Built

FIXTURES = Path(__file__).parents[1] / "fixtures"
both = pytest.mark.parametrize("to", ["lerobot-v3.0", "lerobot-v2.1"])


def convert(data, out, to="lerobot-v3.0", **options):
    return dr.convert(data, out, to, progress=False, **options)


def meta(out, name):
    return json.loads((Path(out) / "meta" / f"{name}.json").read_text())


def episode_stats(out):
    if (lines := Path(out) / "meta/episodes_stats.jsonl").exists():
        return [json.loads(line)["stats"] for line in lines.read_text().splitlines()]
    records = pq.read_table(Path(out) / "meta/episodes/chunk-000/file-000.parquet").to_pylist()
    found = [{} for _ in records]
    for record, stats in zip(records, found, strict=True):
        for _, name, statistic in (key.split("/") for key in record if key.startswith("stats/")):
            stats.setdefault(name, {})[statistic] = record[f"stats/{name}/{statistic}"]
    return found


def whole(data, key):
    return np.concatenate([episode[key][: len(episode)] for episode in data])


def left_out(conversion):
    return {item.what: item.why for item in conversion.left_out}


def names(conversion):
    return {field.source: field.name for field in conversion.fields}


def test_fields_take_lerobots_names(tmp_path):
    frames, vector = np.zeros((3, 16, 16, 3), np.uint8), np.zeros((3, 2))
    numbers = dict.fromkeys(["action", "obs/qpos", "obs/joint speed?", "index", "timestamp"], vector)
    cameras = dict.fromkeys(["obs/images/top", "next_obs/images/top"], frames)
    data = episodes.dataset(tmp_path, [{**numbers, **cameras, "rewards": np.zeros(3), "dones": np.zeros(3)}], fps=10)
    plan = convert(data, tmp_path / "out", dry_run=True)
    assert names(plan) == {
        "action": "action",
        "obs/qpos": "observation.state",
        "obs/joint speed?": "observation.joint speed_",
        "obs/images/top": "observation.images.top",
        "rewards": "next.reward",
        "dones": "next.done",
        "index": "index_2",
        "timestamp": "timestamp_2",
        "task": "task",
    }
    assert "next step" in left_out(plan)["next_obs/images/top"]


@pytest.mark.parametrize("name", ["index", "task", "timestamp", "a/b", "..", "{x}"])
def test_a_name_that_would_break_the_output_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="LeRobot"):
        convert(episodes.counting(tmp_path, [3], fps=10), tmp_path / "out", mapping={"obs": name})
    assert not (tmp_path / "out").exists()


@both
def test_every_kind_of_value_comes_back(tmp_path, to):
    rng = np.random.default_rng(0)
    fields = {
        "action": np.array([[0.1, 2], [np.inf, -0.0], [1e300, 5]]),
        "force": np.array([[0.1, np.nan], [np.inf, -0.0], [1e300, 5]]),
        "one": np.arange(3, dtype=np.int16)[:, None],
        "half": rng.normal(size=(3, 2)).astype(np.float16),
        "large": np.array([0, 1, 2**63 - 1]),
        "flags": rng.random((3, 2, 2)) < 0.5,
        "points": rng.normal(size=(3, 400, 3)).astype(np.float32),
        "note": np.array([b"a", "é".encode(), b""]),
    }
    data = episodes.dataset(tmp_path, [fields, fields], names={"action": ["x", "y"]}, fps=12.5, task="öffne")
    out = dr.open(convert(data, tmp_path / "out", to))
    for key in fields:
        np.testing.assert_array_equal(out[1][key][:].ravel(), data[1][key][:].ravel())
    assert (out.fps, out[1].task, out.fields["action"].names) == (12.5, "öffne", ("x", "y"))
    assert whole(out, "index").tolist() == list(range(6))
    np.testing.assert_array_equal(out[1]["timestamp"][:], np.float32([0, 0.08, 0.16]))


def test_an_action_that_holds_nan_is_refused(tmp_path):
    data = episodes.dataset(tmp_path, [{"action": np.array([[0, 1], [2, np.nan]])}], fps=10, task="wipe")
    with pytest.raises(dr.DataError, match=r"'action' is absent or NaN in 1 step \(demo_0 from step 1\)"):
        convert(data, tmp_path / "out")


@both
def test_statistics_are_exact(tmp_path, to):
    data = episodes.arm(tmp_path, lengths=[9, 1, 12, 5], camera=(16, 16), fps=10)
    out = convert(data, tmp_path / "out", to)
    for stats, part in zip([meta(out, "stats"), *episode_stats(out)], [data, *([one] for one in data)], strict=True):
        pixels = whole(part, "image").reshape(-1, 3, 1, 1) / 255
        for name, values in (("action", whole(part, "action").astype(float)), ("observation.images.image", pixels)):
            right = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
            right |= {f"q{level:02}": np.quantile(values, level / 100, axis=0) for level in (1, 10, 50, 90, 99)}
            assert stats[name].pop("count") == [sum(map(len, part))]
            assert stats[name].keys() == right.keys()
            for statistic, value in right.items():
                assert np.shape(stats[name][statistic]) == value.shape
                np.testing.assert_allclose(stats[name][statistic], value, atol=1e-12)


@both
def test_f15_statistics_of_a_merge_describe_the_output(tmp_path, to):
    parts = []
    for task in ("pick", "place"):
        source = episodes.counting(tmp_path / f"{task}.hdf5", [4], fps=10, task=task)
        parts.append(dr.open(convert(source, tmp_path / task)))
    assert [part[0]["task_index"][0] for part in parts] == [0, 0]
    out = convert(dr.merge(parts), tmp_path / "out", to)
    assert [episode.task for episode in dr.open(out)] == ["pick", "place"]
    largest = {name: stats["max"] for name, stats in meta(out, "stats").items()}
    assert (largest["task_index"], largest["episode_index"], largest["index"]) == ([1], [1], [7])
    assert episode_stats(out)[1]["index"]["min"] == [4]
    assert [meta(out, "info")[f"total_{what}"] for what in ("episodes", "frames", "tasks")] == [2, 8, 2]


@pytest.mark.parametrize(("version", "to"), [("v30", "lerobot-v3.0"), ("v21", "lerobot-v2.1")])
def test_the_metadata_has_the_form_that_lerobot_writes(tmp_path, version, to):
    source = FIXTURES / f"lerobot_{version}"
    out = convert(source, tmp_path / "out", to)
    ours, theirs = meta(out, "info"), meta(source, "info")
    for info in (ours, theirs):
        info.pop("video_files_size_in_mb", None)
        camera = info["features"]["observation.images.top"]["info"]
        for setting in ("g", "crf", "preset", "fast_decode", "video_backend", "extra_options"):
            camera.pop(f"video.{setting}", None)
    assert ours == theirs
    assert [one.meta["tasks"] for one in dr.open(out)][2] == ["pick up the cube", "put the cube down"]
    assert {*dr.open(out)[0].meta} == {*dr.open(source)[0].meta}
    for key in ("task", "task_index", "index", "frame_index", "episode_index", "timestamp"):
        np.testing.assert_array_equal(whole(dr.open(out), key), whole(dr.open(source), key))


def test_times_off_the_grid_are_kept_under_another_name(tmp_path):
    built = Built(tmp_path / "source", files=[[4]], camera=False, fps=10)
    built.set_column(0, "timestamp", [5.0, 5.11, 5.19, 5.3])
    episode = dr.open(convert(built.root, tmp_path / "out"))[0]
    assert episode["recorded_timestamp"][:].tolist() == [5.0, 5.11, 5.19, 5.3]
    np.testing.assert_array_equal(episode["timestamp"][:], np.float32([0, 0.1, 0.2, 0.3]))


@pytest.mark.parametrize("edit", [{}, {"drop_fields": ["episode_index"]}, {"trim": (0, 1)}, {"trim": (1, 0)}])
def test_times_that_were_recorded_late_are_kept_after_any_edit(tmp_path, edit):
    built = Built(tmp_path / "source", files=[[4]], camera=False, fps=10)
    built.set_column(0, "timestamp", [0.5, 0.6, 0.7, 0.8])
    data = dr.open(built.root).edit(**edit)
    episode = dr.open(convert(data, tmp_path / "out"))[0]
    np.testing.assert_array_equal(episode["recorded_timestamp"][:], data[0]["timestamp"][:])


def test_times_that_start_late_by_a_trim_are_counted_anew_also_from_a_pack(tmp_path):
    trimmed = dr.open(Built(tmp_path / "source", files=[[4]], camera=False, fps=10).root).edit(trim=(1, 0))
    packed = dr.pack(trimmed, tmp_path / "packed", progress=False)
    assert "recorded_timestamp" not in dr.open(convert(dr.open(packed), tmp_path / "out")).fields


def test_splits_are_kept_if_they_are_unbroken(tmp_path):
    built = Built(tmp_path / "source", files=[[2, 2, 2, 2]], camera=False)
    built.set_info(splits={"train": "0:3", "val": "3:4"})
    assert meta(convert(dr.open(built.root)[1:], tmp_path / "a"), "info")["splits"] == {"train": "0:2", "val": "2:3"}
    mixed = convert(dr.open(built.root).select([0, 3, 1]), tmp_path / "b")
    assert meta(mixed, "info")["splits"] == {"val": "1:2"}
    assert "the splits 'train'" in left_out(mixed)


def test_text_that_is_not_utf8_is_named(tmp_path):
    data = episodes.counting(tmp_path, [2], fps=10, task="caf\udce9")
    with pytest.raises(dr.DataError, match=r"'task' of episode demo_0 .* not UTF-8"):
        convert(data, tmp_path / "out")


def test_modality_names_each_vector_and_camera(tmp_path):
    data = episodes.arm(tmp_path, camera=(16, 16), fps=10)
    assert not (convert(data, tmp_path / "plain", "lerobot-v2.1").path / "meta/modality.json").exists()
    assert meta(convert(data, tmp_path / "out", "lerobot-v2.1", modality=True), "modality") == {
        "state": {"all": {"start": 0, "end": 7, "original_key": "observation.state"}},
        "action": {"all": {"start": 0, "end": 7, "original_key": "action"}},
        "video": {"image": {"original_key": "observation.images.image"}},
        "annotation": {"human.task_description": {"original_key": "task_index"}},
    }


def groot(root):
    built = Built(root, files=[[2, 3]], version="v2.1", camera=False)
    for file, length in enumerate([2, 3]):
        built.set_column(file, "annotation.human.other", [0] * length)
    declared = {"action": {"gripper": {"start": 1, "end": 2, "absolute": False}}, "annotation": {"human.other": {}}}
    (root / "meta/modality.json").write_text(json.dumps(declared))
    return dr.open(root)


def test_a_sources_modality_and_the_tasks_that_it_points_to_are_kept(tmp_path):
    data = groot(tmp_path / "source")[1:]
    out = convert(data, tmp_path / "out", "lerobot-v2.1", modality=True, mapping={"action": "action.joints"})
    assert meta(out, "modality")["action"]["gripper"]["absolute"] is False
    episode = dr.open(out)[0]
    np.testing.assert_array_equal(episode["action.gripper"][:], data[0]["action.gripper"][:])
    tasks = [json.loads(line)["task"] for line in (out.path / "meta/tasks.jsonl").read_text().splitlines()]
    assert (episode.task, tasks[episode["annotation.human.other"][0]]) == ("place", "pick")


def test_annotations_keep_their_texts_through_a_pack_and_are_left_out_without_them(tmp_path):
    packed = dr.open(dr.pack(groot(tmp_path / "source"), tmp_path / "pack", progress=False))
    assert dr.open(convert(packed, tmp_path / "out"))[1]["annotation.human.other.text"][0] == "pick"
    bare = packed.edit(drop_fields=["annotation.human.other.text"])
    assert "list of tasks" in left_out(convert(bare, tmp_path / "bare"))["annotation.human.other"]
