"""What a conversion says about time and place is true of its output."""

import numpy as np
import pytest

import demoreel as dr
from builders import episodes
from builders.lerobot import CAMERA, Built
from demoreel.formats.lerobot.writer import steps

STEPS = 120
FAULTS = {"frozen": lambda step: min(step, 3), "late": lambda step: max(step - 1, 0)}


def still_scene(folder, pixels_a_step=3.0):
    """A small block crosses it, so that any frame is within 25 dB of any other."""
    clip = np.full((STEPS, 128, 160, 3), 90, np.uint8)
    for step, frame in enumerate(clip):
        left = int(step * pixels_a_step) % 60
        frame[16:40, left : left + 12] = 160
    return episodes.dataset(folder, [{"action": np.zeros((STEPS, 2)), "image": clip}] * 2, fps=10)


def spoil(monkeypatch, shown_at):
    def spoilt(clip):
        frames = [frame.copy() for frame in clip]
        return [frames[shown_at(step)] for step in range(len(frames))]

    encode = steps.encode_video
    monkeypatch.setattr(steps, "encode_video", lambda out, clips, *rest: encode(out, map(spoilt, clips), *rest))


@pytest.mark.parametrize("compare_all", [False, True])
@pytest.mark.parametrize(("fault", "speed"), [("frozen", 3), ("frozen", 0.5), ("late", 3), ("late", 1)])
def test_a_frozen_or_late_video_is_caught(tmp_path, monkeypatch, fault, speed, compare_all):
    spoil(monkeypatch, FAULTS[fault])
    with pytest.raises(dr.DataError, match=r"(?s)did not read back.*episode demo_0, step \d+.*frozen"):
        dr.convert(still_scene(tmp_path, speed), tmp_path / "out", "lerobot", codec="h264", compare_all=compare_all)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("to", "codec"), [("lerobot", "h264"), ("rlds", "jpeg")])
def test_a_low_quality_is_not_taken_for_one(tmp_path, to, codec):
    done = dr.convert(still_scene(tmp_path), tmp_path / "out", to, codec=codec, quality=20, compare_all=True)
    assert done.psnr["image"] > 25


@pytest.mark.parametrize("to", ["rlds", "hdf5"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_places_in_lerobot_files_are_named_and_left_out(tmp_path, to, is_packed):
    data = dr.open(Built(tmp_path / "in").root)
    assert {"data/file_index", f"videos/{CAMERA}/from_timestamp"} < set(data[1].meta)
    data = dr.open(dr.pack(data, tmp_path / "pack")) if is_packed else data
    done = dr.convert(data.edit(trim=(1, 0)), tmp_path / "out", to)
    meta = dr.open(done)[1].meta
    assert not [key for key in meta if "/" in key]
    assert (meta["source_episode"], meta["length"]) == ("1", 3)
    assert any("data/file_index" in item.what for item in done.left_out)
