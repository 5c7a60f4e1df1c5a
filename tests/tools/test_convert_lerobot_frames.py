"""Frames in LeRobot outputs: encoded, copied or kept exact."""

import json
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import simplejpeg

import demoreel as dr
from builders import episodes
from builders.lerobot import CAMERA, SIZE, Built, grey
from builders.video import grey_frames, moving_frames, write_video

FIXTURES = Path(__file__).parents[1] / "fixtures"
both = pytest.mark.parametrize("to", ["lerobot-v3.0", "lerobot-v2.1"])


def convert(data, out, to="lerobot-v3.0", **options):
    return dr.convert(data, out, to, progress=False, compare_all=True, **options)


def stored_as(conversion, source=CAMERA):
    return next(field.stored_as for field in conversion.fields if field.source == source)


def packets(folder):
    found = []
    for path in sorted(Path(folder).glob("videos/**/*.mp4")):
        with av.open(str(path)) as container:
            found += [(bytes(packet), packet.is_keyframe) for packet in container.demux(video=0) if packet.size]
    return found


def filmed(folder, lengths=(7, 5), size=(64, 64)):
    clips = np.split(moving_frames(sum(lengths), size), np.cumsum(lengths)[:-1])
    return episodes.dataset(folder, [{"action": np.zeros((len(clip), 2)), "image": clip} for clip in clips], fps=10)


@both
@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_f8_red_stays_red(tmp_path, to, order):
    red = np.zeros((32, 32, 3), np.uint8)
    red[..., order.index("r")] = 255
    frames = [simplejpeg.encode_jpeg(red, 95), simplejpeg.encode_jpeg(red, 95, colorsubsampling="420")]
    padded = np.array([list(frame.ljust(2000, b"\0")) for frame in frames], np.uint8)
    fields = {"action": np.zeros((2, 14)), "observations/images/top": padded}
    data = episodes.dataset(tmp_path, [fields], fps=50, channel_order=order)
    frames = dr.open(convert(data, tmp_path / "out", to))[0][CAMERA][:]
    assert np.abs(frames.astype(int) - [255, 0, 0]).max() <= 4


@both
@pytest.mark.parametrize("dtype", ["uint16", "float32", "float64", "int32"])
@pytest.mark.parametrize("shape", [(2, 2), (2, 2, 1)])
def test_f10_depth_is_exact(tmp_path, to, dtype, shape):
    depth = np.stack([np.array([0, 1, 1234, 65535], dtype).reshape(shape)] * 2)
    data = episodes.dataset(tmp_path, [{"action": np.zeros((2, 2)), "obs/depth": depth}], fps=10)
    out = dr.open(convert(data, tmp_path / "out", to, codec="h264", quality=1))
    assert (out.fields["observation.images.depth"].kind, out[0]["observation.images.depth"].dtype) == ("depth", dtype)
    assert out[0]["observation.images.depth"][1].ravel().tolist() == [0, 1, 1234, 65535]


@both
def test_frames_that_video_cannot_hold_are_exact(tmp_path, to):
    shapes = {"odd_image": (17, 20, 3), "tiny_image": (4, 4, 3), "rgba_seg": (16, 16, 4)}
    shapes |= {"grey_image": (16, 16, 1)} if to == "lerobot-v3.0" else {}  # v2.1 takes it as a colour camera
    shapes |= {"segmentation": (16, 16, 3), "seg": (16, 16)}
    rng = np.random.default_rng(0)
    fields = {key: rng.integers(256, size=(3, *shape), dtype=np.uint8) for key, shape in shapes.items()}
    done = convert(episodes.dataset(tmp_path, [{"action": np.zeros(3), **fields}], fps=10), tmp_path / "out", to)
    assert "even sides" in stored_as(done, "odd_image")
    for key, values in fields.items():
        np.testing.assert_array_equal(dr.open(done)[0][f"observation.images.{key}"][:], values)


@pytest.mark.parametrize("codec", ["av1", "h264", "hevc"])
def test_codec_quality_interval_and_size_are_options(tmp_path, codec):
    data = filmed(tmp_path)
    usual = convert(data, tmp_path / "usual", codec=codec)
    fine = convert(data, tmp_path / "fine", codec=codec, quality=90, keyframe_interval=1, size=(80, 96))
    declared = json.loads((fine.path / "meta/info.json").read_text())["features"]["observation.images.image"]
    assert (declared["shape"], declared["info"]["video.codec"], declared["info"]["video.crf"]) == (
        [80, 96, 3],
        codec,
        5,
    )
    assert dr.open(fine)[0]["observation.images.image"].shape == (7, 80, 96, 3)
    assert fine.psnr["image"] > usual.psnr["image"]
    assert [sum(is_key for _, is_key in packets(done)) for done in (usual, fine)] == [7, 12]


def test_hevc_is_not_given_frames_that_crash_it(tmp_path):
    plan = convert(filmed(tmp_path, size=(64, 48)), tmp_path / "out", codec="hevc", dry_run=True)
    assert stored_as(plan, "image") == "PNG images, as hevc needs even sides of 64 to 8,192"


def test_png_keeps_every_pixel(tmp_path):
    data = filmed(tmp_path)
    out = dr.open(convert(data, tmp_path / "out", codec="png"))
    np.testing.assert_array_equal(out[1]["observation.images.image"][:], data[1]["image"][:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "h265"}, "no codec 'h265'"),
        ({"quality": 0}, "from 1 to 100"),
        ({"keyframe_interval": 0}, "keyframe_interval must"),
        ({"codec": "png", "quality": 50}, "PNG frames are exact"),
    ],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        convert(filmed(tmp_path), tmp_path / "out", **options)


@both
@pytest.mark.parametrize("fixture", ["v21", "v30", "v30_h264", "v30_hevc"])
def test_lerobots_own_frames_are_copied(tmp_path, to, fixture):
    source = FIXTURES / f"lerobot_{fixture}"
    done = convert(source, tmp_path / "out", to)
    assert packets(done) == packets(source)
    assert stored_as(done, "observation.images.wrist") == "images, copied"
    for ours, theirs in zip(dr.open(done), dr.open(source), strict=True):
        for key in (CAMERA, "observation.images.wrist"):
            np.testing.assert_array_equal(ours[key][:], theirs[key][:])


def test_selected_renamed_and_merged_episodes_are_copied(tmp_path):
    data = dr.open(Built(tmp_path / "source", [[3] * 20], "v2.1").root)
    merged = dr.merge([data.select([19, 2]), data]).edit(rename={CAMERA: "observation.images.front"})
    done = convert(merged, tmp_path / "out")
    assert stored_as(done, "observation.images.front") == "h264 video, copied"
    assert len(list(done.path.glob("videos/*/*/*.mp4"))) < len(merged)
    np.testing.assert_array_equal(dr.open(done)[1]["observation.images.front"][:], data[2][CAMERA][:])


def test_videos_with_other_settings_are_copied_into_other_files(tmp_path):
    built = Built(tmp_path / "source", [[3] * 24], "v2.1")
    write_video(built.video(1), grey_frames(grey([3, 4, 5]), SIZE), options={"profile": "baseline"})
    done = convert(built.root, tmp_path / "out")
    assert packets(done) == packets(built.root)
    assert [episode.meta[f"videos/{CAMERA}/file_index"] for episode in dr.open(done)][:5] == [0, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("edit", "options"),
    [
        ({"trim": (1, 0)}, {}),
        ({"flip": {CAMERA: "vertical"}}, {}),
        ({}, {"codec": "av1"}),
        ({}, {"quality": 40}),
        ({}, {"size": (16, 16)}),
    ],
)
def test_changed_frames_are_encoded_again(tmp_path, edit, options):
    data = dr.open(Built(tmp_path / "source", version="v2.1").root).edit(**edit)
    assert stored_as(convert(data, tmp_path / "out", dry_run=True, **options)) == "av1 video, CRF 30"


def test_a_cut_between_key_frames_is_encoded_again(tmp_path):
    done = convert(Built(tmp_path / "source", files=[[3, 4]]).root, tmp_path / "out", "lerobot-v2.1")
    assert stored_as(done) == "av1 video, CRF 30"
    np.testing.assert_allclose(dr.open(done)[1][CAMERA][:, 0, 0, 0], grey([3, 4, 5, 6]), atol=3)


_PEAK = """
import re, sys, demoreel
demoreel.convert(sys.argv[1], sys.argv[2], "lerobot", fps=10, progress=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_f22_peak_memory_is_flat(tmp_path):
    episode = {"action": np.zeros((50, 7)), "image": grey_frames(range(50), (128, 128))}
    peaks = []
    for count in (10, 100):
        source = episodes.dataset(tmp_path / f"{count}.hdf5", [episode] * count).path
        command = [sys.executable, "-c", _PEAK, source, tmp_path / str(count)]
        peaks.append(int(subprocess.run(command, check=True, capture_output=True).stdout))
        source.unlink()
    assert peaks[1] < 1.2 * peaks[0]
