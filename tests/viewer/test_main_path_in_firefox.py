"""Open, play, mark, label and go back, in Firefox."""

from functools import partial

from builders import lerobot
from builders.firefox import expect_result, firefox, press, webdriver
from builders.viewer import running, saved_marks

TEXTS = "return [...document.querySelectorAll(arguments[0])].map(one => one.textContent)"
IS_WHOLE = "return Boolean(document.querySelector(arguments[0])) && !document.querySelector('[aria-busy=true]')"


def test_open_play_mark_label_and_go_back(tmp_path):
    root = lerobot.Built(tmp_path / "data", files=((10, 30), (5,))).root
    with firefox() as browser, running(root, "--marks", tmp_path / "marks.json") as viewer:
        expect = partial(expect_result, browser)
        browser.get(viewer.at("/?sort=length"))
        expect(True, IS_WHOLE, "main.overview")
        expect(["2", "0", "1"], TEXTS, "td.episode a")
        browser.find_element("css selector", "td.episode a[href$='id=0']").click()
        expect(True, IS_WHOLE, ".cameras[data-step='0']")
        press(browser, " ")
        expect(True, IS_WHOLE, ".cameras[data-step='9']")
        press(browser, "k", "l", "pick and drop", webdriver.Keys.ENTER, "s")
        expect(True, IS_WHOLE, ".labels .keep[aria-pressed=true]")
        labels = {"success": True, "subtasks": [[0, 10, "pick and drop"]]}
        assert saved_marks(tmp_path / "marks.json") == {"0": {"length": 10, "verdict": "keep", **labels}}
        expect("?id=0&step=9", "return location.search")
        browser.execute_script("setTimeout(() => history.back())")  # Selenium's own waits for a load that is cut short
        expect(["keep", "success", "subtasks"], TEXTS, "tbody tr:nth-child(2) td.mark .badge")
        expect(["2", "0", "1"], TEXTS, "td.episode a")
