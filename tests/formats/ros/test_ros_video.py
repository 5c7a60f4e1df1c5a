"""Cameras whose messages are pieces of a video stream. The true frames are FFmpeg's, decoded front to back."""

import re
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
import yaml

pytest.importorskip("rosbags")

import demoreel as dr
from builders import mcap, ros
from demoreel.dataset.view import view_of
from demoreel.media.slice_ends import is_whole

KINDS = list(mcap.ENCODERS)


def is_same(frame, truth):
    return abs(frame.astype(int) - truth).max() <= 3  # FFmpeg's conversion to RGB differs a little between processors


def shown(data, truth):
    """For each step by its tenth of a second, the number of its frame, or None if it is refused. Read out of order."""
    episode, found = data[0], {}
    start = (episode.meta["start_time_ns"] - ros.START_NS) / 1e9
    for step in np.random.default_rng(0).permutation(len(episode)).tolist():
        found[tenth := round(10 * (start + episode.timestamps[step]))] = None
        with suppress(dr.DataError):
            frame = episode["eye"][step]
            found[tenth] = next((number for number, true in enumerate(truth) if is_same(frame, true)), "smeared")
    return dict(sorted(found.items()))


def each_in_place(numbers):
    return {number: number for number in numbers}


def units(packet):
    return [b"\0\0\1" + unit for unit in packet.split(b"\0\0\1")[1:]]


@pytest.mark.parametrize("compression", ["NONE", "ZSTD"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_frame_is_read_in_any_order(tmp_path, kind, compression):
    packets, _, truth = mcap.video(kind)
    data = dr.open(mcap.write(tmp_path / "x.mcap", mcap.pieces(kind, packets), compression=compression))
    assert (data.fields["eye"].shape, data.fields["eye"].kind, data.fps) == ((66, 72, 3), "image", 10)
    assert shown(data, truth) == each_in_place(range(24))
    assert all(map(is_same, data[0]["eye"][:], truth))


@pytest.mark.parametrize("container", ["bag lz4", "db3", "mcap"])
@pytest.mark.parametrize("type", ["sensor_msgs/CompressedImage", "foxglove_msgs/CompressedVideo", ros.FFMPEG_PACKET])
def test_stamps_time_frames_that_an_encoder_delays_and_reorders(tmp_path, container, type):
    packets, numbers, truth = mcap.video("h264 b")
    messages = []
    for at, (packet, number) in enumerate(zip(packets, numbers, strict=True)):
        values = {"encoding": "h264;yuv420p;bgr8;rgb8"} if type == ros.FFMPEG_PACKET else {"format": "h264"}
        sent = ros.Sent("/eye", 1.5 + at / 10, type, {**values, "data": np.frombuffer(packet, np.uint8)})
        messages.append(ros.stamped(sent, number / 10))
    del messages[numbers.index(3)]  # no other frame needs it, and the others have their own times
    data = dr.open(ros.write(tmp_path / "x", container, messages))
    assert shown(data, truth) == each_in_place(set(range(24)) - {3})


def test_video_in_json(tmp_path):
    packets, _, truth = mcap.video("h265")
    values = [{"format": "h265", "data": packet} for packet in packets]
    messages = [mcap.as_json("/eye", n / 10, own, "foxglove.CompressedVideo") for n, own in enumerate(values)]
    assert shown(dr.open(mcap.write(tmp_path / "x.mcap", messages)), truth) == each_in_place(range(24))


@pytest.mark.parametrize("kind", KINDS)
def test_the_episode_begins_at_the_first_key_frame(tmp_path, kind):
    packets, _, truth = mcap.video(kind)
    data = dr.open(mcap.write(tmp_path / "x.mcap", mcap.pieces(kind, [None, None, *packets[2:]])))
    assert shown(data, truth) == each_in_place(range(8, 24))


def test_steps_wait_for_every_camera_s_first_key_frame(tmp_path):
    packets, _, _ = mcap.video("h264", 30, (("x264-params", "keyint=20:scenecut=0:bframes=0"),))
    messages = mcap.pieces("h264", packets, "/a") + mcap.pieces("h264", [None, *packets[1:]], "/b")
    episode = dr.open(mcap.write(tmp_path / "x.mcap", ros.in_order(messages)), align_to="/a")[0]
    assert len(episode) == 10
    np.testing.assert_array_equal(episode["a"][:], episode["b"][:])


@pytest.mark.parametrize(
    ("kind", "is_setting"), [("h264", lambda b: b & 31 in (7, 8)), ("h265", lambda b: 64 <= b < 70)]
)
def test_parameter_sets_come_once_in_a_message_of_their_own(tmp_path, kind, is_setting):
    packets, _, truth = mcap.video(kind)
    settings = b"".join(unit for unit in units(packets[0]) if is_setting(unit[3]))
    bare = [b"".join(unit for unit in units(packet) if not is_setting(unit[3])) for packet in packets]
    messages = mcap.pieces(kind, [settings, *bare[3:]], times=np.arange(2, 24) / 10)
    assert shown(dr.open(mcap.write(tmp_path / "x.mcap", messages)), truth) == each_in_place(range(8, 24))


@pytest.mark.parametrize("kind", KINDS)
def test_a_message_holds_several_frames(tmp_path, kind):
    packets, _, truth = mcap.video(kind)
    edges = [0, 2, 3, 6, 8, 13, 14, 16, 19, 21, 24]
    joined = [b"".join(packets[start:stop]) for start, stop in pairwise(edges)]
    data = dr.open(mcap.write(tmp_path / "x.mcap", mcap.pieces(kind, joined, times=np.array(edges) / 10)))
    assert shown(data, truth) == each_in_place(range(24))


@pytest.mark.parametrize("size", [3, 100, 1000])
@pytest.mark.parametrize("kind", ["h264 b", "h265", "av1"])
def test_messages_are_cut_anywhere(tmp_path, kind, size):
    packets, _, truth = mcap.video(kind, 10)
    stream, starts = b"".join(packets), np.cumsum([0, *map(len, packets)])
    cuts = np.arange(0, len(stream), size)
    times = np.interp(cuts, starts, np.arange(11) / 10)
    data = dr.open(
        mcap.write(tmp_path / "x.mcap", mcap.pieces(kind, [stream[n : n + size] for n in cuts], times=times))
    )
    assert len(data[0]) == 10 and all(map(is_same, data[0]["eye"][:], truth))


@pytest.mark.filterwarnings("ignore::demoreel.DataWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_a_lost_message_never_gives_a_smeared_or_a_neighbouring_frame(tmp_path, kind):
    packets, _, truth = mcap.video(kind)
    for lost in range(1, 13):
        messages = mcap.pieces(kind, [None if n == lost else packet for n, packet in enumerate(packets)])
        found = shown(dr.open(mcap.write(tmp_path / f"{lost}.mcap", messages)), truth)
        assert all(number in (None, tenth) for tenth, number in found.items()), (lost, found)
        assert all(found[tenth] == tenth for tenth in range(17, 24)), (lost, found)
        if not kind.endswith(" b"):
            refused = [tenth for tenth, number in found.items() if number is None]
            assert refused == list(range(lost + 1, lost // 8 * 8 + 8))


@pytest.mark.parametrize("kind", ["h264", "h265", "av1"])
def test_a_loss_that_the_stream_s_own_count_hides_is_told_by_the_pause(tmp_path, kind):
    packets, _, truth = mcap.video(kind, 40)
    path = mcap.write(tmp_path / "x.mcap", mcap.pieces(kind, [*packets[:12], *[None] * 8, *packets[20:]]))
    with pytest.warns(dr.DataWarning, match="4 of 32 frames of /eye cannot be decoded"):
        data = dr.open(path)
    assert shown(data, truth) == each_in_place([*range(12), *range(24, 40)]) | dict.fromkeys(range(20, 24))
    with pytest.raises(dr.DataError, match=re.escape("x.mcap: a message of /eye is lost")):
        data[0]["eye"][12]
    assert "corrupt-file" in {finding.code for finding in dr.check(path).findings}


@pytest.mark.parametrize("kind", ["h264", "h265", "av1"])
def test_frames_that_the_camera_dropped_before_the_encoder_are_no_loss(tmp_path, kind):
    packets, _, truth = mcap.video(kind)
    tenths = [*range(5), *range(6, 14), *range(16, 27)]
    data = dr.open(mcap.write(tmp_path / "x.mcap", mcap.pieces(kind, packets, times=np.array(tenths) / 10)))
    assert shown(data, truth) == dict(zip(tenths, range(24), strict=True))


@pytest.mark.parametrize(
    ("kind", "settings", "lost"),
    [
        ("h264", "keyint=17:scenecut=0:bframes=0", 17),  # the count starts again just where the key frame was
        ("h265", "keyint=12:min-keyint=12:scenecut=0:b-adapt=0:open-gop=0:radl=2:log-level=none", 11),
        ("h265", "keyint=12:min-keyint=12:scenecut=0:b-adapt=0:open-gop=0:radl=2:log-level=none", 12),
    ],
)
@pytest.mark.filterwarnings("ignore::demoreel.DataWarning")
def test_a_loss_at_a_key_frame_gives_no_wrong_frame(tmp_path, kind, settings, lost):
    packets, _, truth = mcap.video(kind, 36, ((f"x{kind[1:]}-params", settings),))
    messages = mcap.pieces(kind, [*packets[:lost], None, *packets[lost + 1 :]])
    found = shown(dr.open(mcap.write(tmp_path / "x.mcap", messages)), truth)
    assert all(number in (None, tenth) for tenth, number in found.items()) and (found[0], found[35]) == (0, 35)


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_a_lost_slice_is_noticed(tmp_path, lost):
    packets, _, truth = mcap.video("h264 slices")
    slices = [
        (n / 10, unit) for n, own in enumerate(packets) for at, unit in enumerate(units(own)) if (n, at) != (5, lost)
    ]
    times, data = zip(*slices, strict=True)
    with pytest.warns(dr.DataWarning, match="3 of 24 frames"):
        opened = dr.open(mcap.write(tmp_path / "x.mcap", mcap.pieces("h264", data, times=times)))
    assert shown(opened, truth) == each_in_place(range(24)) | dict.fromkeys(range(5, 8))


@pytest.mark.parametrize("is_numbered", [False, True])
def test_a_piece_lost_from_amid_a_frame_shows_in_the_numbers_or_the_pace(tmp_path, is_numbered):
    packets, _, truth = mcap.video("h265")
    parts = [part.tobytes() for packet in packets for part in np.array_split(np.frombuffer(packet, np.uint8), 4)]
    times = np.arange(96) // 4 / 10 if is_numbered else np.arange(96) / 40
    messages = [one._replace(sequence=n * is_numbered) for n, one in enumerate(mcap.pieces("h265", parts, times=times))]
    del messages[4 * 5 + 2]
    with pytest.warns(dr.DataWarning, match="3 of 24 frames"):
        data = dr.open(mcap.write(tmp_path / "x.mcap", messages))
    assert list(shown(data, truth).values()) == [*range(5), None, None, None, *range(8, 24)]


def test_a_pool_is_told_the_key_frames_and_serves_the_same_samples(tmp_path):
    for episode, kind in enumerate(["h264", "av1"]):
        mcap.write(tmp_path / f"{episode}.mcap", mcap.pieces(kind, mcap.video(kind)[0]))
    data = dr.open(tmp_path)
    column = view_of(data).source.columns["eye"]
    assert column.is_video
    assert np.unique(column.chunks(np.arange(48)), return_counts=True)[1].tolist() == [8] * 6
    samples = dr.Samples(data, {"eye": dr.Window("eye")})
    served = [frame.tobytes() for batch in dr.Loader(samples, 8, shuffle=True, pool=24) for frame in batch["eye"]]
    assert sorted(served) == sorted(frame.tobytes() for episode in data for frame in episode["eye"][:])


def cut_up(packets, size):
    """Pieces of a size, as a socket gives them, each with the time of its frame and no number."""
    return [(n / 10, packet[at : at + size]) for n, packet in enumerate(packets) for at in range(0, len(packet), size)]


@pytest.mark.parametrize("kind", ["h264", "h265"])
def test_a_frame_whose_end_is_lost_without_a_sign_is_refused(tmp_path, kind):
    packets, _, truth = mcap.video(kind)
    times, data = zip(*cut_up([*packets[:8], packets[8][:-60], *packets[9:]], 150), strict=True)
    path = mcap.write(tmp_path / "x.mcap", mcap.pieces(kind, data, times=times))
    assert shown(dr.open(path), truth) == each_in_place(range(24)) | dict.fromkeys(range(8, 16))
    assert "corrupt-file" in {finding.code for finding in dr.check(path, deep=True).findings}


@pytest.mark.parametrize(("kind", "codec"), [("h264", "h264"), ("h265", "hevc")])
def test_bytes_that_are_lost_from_amid_a_slice_are_noticed(kind, codec):
    key = mcap.video(kind)[0][8]
    assert is_whole(codec, b"", list, key, [len(key) - 100])
    cuts = range(len(key) - 1000, len(key) - 200, 10)
    # One in some hundred ends where it should by chance, and which depends on the encoder's release.
    assert sum(is_whole(codec, b"", list, key[:at] + key[at + 150 :], [at]) for at in cuts) < len(cuts) / 10


def test_a_slice_of_hevc_that_is_missing_is_noticed():
    settings = "keyint=8:scenecut=0:bframes=0:log-level=none:pools=1:frame-threads=1:ctu=16:slices=3"
    key = mcap.video("h265", 2, (("x265-params", settings),))[0][0]
    *others, middle, last = units(key)
    assert is_whole("hevc", b"", list, b"".join([*others, middle, last]), [])
    assert not is_whole("hevc", b"", list, b"".join([*others, last]), [])


def test_av1_that_is_cut_anywhere_goes_on_after_a_lost_piece(tmp_path):
    packets, _, truth = mcap.video("av1", 32)
    stream, starts = b"".join(packets), np.cumsum([0, *map(len, packets)])
    cuts = np.arange(0, len(stream), 100)
    cuts = np.delete(cuts, cuts.searchsorted(starts[8]) + 3)
    times = (starts.searchsorted(cuts + 99, "right") - 1) / 10
    with pytest.warns(dr.DataWarning, match="frames of /eye cannot be decoded"):
        data = dr.open(
            mcap.write(tmp_path / "x.mcap", mcap.pieces("av1", [stream[n : n + 100] for n in cuts], times=times))
        )
    with pytest.raises(dr.DataError, match="is lost"):
        data[0]["eye"][8]
    assert all(map(is_same, [*data[0]["eye"][:8], *data[0]["eye"][-8:]], [*truth[:8], *truth[-8:]]))


@pytest.mark.parametrize("bframes", [0, 3])
def test_a_lost_slice_is_noticed_where_their_number_varies(tmp_path, bframes):
    settings = f"keyint=8:scenecut=0:bframes={bframes}:b-adapt=0:threads=1:slice-max-size=100"
    packets, numbers, truth = mcap.video("h264", 16, (("x264-params", settings),))
    slices = [(n / 10, unit) for n, own in enumerate(packets) for unit in units(own)]
    del slices[len(units(packets[0])) + 1]  # the second of the first frame after the key
    times, data = zip(*slices, strict=True)
    opened = dr.open(mcap.write(tmp_path / "x.mcap", mcap.pieces("h264", data, times=times)))
    assert shown(opened, truth) == each_in_place(range(16)) | dict.fromkeys(range(1, 8))
    with pytest.raises(dr.DataError, match=f"x.mcap: a message of /eye is lost from amid frame {numbers[1]} "):
        opened[0]["eye"][7]


@pytest.mark.parametrize("kind", ["h264", "h265"])
def test_a_scene_that_stands_still_is_not_taken_for_a_loss(tmp_path, kind):
    packets, _, truth = mcap.video(kind, 10, pace=0)
    times, data = zip(*cut_up(packets, 7), strict=True)
    frames = dr.open(mcap.write(tmp_path / "x.mcap", mcap.pieces(kind, data, times=times)))[0]["eye"][:]
    assert len(frames) == 10 and all(map(is_same, frames, truth))


@pytest.mark.parametrize(
    ("kind", "option", "tags"),
    [
        ("h264", "x264-params", "bframes=0:colormatrix=bt709:fullrange=on"),
        ("h265", "x265-params", "bframes=0:log-level=none:pools=none:colormatrix=bt709:range=full"),
        ("av1", "svtav1-params", "lp=1:matrix-coefficients=1:color-range=1"),
    ],
)
def test_a_stream_does_not_take_the_colours_of_one_that_was_read_before(tmp_path, kind, option, tags):
    tagged, _, _ = mcap.video(kind, 8, ((option, tags),))
    plain, _, truth = mcap.video(kind)
    for name, packets in {"tagged": tagged, "plain": plain, "restarted": [*tagged, *plain]}.items():
        frames = dr.open(mcap.write(tmp_path / f"{name}.mcap", mcap.pieces(kind, packets)))[0]["eye"][:]
        assert name == "tagged" or all(map(is_same, frames[-24:], truth)), name


def test_a_change_of_size_is_refused_unless_frames_are_resized(tmp_path):
    small, _, truth = mcap.video("h264")
    cropped = mcap.video("h264", 8, (("x264-params", "bframes=0:crop-rect=0,0,8,2"),))[0]
    data = dr.open(mcap.write(tmp_path / "x.mcap", mcap.pieces("h264", [*cropped, *small])))
    assert all(map(is_same, data[0]["eye"][8:], truth))
    with pytest.raises(dr.DataError, match=r"\(64, 64, 3\).*Window\(size="):
        data[0]["eye"][0]
    assert dr.Samples(data, {"eye": dr.Window("eye", size=(32, 32))})[0]["eye"].shape == (32, 32, 3)


def test_video_runs_on_through_the_files_of_a_split_bag(tmp_path):
    packets, _, truth = mcap.video("h264 b")
    messages = [
        ros.Sent("/eye", n / 10, "sensor_msgs/CompressedImage", {"format": "h264", "data": np.frombuffer(own, "u1")})
        for n, own in enumerate(packets)
    ]
    (bag := tmp_path / "split").mkdir()
    for number, (start, stop) in enumerate(pairwise([0, 5, 11, 24])):
        part = ros.write(tmp_path / f"part{number}", "mcap", messages[start:stop])
        (part / f"{part.name}.mcap").rename(bag / f"split_{number}.mcap")
    metadata = yaml.safe_load((part / "metadata.yaml").read_text())
    metadata["rosbag2_bagfile_information"]["relative_file_paths"] = [f"split_{number}.mcap" for number in range(3)]
    (bag / "metadata.yaml").write_text(yaml.safe_dump(metadata))
    assert shown(dr.open(bag), truth) == each_in_place(range(24))
