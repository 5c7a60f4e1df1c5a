from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import av
import numpy as np
import pytest

from builders.video import ENCODERS, grey_frames, join, moving_frames, played, write_video
from demoreel import DataError
from demoreel.media import video_decoder
from demoreel.media.mp4 import declared_frames
from demoreel.media.video_decoder import decode_frames
from demoreel.media.video_index import VideoIndex
from demoreel.storage.cache import Cache
from demoreel.storage.files import SourceFile


def indexed(path):
    return VideoIndex.of(SourceFile.at(path), Cache(path.parent))


def read(video, frames):
    return np.stack([np.array(frame) for frame in decode_frames(video, list(frames))])


@pytest.mark.parametrize("gop", [3, 250])
@pytest.mark.parametrize("codec", ENCODERS)
def test_f7_a_frame_is_neither_its_key_frame_nor_left_over_from_the_last_read(tmp_path, codec, gop):
    video = indexed(write_video(tmp_path / "a.mp4", grey_frames(6 * np.arange(40)), codec, gop=gop))
    assert len(set(video.frame_entries)) == 1 if gop == 250 else len(set(video.frame_entries)) > 10
    levels = [read(video, [frame]).mean() for frame in (38, 5, 39, 0, 17)]
    np.testing.assert_allclose(levels, [228, 30, 234, 0, 102], atol=2)


OPEN_H264 = {"x264-params": "open-gop=1:scenecut=0:b-adapt=0:bframes=3:b-pyramid=normal:ref=4"}
OPEN_HEVC = {"x265-params": "log-level=none:pools=none:open-gop=1:scenecut=0:b-adapt=0:bframes=3"}
LAYOUTS = {
    **{f"{codec} with reordering": {"codec": codec, "gop": 12} for codec in ENCODERS},
    **{f"{codec} with an edit list": {"codec": codec, "gop": 12, "ticks": range(-5, 35)} for codec in ENCODERS},
    "h264 with an edit list past a key frame": {"gop": 4, "ticks": range(-10, 30)},
    "h264 with an open GOP": {"gop": 10, "options": OPEN_H264},
    "hevc with an open GOP": {"codec": "hevc", "gop": 10, "options": OPEN_HEVC},
    "h264 with intra refresh": {"gop": 10, "options": {"x264-params": "intra-refresh=1:bframes=0:ref=1:scenecut=0"}},
    "a late start": {"gop": 12, "ticks": range(7, 47)},
    "no edit list": {"gop": 12, "muxer": {"use_editlist": "0"}},
    "fragments": {"gop": 12, "muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "index first": {"gop": 12, "muxer": {"movflags": "faststart"}},
    "4:4:4": {"gop": 12, "pix_fmt": "yuv444p"},
    "PNG frames": {"codec": "png", "pix_fmt": "rgb24"},
    "10 bits": {"codec": "av1", "gop": 12, "pix_fmt": "yuv420p10le"},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_frame_equals_what_playing_the_video_shows(tmp_path, layout):
    path = write_video(tmp_path / "a.mp4", moving_frames(40), **layout)
    video, shown = indexed(path), played(path)
    assert len(video.frame_times) == len(shown) == sum(tick >= 0 for tick in layout.get("ticks", range(40)))
    order = np.random.default_rng(0).permutation(len(shown)).tolist()
    for frame in order:
        np.testing.assert_array_equal(read(video, [frame])[0], shown[frame], err_msg=f"frame {frame}")
    for frames in (range(len(shown)), range(0, len(shown), 7), [3, 3, 20, 2, 2], order):
        np.testing.assert_array_equal(read(video, frames), shown[list(frames)])


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_a_span_has_the_times_and_frames_of_the_whole_video(tmp_path, layout):
    path = write_video(tmp_path / "a.mp4", moving_frames(40), **layout)
    shown, file, cache = played(path), SourceFile.at(path), Cache(tmp_path)
    firsts = range(0, len(shown) - 3, 2)
    spans = [VideoIndex.of_span(file, cache, (first - 0.5) / 30, (first + 3.5) / 30) for first in firsts]
    for first, span in zip(firsts, spans, strict=True):
        np.testing.assert_array_equal(span.frame_times, indexed(path).frame_times[first : first + 4])
        np.testing.assert_array_equal(read(span, range(4)), shown[first : first + 4])
    assert len(spans[-1].packet_sizes) < 20 or set(indexed(path).frame_entries) == {0}


def test_the_settings_inside_a_joined_video_do_not_reach_the_next_video(tmp_path):
    parts = [
        write_video(tmp_path / f"{crf}.mp4", moving_frames(4), gop=2, options={"crf": crf}) for crf in ("30", "18")
    ]
    joined = join(tmp_path / "joined.mp4", parts)
    plain = indexed(parts[0])
    videos = {parts[0]: plain, joined: replace(indexed(joined), stream=plain.stream)}
    for path, frame in [(joined, 7), (parts[0], 3), (joined, 5), (joined, 0), (parts[0], 0)]:
        np.testing.assert_array_equal(read(videos[path], [frame])[0], played(path)[frame])


def red_in(matrix, is_full_range, bits=8):
    """RGB (200, 40, 60) as a YUV frame, by the standards' formulas."""
    red, green, blue = np.array([200, 40, 60]) / 255
    kr, kb = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722), "bt2020": (0.2627, 0.0593)}[matrix]
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    chroma = np.array([(blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr)])
    values = [255 * luma, *(128 + 255 * chroma)] if is_full_range else [16 + 219 * luma, *(128 + 224 * chroma)]
    frame = av.VideoFrame(64, 64, "yuv420p" if bits == 8 else f"yuv420p{bits}le")
    for plane, value in zip(frame.planes, values, strict=True):
        np.frombuffer(plane, "u1" if bits == 8 else "<u2")[:] = round(value * 2 ** (bits - 8))
    return frame


@pytest.mark.parametrize("is_full_range", [False, True], ids=["limited", "full"])
@pytest.mark.parametrize(("matrix", "tag"), [("bt601", 2), ("bt601", 6), ("bt709", 1), ("bt2020", 9)])
@pytest.mark.parametrize("codec", ENCODERS)
def test_colour_tags_are_followed(tmp_path, codec, matrix, tag, is_full_range):
    tags = {"colorspace": tag, "color_range": 1 + is_full_range, "color_primaries": 1, "color_trc": 1}
    frames = [red_in(matrix, is_full_range) for _ in range(6)]
    path = write_video(tmp_path / "a.mp4", frames, codec, muxer={"movflags": "write_colr"}, **tags)
    np.testing.assert_allclose(read(indexed(path), [1]).mean((0, 1, 2)), [200, 40, 60], atol=3)


@pytest.mark.parametrize("codec", ["h264", "hevc", "av1"])
def test_ten_bit_colour_is_scaled_to_bytes_and_not_tone_mapped(tmp_path, codec):
    tags = {"colorspace": 9, "color_range": 1, "color_primaries": 9, "color_trc": 18}  # BT.2020 HLG, as phones record
    frames = [red_in("bt2020", False, bits=10) for _ in range(4)]
    path = write_video(tmp_path / "a.mp4", frames, codec, pix_fmt="yuv420p10le", **tags)
    np.testing.assert_allclose(read(indexed(path), [1]).mean((0, 1, 2)), [200, 40, 60], atol=2)


def test_ascending_frames_decode_each_packet_once(tmp_path, monkeypatch):
    video = indexed(write_video(tmp_path / "a.mp4", moving_frames(40), gop=12))
    packets, make_packet = [], av.Packet
    monkeypatch.setattr(av, "Packet", lambda size: packets.append(size) or make_packet(size))
    assert len(read(video, range(40))) == len(packets) == 40


def test_readers_that_take_turns_or_run_at_once_do_not_share_a_decoder(tmp_path):
    path = write_video(tmp_path / "a.mp4", moving_frames(20))
    video, shown = indexed(path), played(path)
    pairs = zip(decode_frames(video, range(10)), decode_frames(video, range(10, 20)), strict=True)
    for frame, (early, late) in enumerate(pairs):
        np.testing.assert_array_equal(np.stack([early, late]), shown[[frame, frame + 10]])
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda frame: read(video, [frame])[0], range(20))), shown)


def test_idle_decoders_level_off(tmp_path):
    for width in range(16, 48, 2):
        assert (
            read(indexed(write_video(tmp_path / f"{width}.mp4", grey_frames([9], (16, width)))), [0]).shape[2] == width
        )
    assert len(video_decoder._per_thread.idle) == video_decoder._DECODERS_PER_THREAD


@pytest.mark.parametrize("codec", ENCODERS)
def test_a_zeroed_packet_is_an_error_and_spoils_no_other_group(tmp_path, codec):
    path = write_video(tmp_path / "a.mp4", moving_frames(30), codec, gop=10)
    video, shown, data = indexed(path), played(path), bytearray(path.read_bytes())
    key = video.frame_entries[15]
    start, size = video.packet_offsets[key], video.packet_sizes[key]
    data[start : start + size] = bytes(size)
    path.write_bytes(data)
    video = indexed(path)
    np.testing.assert_array_equal(read(video, [3])[0], shown[3])
    with pytest.raises(DataError, match=r"a\.mp4.*corrupt"):
        read(video, [15])
    np.testing.assert_array_equal(read(video, [2])[0], shown[2])


def test_the_header_counts_frames(tmp_path):
    frames = grey_frames(range(7))
    assert declared_frames(SourceFile.at(write_video(tmp_path / "a.mp4", frames))) == 7
    fragmented = write_video(tmp_path / "b.mp4", frames, muxer={"movflags": "frag_keyframe+empty_moov"})
    assert declared_frames(SourceFile.at(fragmented)) is None


@pytest.mark.parametrize("muxer", [{}, {"movflags": "faststart"}], ids=["index last", "index first"])
@pytest.mark.parametrize("kept", [0.01, 0.3, 0.9, 0.999])
def test_the_header_shows_that_a_file_is_cut_off(tmp_path, muxer, kept):
    path = write_video(tmp_path / "a.mp4", moving_frames(5), muxer=muxer)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(DataError, match=r"a\.mp4 .*unfinished write or copy"):
        declared_frames(SourceFile.at(path))


def test_another_kind_of_file_is_refused(tmp_path):
    (path := tmp_path / "a.mp4").write_text("<html>Not found</html>")
    with pytest.raises(DataError, match="is not an MP4"):
        declared_frames(SourceFile.at(path))
    with pytest.raises(DataError, match="is not a readable video"):
        indexed(path)
