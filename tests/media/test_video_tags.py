"""Cameras and editors write a video's tags in any encoding, or in none."""

import io

import numpy as np
import pytest

from builders.video import moving_frames, played, write_video
from demoreel.media.video_decoder import decode_frames
from demoreel.media.video_encoder import Clip, join_clips
from demoreel.media.video_index import VideoIndex, probe_video
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize("tag", [b"Lavf", b"VideoHandler"], ids=["of the file", "of the track"])
def test_a_tag_that_is_not_utf_8_changes_no_frame(tmp_path, request, tag, is_remote):
    path = write_video(tmp_path / "videos" / "a.mp4", moving_frames(6))
    expected = played(path)
    before, found, after = path.read_bytes().rpartition(tag)
    assert found
    path.write_bytes(before + "Café".encode("latin-1").ljust(len(tag), b"\xff") + after)
    file = SourceFile.at(f"{request.getfixturevalue('web').put(path.parent)}/a.mp4" if is_remote else path)

    assert probe_video(file)[0] == (64, 64)
    video = VideoIndex.of(file, Cache(tmp_path))
    np.testing.assert_array_equal([np.array(frame) for frame in decode_frames(video, range(6))], expected)

    cut = Clip.of(video, np.arange(6))
    join_clips(copy := io.BytesIO(), [cut], 30, cut.delay)
    (tmp_path / "copy.mp4").write_bytes(copy.getvalue())
    np.testing.assert_array_equal(played(tmp_path / "copy.mp4"), expected)
