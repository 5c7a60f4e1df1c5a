"""In headless Chromium, each picture that is shown is that of its step."""

import base64
import re
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from builders import lerobot
from builders.browser import LAST_RESORT, expect
from builders.viewer import running, saved_marks, until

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
        page.goto(viewer.at(f"/episode?id={name}&step={start}"))
        expect(page.locator(".cameras")).to_have_attribute("data-step", str(start))
        page.evaluate(RECORD)
        page.keyboard.press("Space")
        expect(page.locator(".cameras")).to_have_attribute("data-step", str(last))
        page.get_by_role("slider").fill(str(step))
        expect(page.locator(".cameras")).to_have_attribute("data-step", str(step))
        for key in "ki":
            page.keyboard.press(key)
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


@pytest.mark.parametrize("folder", ["lerobot_v30", "lerobot_v30_h264"])
def test_what_lerobot_wrote_shows_the_frames_that_it_read_back(page, tmp_path, folder):
    frames = np.load(FIXTURES / folder / "expected.npz")["2:observation.images.top"]
    play_scrub_and_mark(page, FIXTURES / folder, tmp_path / "marks.json", "2", frames, 0, 4)


def test_a_dataset_on_a_web_server_plays_too(page, tmp_path, web):
    frames = np.load(FIXTURES / "lerobot_v30/expected.npz")["0:observation.images.top"]
    play_scrub_and_mark(page, web.put(FIXTURES / "lerobot_v30"), tmp_path / "marks.json", "0", frames, 0, 3)


@pytest.mark.skipif(not RECORDING.is_dir(), reason=f"needs the shared specimens: no recording is at {RECORDING}")
def test_a_real_recording_shows_the_frames_of_its_video(page, tmp_path):
    with av.open(next(RECORDING.rglob("episode_000029.mp4"))) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    widths = play_scrub_and_mark(page, RECORDING, tmp_path / "marks.json", "29", frames, 176, 59)
    assert widths[0] < widths[-1]  # smaller while it plays


def test_play_waits_for_late_frames_and_shows_each_with_its_step(page, tmp_path):
    root = lerobot.Built(tmp_path / "data", files=((30,),)).root
    with running(root, "--marks", tmp_path / "marks.json") as viewer:
        page.goto(viewer.at("/episode?id=0"))
        expect(page.locator(".cameras")).to_have_attribute("data-step", "0")
        held = []
        page.route(re.compile("/frames"), lambda route: route.continue_() if held else held.append(route))
        page.keyboard.press("Space")
        until(lambda: page.wait_for_timeout(500) or held)  # longer than five steps take
        expect(page.locator(".cameras")).to_have_attribute("data-step", "0")
        page.evaluate(RECORD)
        held[0].continue_()
        expect(page.locator(".cameras")).to_have_attribute("data-step", "29")
    shown = {step: base64.b64decode(picture)[0] for step, _, picture in page.evaluate(RECORDED)}
    assert min(shown) == 1
    assert list(shown.values()) == pytest.approx([lerobot.grey(step) for step in shown], abs=2.5)
