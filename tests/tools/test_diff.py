import json
import math
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import packs
from builders.packs import ArrayColumn
from demoreel.dataset.column import Column, starts_of
from demoreel.dataset.field import TEXT, Field
from demoreel.dataset.view import view_of


@pytest.fixture
def compare(tmp_path):
    def compare(ours, theirs, kind="numeric", **options):
        a, b = (packs.dataset(tmp_path, {"x": ArrayColumn(values, kind=kind)}) for values in (ours, theirs))
        return dr.diff(a, b, **options)

    return compare


def places(found):
    return [(one.kind, one.field, one.episode, one.step) for one in found.differences]


def test_a_damaged_dataset_equals_its_pack_and_says_what_neither_can_read(tmp_path):
    data = packs.dataset(tmp_path)[::-1]
    found = dr.diff(data, packs.open_partial(dr.pack(data, tmp_path / "out", progress=False)))
    assert (found.same, found.psnr) == (True, {"obs/camera": math.inf})
    unreadable = {key: one.unreadable for key, one in found.fields.items() if one.unreadable}
    assert unreadable == {"obs/camera": 3, "obs/depth": 2, "note": 1}
    assert found.fields["obs/state"].compared == 20


@pytest.mark.parametrize(
    ("ours", "theirs", "same"),
    [
        (np.float32(0.1), np.float64(np.float32(0.1)), True),
        (np.float32(0.1), np.float64(0.1), False),
        (np.float64(1), np.nextafter(1, 2), False),
        (np.float32("nan"), np.float64("nan"), True),
        (np.float32("nan"), np.float32(0), False),
        (np.float32("inf"), np.float32("inf"), True),
        (np.int64(2**53 + 1), np.float64(2**53), False),
        (np.int64(0), np.float64("nan"), False),
        (np.True_, np.int64(1), True),
    ],
)
def test_numbers_are_compared_exactly_whatever_their_dtype(compare, ours, theirs, same):
    a, b = np.zeros(16, ours.dtype), np.zeros((16, 1), theirs.dtype)
    a[8], b[8] = ours, theirs
    for found in (compare(a, b), compare(b, a)):
        assert places(found) == ([] if same else [("values", "x", "run_2", 2)])


def test_each_episode_is_listed_once_with_its_first_difference(compare):
    ours = np.array(["pick"] * 16, TEXT)
    found = compare(ours, np.where(np.isin(np.arange(16), [1, 3, 15]), "pick ", ours), "text")
    assert [str(one) for one in found.differences] == [
        "field x, episode run_0, step 1: 'pick' against 'pick '.",
        "field x, episode run_3, step 2: 'pick' against 'pick '.",
    ]
    assert (found.fields["x"].compared, found.fields["x"].differing) == (16, 3)


def test_depth_is_exact_and_colour_is_close(compare):  # F10
    frames = packs.frames(16)
    depth = frames[..., :1].astype("u2") * 257
    changed = depth.copy()
    changed[5, 0, 0] += 1
    assert compare(depth, depth[..., 0], "depth").same
    assert places(compare(depth, changed, "depth")) == [("values", "x", "run_1", 0)]
    found = compare(frames, frames + 2, "image")
    assert (found.same, found.psnr) == (True, {"x": pytest.approx(20 * math.log10(255 / 2))})
    assert not compare(frames, frames + 2, "image", min_psnr=45).same
    assert compare(frames[..., :1], frames[..., :1].repeat(3, axis=3), "image").same


def test_one_bad_frame_is_not_averaged_away(compare):
    frames = packs.frames(16)
    changed = frames.copy()
    changed[7] += 30
    assert places(compare(frames, changed, "image")) == [("values", "x", "run_2", 1)]


def test_swapped_colours_are_found_in_a_drab_scene_and_flips_are_named(compare):  # F8
    drab = packs.frames(16, channels=(1,)) + np.array([4, 2, 0], "u1")
    found = compare(drab, drab[..., ::-1], "image")
    assert found.psnr["x"] > 35
    assert "swapped" in found.differences[0].message
    rounded = packs.frames(16, channels=(1,)) + np.array([1, 0, 0], "u1")
    assert compare(rounded, rounded[..., ::-1], "image").same
    assert "flipped (vertical)" in compare(drab, drab[:, ::-1], "image").differences[0].message


def test_frames_are_sampled_by_seed_and_numbers_never_are(tmp_path):
    def rows_read(**options):
        columns = {"camera": ArrayColumn(packs.frames(16), kind="image"), "x": ArrayColumn(np.arange(16))}
        data = packs.dataset(tmp_path, columns)
        dr.diff(data, data, **options)
        assert set(columns["x"].rows_read) == set(range(16))
        return sorted(set(columns["camera"].rows_read))

    assert [row // 4 for row in rows_read(frames=4)] == [0, 1, 2, 3]
    assert rows_read(frames=4) == rows_read(frames=4) != rows_read(frames=4, seed=1)
    assert rows_read(frames=None) == list(range(16))


def test_a_resized_pack_is_compared_at_its_size(tmp_path):
    data = packs.dataset(tmp_path)[3:]
    found = dr.diff(data, dr.pack(data, tmp_path / "out", size=(6, 8), progress=False))
    assert (found.same, found.fields["obs/depth"].resized, found.fields["action"].resized) == (True, True, False)


def test_differences_of_layout(tmp_path):
    values = np.arange(20)
    a = {"x": ArrayColumn(values, [6, 2, 8, 4]), "y": ArrayColumn(values), "z": ArrayColumn(values, faults=[2])}
    b = {key: ArrayColumn(values, [5, 2, 8]) for key in "xzw"} | {"y": ArrayColumn(values[:, None] * [1, 1], [5, 2, 8])}
    found = dr.diff(packs.dataset(tmp_path, a, fps=10), packs.dataset(tmp_path, b, [5, 2, 8], fps=20))
    assert places(found) == [
        ("episodes", None, None, None),
        ("fps", None, None, None),
        ("length", None, "run_1", None),
        ("length", None, "run_2", None),
        ("field", "w", None, None),
        ("rows", "x", "run_0", 5),
        ("shape", "y", None, None),
        ("unreadable", "z", "run_0", 2),
    ]


def test_fields_are_matched_by_their_usual_names_unless_given(tmp_path):
    def dataset(keys, **changes):
        values = [np.ones((16, 2)), np.zeros((16, 2)), packs.frames(16), np.arange(16), np.arange(16)]
        columns = {
            key: ArrayColumn(own, kind="image" if own.ndim == 4 else "numeric")
            for key, own in zip(keys, values, strict=False)
        }
        return packs.dataset(tmp_path, columns, **changes).describe(state=keys[1])

    a = dataset(["actions", "observations/qpos", "observations/images/top"])
    keys = ["action", "observation.state", "observation.images.top", "index", "timestamp"]
    b = dataset(keys, format="lerobot", time_key="timestamp")
    found = dr.diff(a, b)
    assert [one.other for one in found.fields.values()] == ["task", *keys[:3]]
    assert (found.same, found.ignored) == (True, ["index", "timestamp"])
    assert places(dr.diff(b, a)) == [("field", "timestamp", None, None)]
    assert not dr.diff(a, b, fields={"actions": "observation.state"}).same
    with pytest.raises(dr.DataError, match="no field 'actions'"):
        dr.diff(a, b, fields={"actions": "actions"})


@pytest.mark.parametrize("options", [{"frames": 0}, {"min_psnr": float("nan")}, {"fields": {}}])
def test_a_comparison_of_nothing_is_refused(compare, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        compare(np.zeros(16), np.zeros(16), **options)


def test_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    class Zeros(Column):
        def read(self, rows, out):
            out[...] = 0

    monkeypatch.setattr("demoreel.tools.diff.usable_cores", lambda: 2)
    data = packs.dataset(tmp_path, {"x": Zeros(Field((1000,), np.dtype("f8")), starts_of([25_000]))}, [25_000])
    tracemalloc.start()
    try:
        assert dr.diff(data, data).same
        assert tracemalloc.get_traced_memory()[1] < 20e6  # of 400 MB read
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("target", ["lerobot-v3.0", "rlds", "hdf5"])
def test_an_edited_merge_equals_its_conversion(tmp_path, target):
    data = dr.open(Path(__file__).parents[1] / "fixtures" / "lerobot_v30")
    data = data.edit(drop_fields=[key for key, field in data.fields.items() if field.kind == "image"])
    view = dr.merge([data[:1].edit(trim=(1, 0)), data[2:].edit(tasks=str.upper)])
    out = dr.convert(view, tmp_path / ("out.hdf5" if target == "hdf5" else "out"), to=target, progress=False)
    found = dr.diff(view, dr.open(out))
    assert found.differences == []
    assert {"action", "task", "timestamp"} <= found.fields.keys()


def interleaved(folder, lengths=(3, 3, 3, 3), ids=("a", "b", "c", "d"), **changes):
    actions = ArrayColumn(np.arange(sum(lengths), dtype="f4")[:, None], lengths)
    splits = {"train": np.array([0, 2]), "valid": np.array([1, 3])}
    return packs.dataset(folder, {"action": actions}, lengths, ids=list(ids), fps=10, splits=splits, **changes)


@pytest.mark.parametrize("lengths", [(3, 3, 3, 3), (2, 5, 3, 4)])
def test_episodes_that_rlds_stores_by_split_are_paired_with_their_source(tmp_path, lengths):
    data = interleaved(tmp_path, lengths)
    out = dr.open(dr.convert(data, tmp_path / "out", "rlds", progress=False))
    assert [episode.meta["source_episode"] for episode in out] == ["a", "c", "b", "d"]
    found = dr.diff(data, out)
    assert (found.differences, found.reordered, found.fields["action"].compared) == ([], True, sum(lengths))
    assert dr.diff(out, data, fields={"action": "action"}).same
    assert not dr.diff(out, out).reordered
    assert places(dr.diff(data.select([1, 3]), out)) == [("episodes", None, None, None)]
    view_of(data).source.column("action").values[lengths[0] + 1] = -1
    assert places(dr.diff(data, out)) == [("values", "action", "b", 1)]


def test_repeated_source_ids_are_paired_too(tmp_path):
    data = interleaved(tmp_path, (2, 5, 3, 4), meta=lambda episode: {"source_episode": "abba"[episode]})
    assert dr.diff(data, dr.convert(data, tmp_path / "out", "rlds", progress=False)).same


def test_new_ids_that_look_like_the_recorded_ones_do_not_mislead(tmp_path):
    earlier = interleaved(tmp_path, meta=lambda episode: {"source_episode": "acbd"[episode]})
    found = dr.diff(earlier, interleaved(tmp_path))
    assert (found.same, found.reordered) == (True, False)


def test_another_order_that_no_conversion_recorded_is_a_difference(tmp_path):
    assert not dr.diff(interleaved(tmp_path), interleaved(tmp_path)[::-1]).same


def test_named_slices_that_a_conversion_leaves_out_are_no_difference(tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "lerobot_v21", tmp_path / "in")
    (root / "meta" / "modality.json").write_text(json.dumps({"action": {"first": {"start": 0, "end": 1}}}))
    data = dr.open(root)
    data = data.edit(drop_fields=[key for key, field in data.fields.items() if field.kind == "image"])
    out = dr.open(dr.convert(data, tmp_path / "out", "lerobot", progress=False))
    assert "action.first" in data.fields.keys() - out.fields.keys()
    for found in (dr.diff(data, out), dr.diff(out, data)):
        assert (found.differences, "action.first" in found.ignored) == ([], True)
