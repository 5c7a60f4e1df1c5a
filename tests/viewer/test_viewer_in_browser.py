"""The real command, in headless Chromium."""

import base64
import json
import re
import signal
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import demoreel as dr
from builders import episodes, lerobot
from builders.browser import Chromium, playwright
from builders.viewer import PATIENCE, running, until

expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)

# The last resort, if Playwright itself is stuck. See builders/browser.py for why a signal will not do.
pytestmark = pytest.mark.timeout(300, method="thread")
CHROMIUM = Chromium()
FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORDING = Path(__file__).parents[3] / "shared/specimens/lerobot/unitree_g1_v21"
MARKUP = "<img src=x onerror=alert(1)><b>bold"
CENTRE = """canvas => {
    const context = new OffscreenCanvas(1, 1).getContext('2d');
    context.drawImage(canvas, -canvas.width / 2, -canvas.height / 2);
    return context.getImageData(0, 0, 1, 1).data[0];
}"""
AT_ONCE = "keys => keys.forEach(key => document.body.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true})))"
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
TOP_ROW_IS_INKED = "canvas => canvas.getContext('2d').getImageData(0, 6, canvas.width, 1).data.some(value => value)"


@pytest.fixture
def page():
    """Fails the test on an uncaught error, or on anything that the content security policy had to stop."""
    faults = []
    with CHROMIUM.page() as page:
        page.set_default_timeout(1000 * PATIENCE)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield page
    assert faults == []


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    """Episodes 0 and 1 have 10 and 30 steps. The video of episode 2 is missing."""
    folder = tmp_path_factory.mktemp("filmed")
    built = lerobot.Built(folder / "data", files=((10, 30), (5,)))
    windows = {"image": dr.Window(lerobot.CAMERA, [-1, 0]), "action": dr.Window("action", range(4))}
    dr.Samples(dr.open(built.root), windows).recipe.save(folder / "recipe.json")
    built.video(1).unlink()
    with running(built.root, "--marks", folder / "marks.json", "--recipe", folder / "recipe.json") as viewer:
        yield viewer.address, folder / "marks.json"


def expect_frame(page, step):
    """Of episode 1, whose frames are greys that count its rows."""
    expect(page.locator(".cameras")).to_have_attribute("data-step", str(step))
    assert page.locator(".camera canvas").evaluate(CENTRE) == pytest.approx(lerobot.grey(10 + step), abs=2.5)
    expect(page.locator(".curves .lane .value").first).to_have_text(str(10 + step))


def play_scrub_and_mark(page, location, marks, name, frames, start, step):
    """Every picture that appears must be its own step's. A recording may repeat a frame, nearly or exactly."""
    last = len(frames) - 1
    with running(location, "--marks", marks) as viewer:
        page.goto(f"{viewer.address}/episode?id={name}&step={start}")
        expect(page.locator(".cameras")).to_have_attribute("data-step", str(start))
        page.evaluate(RECORD)
        page.keyboard.press("Space")
        expect(page.locator(".cameras")).to_have_attribute("data-step", str(last))
        page.get_by_role("slider").fill(str(step))
        expect(page.locator(".cameras")).to_have_attribute("data-step", str(step))
        for key in "ki":
            page.keyboard.press(key)
        expect(page.get_by_role("button", name="Start here")).to_have_attribute("aria-pressed", "true")
    assert json.loads(marks.read_text())["episodes"] == {name: {"length": last + 1, "verdict": "keep", "start": step}}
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


def test_the_overview_sorts_searches_and_leads_to_an_episode(page, filmed):
    page.goto(filmed[0])
    lengths = page.locator("td.length")
    expect(lengths).to_have_text([re.compile(f"^{steps}") for steps in (10, 30, 5)])
    page.get_by_role("button", name="Steps").click()
    expect(lengths).to_have_text([re.compile(f"^{steps}") for steps in (5, 10, 30)])
    expect(page.locator(".histograms figcaption")).to_have_text(["x", "y"])
    expect(page.locator(".tree")).to_contain_text(lerobot.CAMERA)
    page.get_by_role("searchbox").fill(lerobot.TASKS[1].upper())
    expect(lengths).to_have_count(1)
    expect(page.locator("img.thumbnail")).to_have_js_property("naturalWidth", lerobot.SIZE[1])
    page.locator("td.episode a").click()
    expect_frame(page, 0)


def test_scrubbing_stepping_and_the_address_show_that_steps_frame(page, filmed):
    page.goto(f"{filmed[0]}/episode?id=1&step=7")
    expect_frame(page, 7)
    page.get_by_role("slider").fill("22")
    expect_frame(page, 22)
    for key, step in [("ArrowRight", 23), ("Shift+ArrowLeft", 13), ("End", 29)]:
        page.keyboard.press(key)
        expect_frame(page, step)
    plot = page.locator(".curves .plot").first
    expect(page.locator(".model")).to_contain_text("at step 29")  # which leaves 3 more steps on the axis
    plot.click(position={"x": plot.bounding_box()["width"] * 4.5 / 33, "y": 10})
    expect_frame(page, 4)
    expect(page).to_have_url(f"{filmed[0]}/episode?id=1&step=4")


def test_play_runs_to_the_last_frame(page, filmed):
    page.goto(f"{filmed[0]}/episode?id=1")
    expect_frame(page, 0)
    page.keyboard.press("Space")
    expect_frame(page, 29)
    expect(page.locator("button.play")).to_have_attribute("aria-label", "Play")
    expect(page).to_have_url(re.compile("step=29$"))


def test_play_waits_for_late_frames_and_shows_each_with_its_step(page, filmed):
    page.goto(f"{filmed[0]}/episode?id=1")
    expect_frame(page, 0)
    held = []
    page.route(re.compile("/frames"), lambda route: route.continue_() if held else held.append(route))
    page.keyboard.press("Space")
    until(lambda: page.wait_for_timeout(500) or held)  # longer than five steps take
    expect_frame(page, 0)
    page.evaluate(RECORD)
    held[0].continue_()
    expect_frame(page, 29)
    shown = {step: base64.b64decode(picture)[0] for step, _, picture in page.evaluate(RECORDED)}
    assert min(shown) == 1
    assert list(shown.values()) == pytest.approx([lerobot.grey(10 + step) for step in shown], abs=2.5)


def test_marks_from_the_keyboard_are_in_the_file(page, filmed):
    address, file = filmed
    page.goto(f"{address}/episode?id=1&step=3")
    expect_frame(page, 3)
    for key in ["x", "d", "i", "Shift+ArrowRight", "o", "p"]:
        page.keyboard.press(key)
    expect(page).to_have_url(re.compile("id=0"))
    assert json.loads(file.read_text())["episodes"] == {"1": {"length": 30, "verdict": "drop", "start": 3, "stop": 14}}
    page.goto(address)
    expect(page.locator("td.mark .badge")).to_have_text(["drop", "trimmed"])
    page.goto(f"{address}/episode?id=1&step=20")
    expect_frame(page, 20)
    page.keyboard.press("i")
    expect(page.locator(".marking .status")).to_contain_text("Not saved")
    page.keyboard.press("x")
    expect(page.locator(".marking .status")).to_have_text("Saved")
    assert json.loads(file.read_text())["episodes"] == {}


def test_a_key_pressed_after_leaving_does_not_mark_the_episode_that_was_left(page, filmed):
    page.goto(f"{filmed[0]}/episode?id=1")
    expect_frame(page, 0)
    page.evaluate(AT_ONCE, ["x", "k", "p", "d"])
    expect(page).to_have_url(re.compile("id=0"))
    assert json.loads(filmed[1].read_text())["episodes"]["1"] == {"length": 30, "verdict": "keep"}


def test_a_refused_mark_is_not_hidden_by_the_next(page, filmed):
    page.goto(f"{filmed[0]}/episode?id=1&step=3")
    expect_frame(page, 3)
    page.evaluate(AT_ONCE, ["x", "o", "End", "i", "d", "p"])
    expect(page.locator("button.drop")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".marking .status")).to_contain_text("Not saved")
    page.keyboard.press("p")
    expect(page).to_have_url(re.compile("id=0"))


def test_a_page_of_an_earlier_viewer_shows_no_frame_of_the_next(page, tmp_path):
    first, second = (episodes.arm(tmp_path / f"{seed}.hdf5", seed=seed).path for seed in range(2))
    with running(first, "--marks", tmp_path / "marks.json") as (address, *_):
        page.goto(f"{address}/episode?id=demo_0")
        expect(page.locator(".cameras")).to_have_attribute("data-step", "0")
    with running(second, "--marks", tmp_path / "marks.json", port=address.rpartition(":")[2]):
        page.keyboard.press("End")
        expect(page.locator(".camera .problem")).to_contain_text("Reload this page")


def test_the_sample_shows_its_padding(page, filmed):
    page.goto(f"{filmed[0]}/episode?id=1")
    expect(page.locator(".history figcaption")).to_have_text(["offset -1: padding", "offset 0"])
    page.keyboard.press("End")
    expect(page.locator(".entry:not(.pictured) .padding")).to_have_text("3 of 4 padding")
    assert page.locator(".history canvas").first.evaluate(CENTRE) == pytest.approx(lerobot.grey(38), abs=2.5)


def test_a_broken_episode_shows_its_error_and_the_rest_works(page, filmed):
    page.goto(filmed[0])
    expect(page.locator("tbody tr").last).to_contain_text("no frame")
    expect(page.locator("tbody tr").last.locator(".findings .badge").first).to_be_visible()
    page.goto(f"{filmed[0]}/episode?id=2&step=1")
    expect(page.locator(".camera .problem")).to_contain_text("file-001.mp4")
    expect(page.locator(".camera canvas")).to_be_hidden()
    expect(page.locator(".curves .lane .value").first).to_have_text("41")
    page.keyboard.press("p")
    expect_frame(page, 0)
    page.goto(f"{filmed[0]}/episode?id=77")
    expect(page.get_by_role("alert")).to_contain_text("has no episode '77'")


def test_markup_stays_text_and_a_long_curve_keeps_its_spike_and_its_finding(page, tmp_path):
    action = np.zeros((100_000, 2), np.float32)
    action[54_321, 0], action[70_000, 1] = 1, np.nan
    own = {"action": action, MARKUP: np.arange(100_000) > 50_000}
    data = episodes.dataset(tmp_path, [own], {"action": [MARKUP, "b"]})
    with running(data.path, "--task", MARKUP, "--marks", tmp_path / "marks.json") as (address, *_):
        page.goto(address)
        for place in ("td.task", ".histograms", ".tree"):
            expect(page.locator(place)).to_contain_text(MARKUP)
        assert page.locator("img, b").count() == 0
        page.locator("td.episode a").click()
        for place in (".task-text", ".bands .name[title^='<']", ".curves .name[title^='<']"):
            expect(page.locator(place)).to_have_text(MARKUP)
        assert page.locator("img, b").count() == 0
        expect(page.locator(".marked .lane")).to_be_visible()
        page.get_by_role("link", name="step 70,000").click()
        expect(page.locator(".curves .lane .value")).to_have_text(["0", "NaN"])
        assert page.locator(".curves canvas").first.evaluate(TOP_ROW_IS_INKED)


def test_a_mark_that_cannot_be_saved_after_ctrl_c_says_so(page, tmp_path):
    with running(episodes.counting(tmp_path, [3]).path, "--marks", tmp_path / "marks.json") as viewer:
        page.goto(f"{viewer.address}/episode?id=demo_0")
        expect(page.locator(".curves .lane").first).to_be_visible()
        viewer.process.send_signal(signal.SIGINT)
        viewer.process.wait(PATIENCE)
        page.keyboard.press("k")
        expect(page.locator(".marking .status")).to_contain_text("Not saved. The viewer does not answer")


@pytest.mark.parametrize(
    ("script", "cause"), [("echo 'Install the snap.' >&2; exit 1", "showed no page"), ("sleep 600", "within 2 s")]
)
def test_a_chromium_that_shows_no_page_counts_as_none(tmp_path, script, cause):
    (program := tmp_path / "chromium").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o700)
    with pytest.raises(pytest.skip.Exception, match=cause), Chromium(program, seconds_to_start=2).page():
        pass


def test_a_call_that_never_returns_ends_with_the_browser():
    with pytest.raises(playwright.Error, match=r"closed|crashed"), Chromium(seconds_to_end=1).page() as page:
        page.evaluate("new Promise(() => {})")
