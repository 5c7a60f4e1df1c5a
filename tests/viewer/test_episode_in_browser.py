"""What an episode's page shows, and how it follows links and keys, in headless Chromium."""

import re

import numpy as np
import pytest

import demoreel as dr
from builders import episodes, lerobot
from builders.browser import LAST_RESORT, expect, expect_step, open_page, press, resize, wait_until_whole
from builders.viewer import running, until

pytestmark = LAST_RESORT
JOINTS = [f"joint_{number}" for number in range(20)]
CAMERAS = [f"observation/sensors/head_mounted_stereo_camera_rectified_{side}" for side in ("left", "middle", "right")]
STAMP = 1_700_000_000_123_456_789
STEPS, MOVING = 40, 25
# The rows of the canvas, from the top, that are most blue and most orange near its left edge, once it has both.
INKED_ROWS = """canvas => {
    const {data} = canvas.getContext('2d').getImageData(12, 0, 1, canvas.height);
    const tints = Array.from({length: canvas.height}, (_, y) => (data[4 * y + 2] - data[4 * y]) * data[4 * y + 3]);
    const extremes = [Math.max(...tints), Math.min(...tints)];
    return extremes.every(Boolean) && extremes.map(tint => tints.indexOf(tint));
}"""


@pytest.fixture(scope="module")
def viewer(tmp_path_factory):
    """In `demo_0`, the actions rise from 0.6 and the state from 0.28, until step 24. `demo_2` is empty.

    Most episodes have an idle end, which in `demo_3` begins at step 20.
    """
    folder = tmp_path_factory.mktemp("shown")
    rise = (np.arange(STEPS).clip(max=MOVING - 1) / 100).repeat(len(JOINTS)).reshape(STEPS, -1).astype(np.float32)
    own = {
        "action": 0.6 + rise,
        "state": 0.28 + rise,
        "wrench": np.where(np.arange(STEPS) == 17, np.nan, np.arange(STEPS))[:, None],
        "stamp_ns": STAMP + 33_000_001 * np.arange(STEPS),
        "wall_clock": 1.7e9 + np.arange(STEPS) / 32,
    } | {key: np.zeros((STEPS, 16, 16, 3), np.uint8) for key in CAMERAS}
    with pytest.warns(dr.DataWarning, match="demo_2"):
        data = episodes.dataset(
            folder,
            [
                own,
                own | {"action": rise + np.linspace(0, 1, STEPS, dtype=np.float32)[:, None]},
                {key: values[:0] for key, values in own.items()},
                *(own | {"action": rise.clip(max=rise[last])} for last in (20, 22)),
            ],
            {"action": JOINTS, "state": JOINTS},
        )
    with running(data.path, "--marks", folder / "marks.json") as running_viewer:
        yield running_viewer


def group(page, key):
    return page.locator(f".curves details[data-field='{key}']")


def test_an_action_and_its_state_share_a_lane_and_a_labelled_scale(page, viewer):
    open_page(page, viewer.at("/episode?id=demo_0"))
    lanes = page.locator(".curves .lane")
    expect(lanes).to_have_count(len(JOINTS))
    expect(lanes.first.locator(".value")).to_have_text(["0.6000", "0.2800"])
    expect(lanes.first.locator(".scale span")).to_have_text(["0.8400", "0.2800"])
    action, state = until(lambda: lanes.first.locator("canvas").first.evaluate(INKED_ROWS))
    assert action < state
    press(page, "+", "+")
    expect(lanes.first.locator(".scale span")).to_have_text(["0.7000", "0.2800"])
    lanes.last.scroll_into_view_if_needed()
    expect(lanes.first).not_to_be_in_viewport()
    heading = group(page, "action").locator("summary")
    expect(heading.locator("span")).to_have_text(["action", "state"])
    pinned = page.locator(".pinned").bounding_box()
    assert heading.bounding_box()["y"] == pytest.approx(pinned["y"] + pinned["height"], abs=1)


def test_a_link_shows_the_place_that_it_names(page, hold, viewer):
    findings = hold(re.compile("/api/findings"))
    page.goto(viewer.at("/episode?id=demo_0&step=30&stop=35&field=wall_clock"))
    expect_step(page, 30)
    expect(group(page, "wall_clock").locator(".lane")).to_be_in_viewport(ratio=0.9)
    findings.release()  # their lane comes in above it
    wait_until_whole(page)
    expect(group(page, "wall_clock").locator(".lane")).to_be_in_viewport(ratio=0.9)
    page.locator(".found").get_by_role("link", name=re.compile("wrench.*step 17")).click()
    expect(group(page, "wrench").locator(".value")).to_have_text("NaN")
    expect(group(page, "wrench").locator(".lane")).to_be_in_viewport()
    page.locator(".found summary", has_text="idle").click()
    page.locator(".found details", has_text="stands still").get_by_role("link").click()
    expect_step(page, MOVING - 1)
    shade, whole = (page.locator(name).bounding_box() for name in (".shade", ".overlay"))
    assert shade["width"] / whole["width"] == pytest.approx((STEPS - MOVING + 1) / STEPS, abs=0.01)
    open_page(page, viewer.at())
    page.locator(".found summary", has_text="idle").click()
    page.locator(".found").get_by_role("link", name=re.compile("demo_3.*steps 20.39")).click()
    expect_step(page, 20)
    open_page(page, viewer.at("/episode?id=demo_2"))
    expect(page.locator("h1")).to_contain_text("demo_2")
    expect(page.locator(".panel").first).to_contain_text(re.compile("left out.*has no steps"))


def test_curves_cameras_and_speed_are_kept_for_the_next_episode(page, viewer):
    open_page(page, viewer.at("/episode?id=demo_0"))
    for key in ("action", "wrench"):
        group(page, key).locator("summary").click()
    page.get_by_text("Choose cameras").click()
    page.get_by_role("checkbox").first.uncheck()
    page.get_by_label("Speed").select_option("2")
    page.keyboard.press("n")
    for arrive in (lambda: expect(page).to_have_url(re.compile("id=demo_1")), page.reload):
        arrive()
        expect(page.locator(".curves details[open] summary")).to_have_text(["wrench"])
        expect(page.locator(".camera:visible")).to_have_count(2)
        expect(page.get_by_label("Speed")).to_have_value("2")


def test_a_narrow_window_tells_cameras_apart_and_opens_the_model_panel_in_sight(page, viewer):
    resize(page, 683, 500)
    open_page(page, viewer.at("/episode?id=demo_0"))
    names = page.locator(".camera figcaption span:first-child")
    expect(names).to_have_text([key.rpartition("/")[2] for key in CAMERAS])
    assert names.evaluate_all("names => names.every(name => name.scrollWidth <= name.clientWidth)")
    page.keyboard.press("m")
    expect(page.locator(".model .entry").first).to_be_in_viewport()
    assert page.locator(".model").bounding_box()["y"] < page.locator(".plots").bounding_box()["y"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 683


def test_keys_do_what_is_expected_wherever_the_focus_is(page, viewer):
    open_page(page, viewer.at("/episode?id=demo_0"))
    lanes, heading = page.locator(".curves .lane"), group(page, "wrench").locator("summary")
    page.get_by_label("Speed").click()
    press(page, "Escape", "ArrowRight")
    expect_step(page, 1)
    expect(page.get_by_label("Speed")).to_have_value("1")
    expect(lanes.first).to_be_in_viewport()
    page.get_by_role("slider").focus()
    page.keyboard.press("PageDown")
    expect(lanes.first).not_to_be_in_viewport()
    expect(page.get_by_role("slider")).to_have_value("1")
    press(page, "Tab")  # after a click, Space would mean play
    heading.focus()
    page.keyboard.press("Space")
    expect(group(page, "wrench").locator(".value")).to_have_text("1")
    heading.click()
    press(page, "End", "ArrowLeft", "Space")
    expect(page.locator(".transport .place")).to_contain_text(f"step {STEPS - 1} ")
    expect(group(page, "wrench")).to_have_js_property("open", False)


def test_a_time_stamp_keeps_its_digits(page, viewer):
    open_page(page, viewer.at("/episode?id=demo_0&step=1&field=stamp_ns"))
    expect(group(page, "stamp_ns").locator(".value")).to_have_text(str(STAMP + 33_000_001))
    group(page, "wall_clock").locator("summary").click()
    expect(group(page, "wall_clock").locator(".value")).to_have_text("1700000000.031")


def double(batch):
    return {"action": 2 * batch["action"]}


def test_what_can_be_shown_is_shown_and_a_video_that_is_put_back_plays(page, tmp_path):
    built = lerobot.Built(tmp_path / "data")
    windows = {"image": dr.Window(lerobot.CAMERA), "action": dr.Window("action", range(2))}
    transforms = [dr.ToFloat("image"), dr.Slice("action", [0]), dr.Apply(double, keys=["action"])]
    dr.Samples(dr.open(built.root), windows, transforms).recipe.save(tmp_path / "recipe.json")
    away = built.video(1).rename(tmp_path / "away.mp4")
    with running(built.root, "--marks", tmp_path / "marks.json", "--recipe", tmp_path / "recipe.json") as viewer:
        open_page(page, viewer.at("/episode?id=2"))
        expect(page.locator(".model .entry p")).to_have_text([re.compile("action 2.1 · float32 · 7 to 8")])
        expect(page.locator(".model .problem")).to_contain_text("file-001.mp4 is missing")
        expect(page.locator(".model")).to_contain_text("what your function double gets")
        away.rename(built.video(1))
        page.reload()
        expect(page.locator(".model .entry b")).to_have_text(["image", "action"])
        expect_step(page, 0)
        expect(page.locator(".camera canvas")).to_be_visible()
        expect(page.locator(".model .problem")).to_have_count(0)
