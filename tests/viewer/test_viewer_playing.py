"""In headless Chromium, each picture that is shown is that of its step."""

import base64
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from builders.browser import LAST_RESORT, expect, expect_step, open_page, press
from builders.viewer import running, saved_marks

pytestmark = LAST_RESORT
FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDING = Path(__file__).parents[3] / "shared/specimens/lerobot/unitree_g1_v21"
# Notes the step and the pixels of the first camera, for the first eight changes and the last.
RECORD = """() => {
    const [cameras, canvas] = [".cameras", ".camera canvas"].map(name => document.querySelector(name));
    window.shown = [];
    const note = () => {
        const context = new OffscreenCanvas(canvas.width, canvas.height).getContext('2d');
        context.drawImage(canvas, 0, 0);
        const picture = context.getImageData(0, 0, canvas.width, canvas.height);
        shown[Math.min(shown.length, 8)] = [Number(cameras.dataset.step), picture];
    };
    new MutationObserver(note).observe(cameras, {attributeFilter: ["data-step"]});
}"""
RECORDED = """() => shown.map(([step, {width, data}]) =>
    [step, width, btoa(Array.from(data, byte => String.fromCharCode(byte)).join(""))])"""


def play_scrub_and_mark(page, location, marks, name, frames, start, step):
    """Every picture that appears must be its own step's. A recording may repeat a frame, nearly or exactly."""
    last = len(frames) - 1
    with running(location, "--marks", marks) as viewer:
        open_page(page, viewer.at(f"/episode?id={name}&step={start}"))
        expect_step(page, start)
        page.evaluate(RECORD)
        page.keyboard.press("Space")
        expect_step(page, last)
        page.get_by_role("slider").fill(str(step))
        expect_step(page, step)
        press(page, "k", "i")
        expect(page.get_by_role("button", name="Start here")).to_have_attribute("aria-pressed", "true")
    assert saved_marks(marks) == {name: {"length": last + 1, "verdict": "keep", "start": step}}
    steps, widths, pictures = zip(*page.evaluate(RECORDED), strict=True)
    assert (steps[0], steps[-1], widths[-1]) == (start + 1, step, frames[0].shape[1])
    known = np.stack([reduced(frame) for frame in frames])
    for own, width, picture in zip(steps, widths, pictures, strict=True):
        pixels = np.frombuffer(base64.b64decode(picture), np.uint8).reshape(-1, width, 4)[..., :3]
        errors = np.square(known - reduced(pixels)).mean(axis=(1, 2))
        assert errors[own] < errors.min() + 1
    return widths


def reduced(frame):
    return np.asarray(Image.fromarray(frame).convert("L").resize((80, 60), Image.Resampling.BOX), np.float32)


def test_what_lerobot_wrote_shows_the_frames_that_it_read_back(page, tmp_path):
    frames = np.load(FIXTURES / "lerobot_v30_h264/expected.npz")["2:observation.images.top"]
    play_scrub_and_mark(page, FIXTURES / "lerobot_v30_h264", tmp_path / "marks.json", "2", frames, 0, 4)


def test_a_dataset_on_a_web_server_plays_too(page, tmp_path, web):
    frames = np.load(FIXTURES / "lerobot_v30/expected.npz")["2:observation.images.top"]
    play_scrub_and_mark(page, web.put(FIXTURES / "lerobot_v30"), tmp_path / "marks.json", "2", frames, 0, 3)


@pytest.mark.skipif(not RECORDING.is_dir(), reason=f"needs the shared specimens: no recording is at {RECORDING}")
def test_a_real_recording_shows_the_frames_of_its_video(page, tmp_path):
    with av.open(next(RECORDING.rglob("episode_000029.mp4"))) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    widths = play_scrub_and_mark(page, RECORDING, tmp_path / "marks.json", "29", frames, 176, 59)
    assert widths[0] < widths[-1]  # smaller while it plays
