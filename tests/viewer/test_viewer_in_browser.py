"""The real command, in headless Chromium."""

import re
import signal
from pathlib import Path

import numpy as np
import pytest

import demoreel as dr
from builders import episodes, lerobot
from builders.browser import LAST_RESORT, expect, expect_step, open_page, press, wait_until_whole
from builders.viewer import PATIENCE, running, saved_marks, until
from demoreel.viewer import server

pytestmark = LAST_RESORT
MARKUP = "<img src=x onerror=alert(1)><b>bold"
CENTRE = """canvas => {
    const context = new OffscreenCanvas(1, 1).getContext('2d');
    context.drawImage(canvas, -canvas.width / 2, -canvas.height / 2);
    return context.getImageData(0, 0, 1, 1).data[0];
}"""
NOTE_SHOWN = f"""() => {{
    const [cameras, canvas] = [".cameras", ".camera canvas"].map(name => document.querySelector(name));
    window.shown = [];
    const note = () => shown.push([Number(cameras.dataset.step), ({CENTRE})(canvas)]);
    new MutationObserver(note).observe(cameras, {{attributeFilter: ["data-step"]}});
}}"""
TOP_ROW_IS_INKED = "canvas => canvas.getContext('2d').getImageData(0, 8, canvas.width, 1).data.some(value => value)"


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    """Episodes 0 and 1 have 10 and 30 steps. The video of episode 2 is missing."""
    folder = tmp_path_factory.mktemp("filmed")
    built = lerobot.Built(folder / "data", files=((10, 30), (5,)))
    windows = {"image": dr.Window(lerobot.CAMERA, [-1, 0]), "action": dr.Window("action", range(4))}
    dr.Samples(dr.open(built.root), windows).recipe.save(folder / "recipe.json")
    built.video(1).unlink()
    with running(built.root, "--marks", folder / "marks.json", "--recipe", folder / "recipe.json") as viewer:
        yield viewer, folder / "marks.json"


def expect_frame(page, step):
    """Of episode 1, whose frames are greys that count its rows."""
    expect_step(page, step)
    assert page.locator(".camera canvas").evaluate(CENTRE) == pytest.approx(lerobot.grey(10 + step), abs=2.5)
    expect(page.locator(".curves .lane .value").first).to_have_text(str(10 + step))


def test_the_overview_sorts_searches_and_leads_to_an_episode(page, filmed):
    open_page(page, filmed[0].at())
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
    open_page(page, filmed[0].at("/episode?id=1&step=7"))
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
    expect(page).to_have_url(f"{filmed[0].address}/episode?id=1&step=4")


def test_play_runs_to_the_last_frame(page, filmed):
    open_page(page, filmed[0].at("/episode?id=1"))
    expect_frame(page, 0)
    page.keyboard.press("Space")
    expect_frame(page, 29)
    expect(page.locator("button.play")).to_have_attribute("aria-label", "Play")
    expect(page).to_have_url(re.compile("step=29$"))


def test_play_waits_for_late_frames_and_shows_each_with_its_step(page, hold, filmed):
    open_page(page, filmed[0].at("/episode?id=1"))
    expect_frame(page, 0)
    page.evaluate(NOTE_SHOWN)
    frames = hold(re.compile("/frames"))
    press(page, "Space")
    frames.wait()
    page.wait_for_timeout(500)  # five steps' time, in which nothing may happen
    assert page.evaluate("shown") == []
    frames.release()
    expect_frame(page, 29)
    steps, greys = zip(*page.evaluate("shown"), strict=True)
    assert steps[0] == 1
    assert list(greys) == pytest.approx([lerobot.grey(10 + step) for step in steps], abs=2.5)


def test_a_frame_that_the_cursor_has_left_fades_until_the_next_comes(page, hold, filmed):
    open_page(page, filmed[0].at("/episode?id=1"))
    expect_frame(page, 0)
    frames = hold(re.compile("/frames"))
    page.keyboard.press("End")
    expect(page.locator(".camera canvas")).to_have_css("opacity", "0.4")
    frames.release()
    expect_frame(page, 29)
    expect(page.locator(".camera canvas")).to_have_css("opacity", "1")


def test_marks_from_the_keyboard_are_in_the_file(page, filmed):
    viewer, file = filmed
    open_page(page, viewer.at("/episode?id=1&step=3"))
    expect_frame(page, 3)
    press(page, "x", "d", "i", "Shift+ArrowRight", "o", "p")
    expect(page).to_have_url(re.compile("id=0"))
    assert saved_marks(file) == {"1": {"length": 30, "verdict": "drop", "start": 3, "stop": 14}}
    open_page(page, viewer.at())
    expect(page.locator("td.mark .badge")).to_have_text(["drop", "trimmed"])
    open_page(page, viewer.at("/episode?id=1&step=20"))
    expect_frame(page, 20)
    page.keyboard.press("i")
    expect(page.locator(".marking .status")).to_contain_text("Not saved")
    page.keyboard.press("x")
    expect(page.locator(".marking .status")).to_have_text("Saved")
    assert saved_marks(file) == {}


def test_the_sample_shows_its_padding(page, filmed):
    open_page(page, filmed[0].at("/episode?id=1"))
    expect(page.locator(".history figcaption")).to_have_text(["offset -1: padding", "offset 0"])
    page.keyboard.press("End")
    expect(page.locator(".entry:not(.pictured) .padding")).to_have_text("3 of 4 padding")
    assert page.locator(".history canvas").first.evaluate(CENTRE) == pytest.approx(lerobot.grey(38), abs=2.5)


def test_a_broken_episode_shows_its_error_and_the_rest_works(page, filmed):
    open_page(page, filmed[0].at())
    expect(page.locator("tbody tr").last).to_contain_text("no frame")
    expect(page.locator("tbody tr").last.locator(".findings .badge").first).to_be_visible()
    open_page(page, filmed[0].at("/episode?id=2&step=1"))
    expect(page.locator(".camera .problem")).to_contain_text("file-001.mp4")
    expect(page.locator(".camera canvas")).to_be_hidden()
    expect(page.locator(".curves .lane .value").first).to_have_text("41")
    page.keyboard.press("p")
    expect_frame(page, 0)
    open_page(page, filmed[0].at("/episode?id=77"))
    expect(page.get_by_role("alert")).to_contain_text("has no episode '77'")


def test_markup_stays_text_and_a_long_curve_keeps_its_spike_and_its_finding(page, tmp_path):
    action = np.zeros((100_000, 2), np.float32)
    action[54_321, 0], action[70_000, 1] = 1, np.nan
    own = {"action": action, MARKUP: np.arange(100_000) > 50_000}
    data = episodes.dataset(tmp_path, [own], {"action": [MARKUP, "b"]})
    with running(data.path, "--task", MARKUP, "--marks", tmp_path / "marks.json") as viewer:
        open_page(page, viewer.at())
        for place in ("td.task", ".histograms", ".tree"):
            expect(page.locator(place)).to_contain_text(MARKUP)
        assert page.locator("img, b").count() == 0
        page.locator("td.episode a").click()
        for place in (".task-text", ".bands .name[title^='<']", ".curves .name[title^='<']"):
            expect(page.locator(place)).to_have_text(MARKUP)
        wait_until_whole(page)
        assert page.locator("img, b").count() == 0
        expect(page.locator(".marked .lane")).to_be_visible()
        page.get_by_role("link", name="action · step 70,000").click()
        expect(page.locator(".curves .lane .value")).to_have_text(["0", "NaN"])
        until(lambda: page.locator(".curves canvas").first.evaluate(TOP_ROW_IS_INKED))


@pytest.mark.usefixtures("hold")  # for its routing
def test_a_page_that_outlives_its_viewer_says_so_and_neither_shows_nor_marks_the_next(page, filmed, tmp_path):
    with running(episodes.arm(tmp_path).path, "--marks", tmp_path / "marks.json") as viewer:
        open_page(page, viewer.at("/episode?id=demo_0"))
        expect_step(page, 0)
        viewer.process.send_signal(signal.SIGINT)
        viewer.process.wait(PATIENCE)
    press(page, "k")
    expect(page.locator(".notices")).to_contain_text("Not saved: demo_0. The viewer does not answer")

    def as_if_on_that_port(route):
        route.fulfill(response=route.fetch(url=route.request.url.replace(viewer.address, filmed[0].address), timeout=0))

    page.route(re.compile("/api/"), as_if_on_that_port)
    press(page, "End", "k")
    for place in (".camera .problem", ".notices"):
        expect(page.locator(place)).to_contain_text("has been started again")


def test_the_browser_is_let_in_through_a_private_file_and_its_cookie_gives_no_data(page, filmed, monkeypatch):
    def open_in_browser(location):
        assert viewer.token not in location
        assert Path(location.removeprefix("file://")).parent.stat().st_mode & 0o77 == 0
        page.goto(location, wait_until="commit")
        expect(page.locator("td.episode a")).to_have_count(3)

    viewer = filmed[0]
    monkeypatch.setattr("webbrowser.open", open_in_browser)
    monkeypatch.setattr(server, "_SECONDS_FOR_BROWSER", 0)
    server._send_browser_to(viewer.at())
    assert viewer.token not in page.url
    page.reload()
    wait_until_whole(page)
    until(lambda: page.locator("img.thumbnail").first.evaluate("image => image.naturalWidth"))
    assert viewer.token not in str(page.context.cookies())
    assert page.evaluate("fetch('/api/dataset').then(response => response.status)") == 403
