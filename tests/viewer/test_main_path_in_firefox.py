"""Open, play, mark and go back, in Firefox."""

from builders import lerobot
from builders.firefox import firefox
from builders.viewer import running, saved_marks, until

TEXTS = "return [...document.querySelectorAll(arguments[0])].map(one => one.textContent)"


def test_open_play_mark_and_go_back(tmp_path):
    root = lerobot.Built(tmp_path / "data", files=((10, 30), (5,))).root
    with firefox() as browser, running(root, "--marks", tmp_path / "marks.json") as viewer:

        def expect(selector, texts):
            until(lambda: browser.execute_script(TEXTS, selector) == texts)

        def find(selector):
            return until(lambda: browser.find_elements("css selector", selector))[0]

        browser.get(viewer.at("/?sort=length"))
        expect("td.episode a", ["2", "0", "1"])
        find(".unchecked")
        find(".place-number")  # after which nothing moves the rows
        find("td.episode a[href$='id=0']").click()
        find(".cameras[data-step='0']")
        find("body").send_keys(" ")
        find(".cameras[data-step='9']")
        find("body").send_keys("k")
        expect(".marking .status", ["Saved"])
        assert saved_marks(tmp_path / "marks.json") == {"0": {"length": 10, "verdict": "keep"}}
        browser.back()
        expect("td.mark", ["", "keep", ""])
        expect("td.episode a", ["2", "0", "1"])
