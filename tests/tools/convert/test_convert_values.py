"""What RLDS and HDF5 outputs hold, and what they name as left out."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

import demoreel as dr
from builders import conversions, hdf5, packs
from builders.conversions import STEPS, assert_same_values, every_kind
from builders.packs import LENGTHS, ArrayColumn, frames
from demoreel.dataset.column import Gap
from demoreel.dataset.field import TEXT
from demoreel.dataset.view import view_of
from demoreel.errors import Problem

FIXTURES = Path(__file__).parents[2] / "fixtures"
both = pytest.mark.parametrize("to", ["rlds", "hdf5"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def names(result):
    return {mapped.source: mapped.name for mapped in result.fields}


def left_out(result):
    return {item.what: item.why for item in result.left_out}


def with_action(folder, columns, **changes):
    return packs.dataset(folder, {"action": ArrayColumn(np.arange(STEPS)), **columns}, **changes)


@both
def test_every_kind_of_field_comes_back(tmp_path, out, to):
    data = every_kind(tmp_path)
    result = dr.convert(data, out, to)
    assert list(names(result)) == list(data.fields)
    assert {mapped.source for mapped in result.fields if mapped.lossy} <= {"obs/camera", "obs/grey_image"}
    written = dr.open(result)
    assert len(written) == len(data)
    for episode in written:
        (source,) = data.select([episode.meta["source_episode"]])
        assert episode.task == source.task
        for mapped in result.fields:
            assert written.fields[mapped.key].kind == data.fields[mapped.source].kind
            assert_same_values(episode[mapped.key][:], source[mapped.source][:], mapped.lossy)


@both
def test_splits_and_episode_metadata_carry_over(tmp_path, out, to):
    dr.convert(every_kind(tmp_path), out, to)
    for split, numbers in conversions.SPLITS.items():
        for episode, number in zip(dr.open(out, split=split), numbers.tolist(), strict=True):
            got, want = dict(episode.meta), conversions.meta(number)
            got["scene"] = json.loads(got["scene"])
            packs.assert_identical({key: got[key] for key in want}, want)


@both
def test_awkward_metadata_becomes_json(tmp_path, out, to):
    def meta(episode):
        return {**packs.META, "ragged": np.zeros(episode + 1), "a": 1, "a/b": 2, **({"rare": 5} if episode else {})}

    dr.convert(with_action(tmp_path, {}, meta=meta), out, to)
    got = dr.open(out)[1].meta
    assert json.loads(got["plain"]) == packs.META["plain"]
    assert (got["a/b"], got["rare"]) == (2, "5" if to == "rlds" else 5)


@pytest.mark.parametrize(
    ("to", "expected"),
    [
        (
            "rlds",
            ["steps/action", "steps/observation/state", "steps/observation/cam_high", "steps/language_instruction"],
        ),
        ("hdf5", ["actions", "obs/state", "obs/cam_high", "task"]),
    ],
)
def test_usual_names(tmp_path, out, to, expected):
    data = dr.open(hdf5.aloha(tmp_path / "episode_0.hdf5"), task="wave")
    keys = ["action", "observations/qpos", "observations/images/cam_high", "task"]
    assert names(dr.convert(data, out, to)) == dict(zip(keys, expected, strict=True))


def test_in_rlds_a_whole_keeps_its_name_beside_its_parts(tmp_path, out):
    keys = ["action.arm", "observation.state", "observation.state.arm"]
    data = with_action(tmp_path, {key: ArrayColumn(np.zeros((STEPS, 2))) for key in keys})
    written = [mapped.key for mapped in dr.convert(data, out, "rlds", dry_run=True).fields]
    assert written[1:] == ["action", "action_dict/arm", "observation/state", "observation/state_arm"]


@both
def test_the_mapping_can_be_overridden(tmp_path, out, to):
    result = dr.convert(every_kind(tmp_path), out, to, mapping={"half": "extra/half", "obs/touch": None})
    assert left_out(result)["obs/touch"] == "as asked"
    assert "extra/half" in dr.open(out).fields
    assert not any("touch" in key for key in dr.open(out).fields)


@both
@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"hafl": "x"}, "Did you mean 'half'"),
        ({"half": "x", "done": "x"}, "would both be"),
        ({"half": "whole"}, "both a field and the group"),
        ({"half": "a//b"}, "path within"),
        ({"half": 3}, "Give a name"),
    ],
)
def test_a_bad_mapping_is_refused(tmp_path, out, to, mapping, message):
    with pytest.raises((ValueError, dr.DataError), match=message):
        dr.convert(every_kind(tmp_path), out, to, mapping=mapping)


@both
def test_what_cannot_be_held_is_named(tmp_path, out, to, capsys):
    columns = {
        "obs/state": ArrayColumn(np.arange(STEPS + 4), np.add(LENGTHS, 1)),
        "phase": ArrayColumn(np.ones(STEPS, complex)),
        "count": ArrayColumn(np.arange(STEPS), absent=[2], faults=[2]),
        "unfilmed": ArrayColumn(frames(STEPS), gaps=dict.fromkeys(range(4), Gap(0, Problem("It has no files.")))),
    }
    data = with_action(tmp_path, columns, unread={"audio": "it is sound"})
    expected = {"the last row of obs/state", "phase", "count", "unfilmed", "audio"}
    result = dr.convert(data, out, to)
    assert expected <= set(left_out(result))
    printed = capsys.readouterr().err
    assert all(f"  {what}: " in printed for what in expected)
    assert dr.open(out)[1][result.fields[-1].key][:].tolist() == [6]
    with pytest.raises(dr.DataError, match="'phase' cannot be written as"):
        dr.convert(data, out, to, mapping={"phase": "angle"})


@both
def test_a_damaged_dataset_converts_without_its_broken_episodes(tmp_path, out, to):
    data = with_action(tmp_path, {"x": ArrayColumn(np.arange(STEPS), gaps={2: Gap(4, Problem("x.bin is cut off."))})})
    with pytest.raises(dr.DataError, match=r"'x' lacks steps in 1 episode \(run_2\): x.bin is cut off"):
        dr.convert(data, out, to)
    dr.convert(data.select([3, 0]), out, to)
    assert [episode["x"][0] for episode in dr.open(out)] == [13, 0]


@both
@pytest.mark.parametrize(("stored", "order"), [((255, 0, 0), None), ((0, 0, 255), "bgr")])
def test_red_stays_red_whichever_order_it_was_stored_in(tmp_path, out, to, stored, order):
    source = hdf5.aloha(tmp_path / "episode_0.hdf5", jpegs=[hdf5.jpeg(stored, quality) for quality in (80, 100)])
    result = dr.convert(dr.open(source, channel_order=order), out, to)
    (camera,) = (mapped.key for mapped in result.fields if mapped.field.kind == "image")
    assert np.abs(dr.open(out)[0][camera][:] - np.array([255, 0, 0])).max() <= 4


@both
@pytest.mark.parametrize("size", [None, (3, 4)])
def test_depth_stays_exact(tmp_path, out, to, size):
    options = {"codec": "jpeg", "quality": 60} if to == "rlds" else {}
    result = dr.convert(every_kind(tmp_path), out, to, size=size, **options)
    (key,) = (mapped.key for mapped in result.fields if mapped.source == "obs/depth")
    depth = dr.open(out)[0][key][:]
    assert (depth.dtype, depth.shape[1:3]) == (np.uint16, size or (6, 8))
    assert set(depth.flat) == set(conversions.DEPTHS[1::2] if size else conversions.DEPTHS)


def stored_frames(path, key, count):
    return [bytes(data) for data in view_of(dr.open(path)).source.column(key).encoded(np.arange(count))]


@pytest.mark.parametrize(("options", "is_copied"), [({}, True), ({"quality": 70}, False), ({"codec": "png"}, False)])
def test_jpeg_frames_are_copied_into_rlds(tmp_path, out, options, is_copied):
    jpegs = [hdf5.jpeg((200, 30, 9 * step), 50 + step) for step in range(5)]
    result = dr.convert(hdf5.aloha(tmp_path / "episode_0.hdf5", jpegs=jpegs), out, "rlds", **options)
    assert (stored_frames(out, "observation/cam_high", 5) == jpegs) == is_copied
    assert ("JPEG, copied" in str(result)) == is_copied


def test_a_cut_off_frame_is_not_copied(tmp_path, out):
    jpegs = [hdf5.jpeg((200, 30, step)) for step in range(5)]
    jpegs[3] = jpegs[3][:-12]
    with pytest.raises(dr.DataError, match="episode_0, step 3"):
        dr.convert(hdf5.aloha(tmp_path / "episode_0.hdf5", jpegs=jpegs), out, "rlds")


def test_rlds_to_rlds_keeps_keys_and_frames(out):
    source = dr.open(FIXTURES / "rlds")
    result = dr.convert(source, out, "rlds", compare_all=True)
    assert set(dr.open(out).fields) == set(source.fields)
    assert [mapped.source for mapped in result.fields if mapped.lossy] == ["observation/jpeg"]
    assert set(left_out(result)) == {"language_instruction"}
    for key in ("observation/jpeg", "observation/png", "observation/depth_uint16"):
        assert stored_frames(out, key, 8) == stored_frames(source.path, key, 8)


def test_first_and_last_flags_and_the_task_follow_edits(out):
    data = dr.open(FIXTURES / "rlds", task="wave").select(lambda episode: len(episode) > 2).edit(trim=(1, 1))
    dr.convert(data, out, "rlds")
    for episode, source in zip(dr.open(out), data, strict=True):
        assert np.flatnonzero(episode["is_first"][:]).tolist() == [0]
        assert np.flatnonzero(episode["is_last"][:]).tolist() == [len(episode) - 1]
        assert episode.task == "wave"
        assert episode["source_language_instruction"][0] == source["language_instruction"][0]


def test_rlds_holds_each_episode_once_when_splits_overlap(tmp_path, out):
    splits = {"few": np.array([0, 1]), "all": np.array([3]), "train": np.array([1, 2])}
    result = dr.convert(with_action(tmp_path, {}, splits=splits), out, "rlds")
    assert "the split 'few'" in left_out(result)
    held = {name: [episode.meta["number"] for episode in dr.open(out, split=name)] for name in dr.open(out).splits}
    assert held == {"all_2": [3], "train": [1, 2], "other": [0]}


def test_rlds_takes_its_name_and_version_from_the_path(tmp_path):
    path = dr.convert(with_action(tmp_path, {}), tmp_path / "My Arm" / "2.1.0", "rlds").path
    info = json.loads((path / "dataset_info.json").read_text())
    assert (info["name"], info["version"]) == ("my_arm", "2.1.0")
    assert {file.name for file in path.glob("*record*")} == {"my_arm-train.tfrecord-00000-of-00001"}


def test_hdf5_counts_and_rate_describe_the_output(tmp_path, out):
    data = dr.open(hdf5.robomimic(tmp_path / "demo.hdf5"), task="lift").select([2, 0]).edit(resample=10)
    dr.convert(data, out, "hdf5")
    assert dr.open(out).fps == 10
    with h5py.File(out) as file:
        assert [file[f"data/demo_{n}"].attrs["num_samples"] for n in (0, 1)] == [len(episode) for episode in data]
        assert file["data"].attrs["total"] == sum(map(len, data))
        assert json.loads(file["data"].attrs["env_args"])["env_name"] == "Lift"
        assert json.loads(file["data/demo_1"].attrs["ep_meta"]) == {"lang": "lift"}


def test_hdf5_keeps_dimension_names_and_large_metadata(tmp_path, out):
    dr.convert(every_kind(tmp_path, meta=lambda _: {"mesh": np.arange(20_000)}), out, "hdf5")
    assert dr.open(out).fields["actions"].names == ("x", "y")
    assert dr.open(out)[0].meta["mesh"][-1] == 19_999


@both
def test_text_that_is_not_utf8_comes_back(tmp_path, out, to):
    dr.convert(with_action(tmp_path, {"note": ArrayColumn(np.full(STEPS, "a\udcff", TEXT), kind="text")}), out, to)
    assert dr.open(out)[0]["note"][0] == "a\udcff"


def test_text_that_hdf5_would_cut_is_refused(tmp_path, out):
    data = with_action(tmp_path, {"note": ArrayColumn(np.array(["a\0b"] * STEPS, TEXT), kind="text")})
    with pytest.raises(dr.DataError, match="'note' of episode run_0 has text with a zero byte"):
        dr.convert(data, out, "hdf5")


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("rdls", {}, "Did you mean 'rlds'"),
        ("hdf5", {"codec": "png"}, "no option for codec"),
        ("rlds", {"keyframe_interval": 2}, "no option for keyframe interval"),
        ("rlds", {"codec": "h264"}, "'jpeg' or 'png'"),
        ("rlds", {"quality": 0}, "from 1 to 100"),
        ("rlds", {"quality": 0.5}, "whole number"),
        ("rlds", {"size": 5}, "height, width"),
        ("hdf5", {"fps": -1}, "positive"),
    ],
)
def test_bad_options_are_refused(tmp_path, out, to, options, message):
    with pytest.raises(ValueError, match=message):
        dr.convert(every_kind(tmp_path), out, to, **options)


def test_a_rate_is_asked_for_and_not_guessed(tmp_path, out):
    source = hdf5.aloha(tmp_path / "episode_0.hdf5")
    with pytest.raises(dr.DataError, match="fps="):
        dr.convert(source, out, "lerobot")
    assert dr.open(dr.convert(dr.open(source), out, "hdf5", fps=50)).fps == 50
