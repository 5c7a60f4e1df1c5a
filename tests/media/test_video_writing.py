from itertools import pairwise

import av
import numpy as np
import pytest

from builders.video import grey_frames, moving_frames, played, write_video
from demoreel.media.video_decoder import decode_frames
from demoreel.media.video_encoder import ENCODERS, Clip, Encoding, encode_video, frame_rate, join_clips
from demoreel.media.video_index import VideoIndex
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile


def indexed(path):
    return VideoIndex.of(SourceFile.at(path), Cache(path))


def encoded(path, clips, codec="h264", fps=30, interval=2):
    with path.open("w+b") as out:
        encode_video(out, clips, clips[0].shape[1:3], fps, Encoding(codec, 20, interval))
        assert out.tell() == out.seek(0, 2)
    return indexed(path)


def joined(path, cuts, fps=30):
    with path.open("w+b") as out:
        join_clips(out, cuts, fps, max(cut.delay for cut in cuts))
    return indexed(path)


def test_tiny_frames_are_encoded_whatever_the_threads(tmp_path):
    with (tmp_path / "a.mp4").open("w+b") as out:
        encode_video(out, [np.full((3, 16, 16, 3), 90, np.uint8)], (16, 16), 10, Encoding("av1", 20, 2), threads=4)
    np.testing.assert_allclose(np.stack(list(decode_frames(indexed(tmp_path / "a.mp4"), range(3)))), 90, atol=4)


@pytest.mark.parametrize("codec", ENCODERS)
def test_colours_come_back(tmp_path, codec):
    colours = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [0, 0, 0], [255, 255, 255], [200, 120, 40]], np.uint8)
    frames = np.broadcast_to(colours[:, None, None], (len(colours), 64, 80, 3))
    video = encoded(tmp_path / "a.mp4", [frames], codec)
    np.testing.assert_allclose(np.stack(list(decode_frames(video, range(len(frames))))), frames.astype(int), atol=4)


@pytest.mark.parametrize("codec", ENCODERS)
@pytest.mark.parametrize("interval", [1, 2, 10])
def test_each_encoded_clip_can_be_cut_out_again(tmp_path, codec, interval):
    frames, edges = moving_frames(40), [0, 3, 4, 27, 40]
    video = encoded(tmp_path / "a.mp4", np.split(frames, edges[1:-1]), codec, interval=interval)
    assert np.diff([*np.unique(video.frame_entries), 40]).max() <= interval
    cuts = [Clip.of(video, np.arange(start, stop)) for start, stop in pairwise(edges)]
    joined(tmp_path / "b.mp4", cuts[::-1])
    whole = np.split(played(tmp_path / "a.mp4"), edges[1:-1])
    np.testing.assert_array_equal(played(tmp_path / "b.mp4"), np.concatenate(whole[::-1]))


@pytest.mark.parametrize("codec", ["av1", "h264"])
@pytest.mark.parametrize("fps", [0.5, 12.5, 29.97, 30000 / 1001, 500])
def test_frames_lie_exactly_on_the_rate(tmp_path, codec, fps):
    video = encoded(tmp_path / "a.mp4", [grey_frames(range(0, 70, 10))], codec, fps)
    np.testing.assert_allclose(video.frame_times, np.arange(7) / fps, rtol=1e-9)
    with av.open(str(tmp_path / "a.mp4")) as container:
        stream = container.streams.video[0]
        assert (stream.average_rate, stream.start_time) == (frame_rate(fps), 0)


@pytest.mark.parametrize("codec", ["av1", "h264", "hevc", "mpeg4"])
def test_whole_videos_join_without_a_changed_pixel(tmp_path, codec):
    paths = [write_video(tmp_path / f"{n}.mp4", part, codec) for n, part in enumerate(np.split(moving_frames(24), [9]))]
    cuts = [Clip.of(video := indexed(path), np.arange(len(video.frame_times))) for path in paths]
    assert cuts[0].setup == cuts[1].setup
    video = joined(tmp_path / "joined.mp4", cuts, fps=12)
    np.testing.assert_array_equal(played(tmp_path / "joined.mp4"), np.concatenate([played(path) for path in paths]))
    np.testing.assert_allclose(video.frame_times, np.arange(24) / 12)


@pytest.mark.parametrize("codec", ENCODERS)
def test_a_video_may_be_a_single_frame(tmp_path, codec):
    assert encoded(tmp_path / "a.mp4", [grey_frames([9])], codec).frame_times.tolist() == [0]


def test_frames_that_need_others_cannot_be_cut(tmp_path):
    video = indexed(write_video(tmp_path / "a.mp4", moving_frames(16), gop=8))
    assert Clip.of(video, np.arange(8, 16))
    assert Clip.of(video, np.arange(1, 8)) is None  # no key frame at the start
    assert Clip.of(video, np.arange(2)) is None  # a B-frame without the later frame that it refers to
    assert Clip.of(video, np.array([0, 0, 1])) is None


def test_an_open_group_of_hevc_is_no_place_to_cut(tmp_path):
    options = {"x265-params": "log-level=none:pools=none:scenecut=0:open-gop=1"}
    video = indexed(write_video(tmp_path / "a.mp4", moving_frames(16), "hevc", gop=8, options=options))
    assert Clip.of(video, np.arange(16))
    assert Clip.of(video, np.arange(8, 16)) is None
