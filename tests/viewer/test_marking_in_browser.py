"""Marks and labels in headless Chromium, also while the server's answers are held back."""

import re

import pytest

import demoreel as dr
from builders import episodes
from builders.browser import LAST_RESORT, expect, open_page, press, wait_until_whole
from builders.viewer import running, saved_marks, write_marks

pytestmark = LAST_RESORT
MARKUP = "<img src=x onerror=alert(1)><b>kind"
MARK, EPISODE = re.compile(r"/mark$"), re.compile(r"/api/episode\?")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    data = episodes.counting(folder, [30, 31, 32])
    with running(data.path, "--task", "stack", "--marks", folder / "marks.json") as viewer:
        yield viewer, folder / "marks.json"


@pytest.fixture
def viewer(served):
    return served[0]


@pytest.fixture
def file(served):
    write_marks(served[1], {})
    return served[1]


def settled(page, file):
    """The marks on disk, once the page has nothing left to do."""
    expect(page.locator("header.bar")).to_have_attribute("aria-busy", "false")
    return {
        name: {key: value for key, value in mark.items() if key != "length"} for name, mark in saved_marks(file).items()
    }


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def test_a_lit_trim_goes_out_when_clicked_and_clear_can_be_undone(page, hold, viewer, file):
    marked = {"demo_0": {"verdict": "keep", "start": 4, "stop": 20}}
    write_marks(file, {"demo_0": {"length": 30, **marked["demo_0"]}})
    open_page(page, viewer.at("/episode?id=demo_0"))
    button(page, "End here").click()
    assert settled(page, file) == {"demo_0": {"verdict": "keep", "start": 4}}
    saving = hold(MARK, "PUT")
    button(page, "Clear").click()
    saving.wait()
    assert saved_marks(file) == {}
    press(page, "z", "Control+z")
    saving.release()
    assert settled(page, file) == marked
    expect(button(page, "Undo")).to_be_disabled()
    press(page, "Control+Shift+Z")
    assert settled(page, file) == {"demo_0": {"verdict": "keep", "start": 4}}
    button(page, "Undo").click()
    assert settled(page, file) == marked


def test_keys_reach_their_own_episodes_however_late_the_answers_come(page, hold, viewer, file):
    opening, saving = hold(EPISODE), hold(MARK, "PUT")
    page.goto(viewer.at("/episode?id=demo_0&step=2"))
    opening.wait()
    press(page, "d", "i", "ArrowRight")
    opening.release()
    saving.wait()
    moving = hold(EPISODE)
    press(page, "o", "n", "Shift+ArrowRight", "k", "l")
    saving.release()
    moving.wait()
    page.keyboard.type("pick and drop")  # each letter would be a command
    press(page, "Enter", "o", "n", "f", "n", "d")
    moving.release()
    marked = {
        "demo_0": {"verdict": "drop", "start": 2, "stop": 4},
        "demo_1": {"verdict": "keep", "stop": 11, "subtasks": [[0, 11, "pick and drop"]]},
    }
    assert settled(page, file) == marked | {"demo_2": {"success": False}}
    expect(page.get_by_role("alert")).to_have_text("There is no next episode. That leaves 1 later key without effect.")
    press(page, "z", "z")
    del marked["demo_1"]["stop"]
    assert settled(page, file) == marked
    expect(page).to_have_url(re.compile("id=demo_1"))  # where the undo is seen


def test_a_change_from_another_tab_is_shown_and_never_erased_unseen(page, hold, viewer, file):
    refreshing = hold(MARK)
    open_page(page, viewer.at("/episode?id=demo_0"))
    with page.expect_popup() as opened:
        page.evaluate("open(location.href)")
    other = opened.value
    wait_until_whole(other)
    button(other, "Drop").click()
    assert settled(other, file) == {"demo_0": {"verdict": "drop"}}
    refreshing.wait()
    saving = hold(MARK, "PUT")
    press(page, "k", "x", "z")
    saving.release()
    assert settled(page, file) == {"demo_0": {"verdict": "drop"}}
    expect(page.get_by_role("alert")).to_contain_text("changed in another tab")
    expect(button(page, "Drop")).to_have_attribute("aria-pressed", "true")

    press(page, "k")
    assert settled(page, file) == {"demo_0": {"verdict": "keep"}}
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(button(other, "Keep")).to_have_attribute("aria-pressed", "true")
    again = hold(MARK)
    refreshing.release()  # which was asked for before "keep" was saved
    again.wait()
    expect(button(page, "Keep")).to_have_attribute("aria-pressed", "true")
    again.release()

    button(other, "Undo").click()
    expect(other.get_by_role("alert")).to_contain_text("has since been changed elsewhere")
    press(other, "n", "d")
    assert settled(other, file)["demo_1"] == {"verdict": "drop"}
    moving = hold(EPISODE)
    press(page, "n", "k")
    moving.release()
    assert settled(page, file) == {"demo_0": {"verdict": "keep"}, "demo_1": {"verdict": "drop"}}
    expect(page.get_by_role("alert")).to_contain_text("Not saved: demo_1")


def test_a_crossed_trim_names_its_cause_even_after_moving_on(page, hold, viewer, file):
    open_page(page, viewer.at("/episode?id=demo_0&step=3"))
    saving = hold(MARK, "PUT")  # so that D comes before the message, and is no answer to it
    press(page, "o", "End", "i", "d", "n", "k")
    saving.release()
    assert settled(page, file) == {"demo_0": {"verdict": "drop", "stop": 4}, "demo_1": {"verdict": "keep"}}
    expect(page.get_by_role("alert")).to_contain_text("demo_0. It would end at step 3, before it starts at step 29.")
    press(page, "Escape")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_an_earlier_text_can_be_chosen_before_the_editor_is_there(page, hold, viewer, file):
    write_marks(file, {"demo_1": {"length": 31, "subtasks": [[0, 5, "reach"]]}})
    open_page(page, viewer.at("/episode?id=demo_0&step=9"))
    saving = hold(MARK, "PUT")
    press(page, "k", "l", "ArrowDown", "Enter")
    saving.release()
    assert settled(page, file)["demo_0"] == {"verdict": "keep", "subtasks": [[0, 10, "reach"]]}


def test_a_tab_asks_before_it_closes_with_changes_waiting(page, hold, viewer, file):
    open_page(page, viewer.at("/episode?id=demo_0"))
    saving = hold(MARK, "PUT")
    press(page, "k", "n", "d")
    saving.wait()
    with page.expect_event("dialog") as asked:
        page.close(run_before_unload=True)
    asked.value.dismiss()
    saving.release()
    assert settled(page, file) == {"demo_0": {"verdict": "keep"}, "demo_1": {"verdict": "drop"}}


def test_labels_are_set_edited_removed_and_undone(page, viewer, file):
    open_page(page, viewer.at("/episode?id=demo_0&step=9"))
    text, spans = page.get_by_role("textbox"), page.locator(".spans button")
    press(page, "s", "t")
    expect(text).to_have_value("stack")
    text.fill(MARKUP)
    press(page, "Enter", "l")
    text.fill(MARKUP)
    press(page, "Enter", "End", "l")
    text.fill("lift")
    press(page, "Enter", "Shift+ArrowLeft", "b", "ArrowRight", "l")
    page.keyboard.type("KIND")
    expect(page.locator(".suggestions button")).to_have_text([MARKUP])
    press(page, "ArrowDown", "Enter")
    subtasks = [[0, 10, MARKUP], [10, 19, "lift"], [19, 21, MARKUP], [21, 30, "lift"]]
    assert settled(page, file) == {"demo_0": {"task": MARKUP, "success": True, "subtasks": subtasks}}
    expect(spans).to_have_text([MARKUP, "lift", MARKUP, "lift"])
    expect(page.locator(".labels p")).to_have_text([MARKUP, "Recorded as: stack"])
    assert page.locator("img, b").count() == 0

    press(page, "Delete")
    expect(spans).to_have_count(3)
    spans.first.click()
    page.get_by_label("Last step").fill("11")
    text.fill("reach")
    button(page, "Save").click()
    expect(spans.first).to_have_text("reach")
    spans.last.click()
    button(page, "Remove").click()
    assert settled(page, file)["demo_0"]["subtasks"] == [[0, 12, "reach"], [12, 19, "lift"]]
    box = page.locator(".track").bounding_box()
    for step, act in [(24, page.mouse.down), (27, page.mouse.up)]:
        page.mouse.move(box["x"] + box["width"] * (step + 0.5) / 30, box["y"] + 5)
        act()
    expect(page.get_by_label("First step")).to_have_value("24")
    expect(page.get_by_label("Last step")).to_have_value("27")
    press(page, "Escape", "z", "z", "z")
    assert settled(page, file)["demo_0"]["subtasks"] == subtasks
    labelled = dr.open(file.with_name("data.hdf5")).select(file)[0]
    assert (labelled.task, list(labelled["subtask"][9:11])) == (MARKUP, [MARKUP, "lift"])
