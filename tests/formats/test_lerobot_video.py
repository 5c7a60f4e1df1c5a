"""Which frame belongs to which row."""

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
from builders.video import grey_frames, repeat_first_frame, write_video
from demoreel.media import video_decoder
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
    assert not data._source.notes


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


@pytest.mark.parametrize("mark", [{"info": {"is_depth_map": True}}, {"video_info": {"video.is_depth_map": True}}, {}])
def test_f10_depth_video_is_refused_by_name(tmp_path, mark):
    built = Built(tmp_path, files=[[6]])
    built.set_feature(CAMERA, **mark)
    if not mark:
        frames = [av.VideoFrame.from_ndarray(np.full((64, 64), 1234, np.uint16), "gray16le") for _ in range(6)]
        write_video(built.video(0), frames, "hevc", pix_fmt="gray12le")
    with pytest.raises(dr.DataError, match=f"'{CAMERA}' is not read as a field, because it is depth video"):
        dr.open(tmp_path)[0][CAMERA]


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
