"""Frames that are frozen, early or late differ, however high their PSNR."""

import numpy as np
import pytest

import demoreel as dr
from builders import packs
from builders.packs import ArrayColumn

STEPS = 60
IN_STEP = np.arange(STEPS)
FAULTS = {
    "late": np.maximum(IN_STEP - 1, 0),
    "early": np.minimum(IN_STEP + 1, STEPS - 1),
    "frozen": np.minimum(IN_STEP, 20),
}


def clip(pixels_a_step, level=160):
    """A small block crosses a still scene, so that any frame is within 25 dB of any other."""
    frames = np.full((STEPS, 96, 240, 3), 90, np.uint8)
    frames[:, 60:, :60] = 30  # so that no frame passes for another's mirror image
    for step, frame in enumerate(frames):
        left = int(step * pixels_a_step)
        frame[16:40, left : left + 12] = level
    return frames


def noisy(frames):
    return (frames + np.random.default_rng(0).integers(-4, 5, frames.shape)).astype(np.uint8)


def cameras(folder, *clips, **options):
    lengths = [STEPS] * len(clips)
    return packs.dataset(folder, {"x": ArrayColumn(np.concatenate(clips), lengths, "image", **options)}, lengths)


@pytest.mark.parametrize("frames", [32, None])
@pytest.mark.parametrize(("speed", "level"), [(3, 160), (1, 160), (3, 115)])
@pytest.mark.parametrize("fault", FAULTS)
def test_only_the_episode_that_is_out_of_step_differs(tmp_path, fault, speed, level, frames):
    ours = clip(speed, level)
    theirs = cameras(tmp_path, noisy(ours), noisy(ours[FAULTS[fault]]))
    found = dr.diff(cameras(tmp_path, ours, ours), theirs, frames=frames)
    (difference,) = found.differences
    assert (difference.episode, found.fields["x"].differing) == ("run_1", 1)
    assert fault in difference.message
    assert found.psnr["x"] > 30


@pytest.mark.parametrize(
    "stored",
    [lambda x: x.astype("u2") * 257, lambda x: x / np.float32(255), lambda x: x[..., 0], lambda x: x[..., :1]],
    ids=["deep", "float", "flat", "grey"],
)
def test_frames_of_any_kind(tmp_path, stored):
    ours, theirs = cameras(tmp_path, stored(clip(3))), noisy(clip(3))
    assert dr.diff(ours, cameras(tmp_path, stored(theirs))).same
    assert not dr.diff(ours, cameras(tmp_path, stored(theirs[FAULTS["late"]]))).same


def test_selected_episodes_of_another_size_are_found_at_their_own_rows(tmp_path):
    ours, small = cameras(tmp_path, clip(1), clip(3))[1:], clip(3).reshape(STEPS, 48, 2, 120, 2, 3).mean((2, 4))
    assert dr.diff(ours, cameras(tmp_path, small.astype("u1"))).same
    (difference,) = dr.diff(ours, cameras(tmp_path, small.astype("u1")[FAULTS["late"]])).differences
    assert (difference.episode, difference.step) == ("run_1", 1)


def test_a_change_that_a_codec_puts_off_for_one_step_is_no_fault(tmp_path):
    assert dr.diff(cameras(tmp_path, clip(1)), cameras(tmp_path, noisy(clip(1)[IN_STEP // 2 * 2])), frames=None).same


def test_a_camera_that_repeats_its_frames_can_be_late(tmp_path):
    slow = clip(1)[IN_STEP // 2 * 2]
    (difference,) = dr.diff(cameras(tmp_path, slow), cameras(tmp_path, slow[FAULTS["late"]])).differences
    assert (difference.step, "late" in difference.message) == (2, True)


def test_an_unreadable_frame_does_not_hide_another_episodes_fault(tmp_path):
    ours = cameras(tmp_path, clip(3), clip(3), faults=[5])
    found = dr.diff(ours, cameras(tmp_path, noisy(clip(3)), clip(3)[FAULTS["late"]], faults=[5]))
    assert ([one.episode for one in found.differences], found.fields["x"].unreadable) == (["run_1"], 1)
