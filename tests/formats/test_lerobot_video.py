"""Which frame belongs to which row."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pytest

import demoreel as dr
from builders.lerobot import CAMERA, SIZE, Built, grey
from builders.video import grey_frames, moving_frames, played, repeat_first_frame, tag_rotation, write_video
from demoreel.dataset.view import view_of
from demoreel.media import video_decoder
from demoreel.media.resize import resize_bilinear
from demoreel.media.video_index import VideoIndex

CLIP = f"videos/{CAMERA}"


def shown(frames):
    """The number that each frame's grey level stands for."""
    return np.round(frames.mean((-3, -2, -1)) / 6).astype(int).tolist()


def rewrite(path, numbers, **options):
    write_video(path, grey_frames(grey(numbers), SIZE), **options)


def test_f6_a_start_that_is_a_rounding_error_early(tmp_path):
    built = Built(tmp_path, files=[[24, 6]])
    built.set_episode(0, {f"{CLIP}/to_timestamp": 0.7999999999999999})
    built.set_episode(1, {f"{CLIP}/from_timestamp": 0.7999999999999999})
    data = dr.open(tmp_path)
    assert (shown(data[0][CAMERA][-1]), shown(data[1][CAMERA][0])) == (23, 24)
    assert not view_of(data).source.notes


@pytest.mark.parametrize("spare_frames", [0, 1], ids=["by row", "by timestamp"])
def test_f6_a_late_float32_timestamp(tmp_path, spare_frames):
    built = Built(tmp_path, files=[[61443]], version="v2.1", camera=False)
    built.set_feature(CAMERA, dtype="video", shape=[*SIZE, 3])
    rewrite(built.video(0), range(3 + spare_frames), gop=1)
    repeat_first_frame(built.video(0), 61441)
    episode = dr.open(tmp_path)[0]
    assert abs(episode.timestamps[61441] - 61441 / 30) > 1e-4
    assert shown(episode[CAMERA][61440:]) == [0, 1, 2]


def test_as_many_frames_as_rows_pair_by_number_whatever_the_timestamps(tmp_path):
    Built(tmp_path, files=[[4]], version="v2.0").set_column(0, "timestamp", [0.05, 0.1, 0.1, 9.0])
    assert shown(dr.open(tmp_path)[0][CAMERA][:]) == [0, 1, 2, 3]


def test_a_faster_video_pairs_by_timestamp(tmp_path):
    rewrite(Built(tmp_path, files=[[3, 4]]).video(0), range(14), fps=60)
    assert [shown(episode[CAMERA][:]) for episode in dr.open(tmp_path)] == [[0, 2, 4], [6, 8, 10, 12]]


def test_episodes_in_another_order_than_their_frames(tmp_path):
    built = Built(tmp_path, files=[[2, 2]])
    built.set_episode(0, {f"{CLIP}/from_timestamp": 2 / 30, f"{CLIP}/to_timestamp": 4 / 30})
    built.set_episode(1, {f"{CLIP}/from_timestamp": 0.0, f"{CLIP}/to_timestamp": 2 / 30})
    assert shown(dr.Samples(dr.open(tmp_path), {"x": dr.Window(CAMERA)}).take(range(4))["x"]) == [2, 3, 0, 1]


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_f3_a_row_without_a_frame_is_an_error(tmp_path, version):
    rewrite(Built(tmp_path, files=[[10]], version=version).video(0), range(9))
    with pytest.warns(dr.DataWarning, match=f"'{CAMERA}' lacks frames in episode 0: .* 9 frames for the episode's 10"):
        frames = dr.open(tmp_path)[0][CAMERA]
    assert shown(frames[:9]) == list(range(9))
    with pytest.raises(dr.DataError, match=r"step 9: .*\.mp4 holds 9 frames"):
        frames[9]


def test_f3_the_next_episodes_frame_does_not_stand_in(tmp_path):
    built = Built(tmp_path, files=[[3, 2]])
    rewrite(built.video(0), [0, 1, 3, 4])
    built.set_episode(0, {f"{CLIP}/to_timestamp": 2 / 30})
    built.set_episode(1, {f"{CLIP}/from_timestamp": 2 / 30, f"{CLIP}/to_timestamp": 4 / 30})
    with pytest.warns(dr.DataWarning, match="2 frames for the episode's 3 rows"):
        data = dr.open(tmp_path)
    assert (shown(data[0][CAMERA][:2]), shown(data[1][CAMERA][:])) == ([0, 1], [3, 4])
    with pytest.raises(dr.DataError):
        data[0][CAMERA][2]


def test_a_dropped_frame_fails_its_own_row_alone(tmp_path):
    rewrite(Built(tmp_path, files=[[6]], version="v2.1").video(0), [0, 1, 3, 4, 5], ticks=[0, 1, 3, 4, 5])
    with pytest.warns(dr.DataWarning, match="5 frames for the episode's 6 rows"):
        frames = dr.open(tmp_path)[0][CAMERA]
    assert shown(frames[[0, 1, 3, 4, 5]]) == [0, 1, 3, 4, 5]
    with pytest.raises(dr.DataError, match=r"no frame at 0\.066"):
        frames[2]


def test_f4_an_episode_that_starts_past_the_end_of_its_video(tmp_path):
    Built(tmp_path, files=[[50, 10]]).set_episode(1, {f"{CLIP}/from_timestamp": 5.0, f"{CLIP}/to_timestamp": 5 + 1 / 3})
    with pytest.warns(dr.DataWarning, match=r"episode 1: .*file-000\.mp4 .* starts at 5 s, and the video is 2 s long"):
        data = dr.open(tmp_path)
    with pytest.raises(dr.DataError, match="starts at 5 s"):
        data[1][CAMERA][0]


def test_a_camera_without_files_stays_a_field(tmp_path):
    Built(tmp_path).set_feature(CAMERA, shape=[3, 480, 640])
    shutil.rmtree(tmp_path / "videos")
    with pytest.warns(dr.DataWarning, match="lacks frames in episodes 0-2"):
        data = dr.open(tmp_path)
    assert (data.fields[CAMERA].shape, data[2]["action"][0, 0]) == ((480, 640, 3), 7)
    with pytest.raises(dr.DataError, match=r"file-001\.mp4 is missing"):
        data[2][CAMERA][0]


def write_depth(built, codes, pixel_format="gray12le", given_as="gray12le"):
    frames = [av.VideoFrame.from_ndarray(np.full((64, 64), code, np.uint16), given_as) for code in codes]
    options = {"x265-params": "log-level=none:pools=none:bframes=0:lossless=1"}
    write_video(built.video(0), frames, "hevc", pix_fmt=pixel_format, options=options)


@pytest.mark.parametrize(
    ("version", "mark", "is_12_bit"),
    [
        ("v3.0", {"info": {"is_depth_map": True}}, False),
        ("v3.0", {"video_info": {"video.is_depth_map": True}}, False),
        ("v3.0", {}, True),
        ("v2.1", {"info": {"video.is_depth_map": True}}, True),
    ],
)
def test_depth_video_on_an_unknown_scale_is_refused_by_name(tmp_path, version, mark, is_12_bit):
    built = Built(tmp_path, files=[[6]], version=version)
    built.set_feature(CAMERA, **mark)
    if is_12_bit:
        write_depth(built, [1234] * 6)
    with pytest.raises(dr.DataError, match=f"'{CAMERA}' is not read as a field, because it is depth video"):
        dr.open(tmp_path)[0][CAMERA]


@pytest.mark.parametrize(
    ("declared", "distances"),
    [
        ({}, np.float32([0.01, 2.0027, 10])),
        ({"depth_unit": "mm"}, np.uint16([10, 2003, 10000])),
        ({"video.use_log": False, "video.depth_min": 1, "video.depth_max": 4}, np.float32([1, 2.0011, 4])),
    ],
)
def test_depth_video_gives_distances_on_its_declared_scale(tmp_path, declared, distances):
    built = Built(tmp_path, files=[[3]])
    built.set_feature(CAMERA, info={"is_depth_map": True, **declared})
    write_depth(built, [0, 1367, 4095])
    data = dr.open(tmp_path)
    assert (data.fields[CAMERA].kind, data.fields[CAMERA].shape) == ("depth", (64, 64, 1))
    found = data[0][CAMERA][:][:, 5, 5, 0]
    assert (found.shape, found.dtype) == (distances.shape, distances.dtype)
    np.testing.assert_allclose(found, distances, atol=1e-3)


def test_a_colour_video_among_depth_videos_gives_no_distances(tmp_path):
    built = Built(tmp_path, files=[[2], [2]])
    built.set_feature(CAMERA, shape=[64, 64, 1], info={"is_depth_map": True})
    write_depth(built, [0, 1])
    with pytest.raises(dr.DataError, match=r"file-001\.mp4 has yuv420p pixels, unlike"):
        dr.open(tmp_path)[1][CAMERA][0]


def test_behavior_1k_has_depth_on_its_own_scale_sparse_numbers_and_a_column_of_no_fixed_width(tmp_path):
    built, depth = Built(tmp_path, files=[[2, 2]], version="v2.1", camera=False), "observation.images.depth.head"
    built.set_feature("observation.task_info", dtype="float32", shape=[None])
    built.set_feature(depth, dtype="video", shape=[64, 64, 3], info={"video.is_depth_map": True})
    name = "task-{episode_chunk:04d}/episode_{episode_index:08d}"
    paths = {"data_path": f"data/{name}.parquet", "video_path": f"videos/{{video_key}}/{name}.mp4"}
    built.set_info(robot_type="R1Pro", chunks_size=10000, **paths)
    for file, number in enumerate([10, 10010]):
        built.set_column(file, "observation.task_info", [[0.5] * (3 + file)] * 2)
        built.set_column(file, "episode_index", [number] * 2)
        write_depth(built, [3050, 16383], "yuv420p10le", "gray16le")
        for old, template in zip([built.table(file), built.video(0)], paths.values(), strict=True):
            os.renames(old, tmp_path / template.format(episode_chunk=file, episode_index=number, video_key=depth))
    lines = [json.dumps({"episode_index": number, "length": 2}) for number in (10, 10010)]
    (tmp_path / "meta/episodes.jsonl").write_text("\n".join(lines))

    data = dr.open(tmp_path, split="train")
    assert [episode.id for episode in data] == ["10", "10010"] and not errors(data)
    np.testing.assert_allclose(data[1][depth][:][:, 5, 5, 0], [1, 10], rtol=0.01)
    with pytest.raises(dr.DataError, match="no fixed width: some steps have 3 values, and others 4"):
        data[0]["observation.task_info"]
    (tmp_path / "data/task-0000/episode_00000010.parquet").unlink()
    with pytest.warns(dr.DataWarning):
        assert dr.open(tmp_path).fields["observation.task_info"].shape == (4,)


def turned(root, degrees, mirrored=False):
    """A dataset whose video has a rotation tag, and its frames as a player shows them."""
    built = Built(root, files=[[2, 2]])
    write_video(built.video(0), moving_frames(4, (32, 64)), gop=2, options={"bf": "0"})
    frames = np.rot90(played(built.video(0)), degrees // 90, axes=(1, 2))
    tag_rotation(built.video(0), degrees, mirrored)
    return dr.open(root), frames[:, :, ::-1] if mirrored else frames


def every_frame(data, **window):
    return dr.Samples(data, {"x": dr.Window(CAMERA, **window)}).take(range(4))["x"]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_video_with_a_rotation_tag_is_turned(tmp_path, degrees, mirrored):
    data, frames = turned(tmp_path, degrees, mirrored)
    assert data.fields[CAMERA].shape == frames.shape[1:] and not errors(data)
    np.testing.assert_array_equal(every_frame(data), frames)


def test_a_turned_video_stays_turned_when_resized_packed_and_converted(tmp_path):
    data, frames = turned(tmp_path / "source", 90)
    np.testing.assert_array_equal(every_frame(data, size=(32, 16))[3], resize_bilinear(frames[3].copy(), (32, 16)))
    assert np.abs(every_frame(dr.open(dr.pack(data, tmp_path / "pack"))) - frames.astype(int)).mean() < 8
    for to in ("lerobot-v3.0", "lerobot-v2.1"):
        copied = dr.convert(data, tmp_path / to, to)
        assert "h264 video, copied" in [field.stored_as for field in copied.fields]
        np.testing.assert_array_equal(every_frame(dr.open(copied)), frames)
    encoded = dr.convert(data, tmp_path / "encoded", "lerobot", codec="h264", quality=95)
    assert np.abs(played(next(encoded.path.rglob("file-000.mp4"))) - frames[:2].astype(int)).mean() < 8


def test_videos_that_are_turned_differently_are_not_joined_by_copying(tmp_path):
    (first, frames), (second, others) = turned(tmp_path / "a", 90), turned(tmp_path / "b", 270)
    out = dr.open(dr.convert(dr.merge([first, second] * 8), tmp_path / "out", "lerobot"))
    np.testing.assert_array_equal(np.concatenate([one[CAMERA][:] for one in out]), np.concatenate([frames, others] * 8))


F21 = f"""
import os, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
import demoreel as dr
samples = dr.Samples(dr.open(sys.argv[1]), {{"x": dr.Window("{CAMERA}")}})
loader = dr.Loader(samples, batch_size=50, shuffle=True, threads=2)
for _ in range(3):
    frames = sum(len(batch["x"]) for batch in loader)
    print(frames, len(os.listdir("/proc/self/fd")), int(open("/proc/self/statm").read().split()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts through /proc")
def test_f21_open_files_and_memory_level_off(tmp_path):
    built = Built(tmp_path, files=[[2] * 300], version="v2.1", camera=False)
    built.set_feature(CAMERA, dtype="video", shape=[*SIZE, 3])
    rewrite(built.video(0), [0, 1])
    for episode in range(1, 300):
        shutil.copy(built.video(0), built.video(episode))
    report = subprocess.check_output([sys.executable, "-c", F21, tmp_path], text=True)
    frames, open_files, pages = np.array(report.split(), int).reshape(3, 3).T
    assert frames.tolist() == [600] * 3
    assert open_files.max() < 100
    assert pages[2] < 1.05 * pages[0]


def errors(data):
    return [(one.code, one.episode, one.step) for one in dr.check(data).findings if one.severity == "error"]


@pytest.mark.parametrize("codec", ["h264", "av1"])
@pytest.mark.parametrize(("dropped", "place"), [(2, ("0", 2)), (4, ("0", 4)), (5, ("1", 0)), (13, ("2", 3))])
@pytest.mark.filterwarnings("ignore::demoreel.DataWarning")
def test_a_frame_dropped_inside_a_shared_video_is_found_without_decoding(tmp_path, monkeypatch, codec, dropped, place):
    kept = np.delete(np.arange(15), dropped).tolist()
    rewrite(Built(tmp_path, files=[[5, 5, 5]]).video(0), kept, codec=codec, ticks=kept)
    data = dr.open(tmp_path)
    samples = dr.Samples(data, {"x": dr.Window(CAMERA)})
    assert shown(samples.take(kept)["x"]) == kept
    with pytest.raises(dr.DataError, match="4 frames for the episode's 5 rows"):
        samples[dropped]
    monkeypatch.setattr(video_decoder, "decode_frames", None)
    assert errors(data) == [("short-video", *place)]


def test_a_pack_knows_a_dropped_frame_for_what_it_is(tmp_path):
    rewrite(Built(tmp_path / "in", files=[[5]]).video(0), [0, 1, 3, 4], ticks=[0, 1, 3, 4])
    with pytest.warns(dr.DataWarning):
        packed = dr.pack(tmp_path / "in", tmp_path / "pack")
    assert errors(tmp_path / "in") == errors(packed) == [("short-video", "0", 2)]


def test_frames_that_an_edit_list_hides_are_found_missing(tmp_path):
    rewrite(Built(tmp_path, files=[[6]], version="v2.1").video(0), range(6), ticks=range(-2, 4))
    assert errors(tmp_path) == [("short-video", "0", 4)]


@pytest.mark.parametrize("name", ["lerobot_v21", "lerobot_v30", "lerobot_v30_h264", "lerobot_v30_hevc"])
def test_sound_videos_are_checked_by_their_headers_alone(monkeypatch, name):
    monkeypatch.setattr(VideoIndex, "of", None)
    assert not errors(Path(__file__).parents[1] / "fixtures" / name)


@pytest.mark.parametrize(
    ("episode", "claim", "refused"),
    [
        (2, {"file_index": 0}, "012"),
        (3, {"file_index": 0}, "03"),
        (1, {"from_timestamp": 2 / 30, "to_timestamp": 6 / 30}, "01"),
    ],
    ids=["across two", "the very same span", "by one frame"],
)
def test_episodes_that_claim_the_same_frames_are_refused(tmp_path, episode, claim, refused):
    Built(tmp_path, files=[[3, 4], [5], [3]]).set_episode(episode, {f"{CLIP}/{key}": claim[key] for key in claim})
    with pytest.warns(dr.DataWarning, match="overlaps another"):
        data = dr.open(tmp_path)
    assert errors(data) == [("wrong-rows", number, 0) for number in refused]
    for one in data:
        if one.id in refused:
            with pytest.raises(dr.DataError, match="overlaps another"):
                one[CAMERA][0]
        else:
            assert shown(one[CAMERA][:]) == one["action"][:, 0].tolist()


def test_a_repeated_episode_may_share_its_frames_and_an_end_may_be_a_frame_late(tmp_path):
    built = Built(tmp_path, files=[[2, 4], [2]])
    built.set_episode(0, {f"{CLIP}/to_timestamp": 3 / 30})
    built.set_episode(2, {f"{CLIP}/file_index": 0, f"{CLIP}/to_timestamp": 3 / 30})
    built.set_column(1, "action", [[0, 0], [1, -1]], pa.list_(pa.float32(), 2))
    assert [shown(episode[CAMERA][:]) for episode in dr.open(tmp_path)] == [[0, 1], [2, 3, 4, 5], [0, 1]]


def test_episodes_that_claim_the_same_rows_get_their_own(tmp_path):
    built = Built(tmp_path, files=[[2, 2]], camera=False)
    built.set_column(0, "index", range(4))
    for episode in range(2):
        built.set_episode(episode, {"dataset_from_index": 0, "dataset_to_index": 2})
    assert [episode["action"][:, 0].tolist() for episode in dr.open(tmp_path)] == [[0, 1], [2, 3]]
    assert errors(tmp_path) == [("wrong-rows", "1", 0)]
