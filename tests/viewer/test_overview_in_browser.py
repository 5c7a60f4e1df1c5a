"""The list of episodes and the findings, in headless Chromium."""

import re
import shlex
import subprocess

import numpy as np
import pytest

import demoreel as dr
from builders import hdf5, lerobot
from builders.browser import LAST_RESORT, expect, expect_step, open_page, press, resize, wait_until_whole
from builders.command_line import run
from builders.viewer import running, saved_marks, write_marks

pytestmark = LAST_RESORT
EPISODES, STEPS = 60, 40
TASKS = ["pick the cube", "pick the cube and drop it"]
WITH_NAN, IDLE_AT_END, IN_OTHER_UNITS, WITH_BAD_FORCE = 7, 12, 20, 33
RECORDED_SUCCESS = {4: True, 40: True, 42: False}
LONG = "recorded_on_the_left_table_of_the_second_floor_by_the_night_shift_"
# The least contrast of any text that is shown, by the formula of WCAG, and that text.
LEAST_CONTRAST = """() => {
    const context = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = layers => {
        for (const layer of layers) Object.assign(context, {fillStyle: layer}).fillRect(0, 0, 1, 1);
        const linear = [...context.getImageData(0, 0, 1, 1).data].map(byte => byte / 255)
            .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05;
    };
    const behind = one => one ? [...behind(one.parentElement), getComputedStyle(one).backgroundColor] : [];
    const hasText = one => [...one.childNodes].some(node => node instanceof Text && node.data.trim());
    return [...document.body.querySelectorAll(":not(:disabled)")].filter(one => hasText(one) && one.checkVisibility())
        .map(one => {
            const ratio = luminance([...behind(one), getComputedStyle(one).color]) / luminance(behind(one));
            return [Math.max(ratio, 1 / ratio), one.textContent];
        }).sort((a, b) => a[0] - b[0])[0];
}"""


def name(number):
    return f"{LONG}{number}"


def names(*numbers):
    return list(map(name, numbers))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Even episodes have the first task, and the last ten are for validation. One more is empty."""
    folder = tmp_path_factory.mktemp("listed") / "Ann's $HOME & more"
    rng, arrays, attributes = np.random.default_rng(0), {}, {}
    for number in range(EPISODES):
        phases = np.linspace(0, 3, STEPS)[:, None] + [0, 1, 2] + rng.uniform(-0.2, 0.2, 3)
        action = (np.sin(phases) * rng.uniform(0.9, 1.1, 3)).astype(np.float32)
        own = {"action": action * (57 if number == IN_OTHER_UNITS else 1), "force": action + 2}
        own |= {"state": np.c_[own["action"], np.ones(STEPS, np.float32)], "image": hdf5.frames(STEPS, number)}
        if number == WITH_NAN:
            own["action"][15, 1] = np.nan
        if number == IDLE_AT_END:
            own["action"][30:] = own["action"][30] - 0.2
        if number == WITH_BAD_FORCE:
            own["force"][22, 0] = np.inf
        arrays |= {f"data/{name(number)}/{key}": values for key, values in own.items()}
        stated = {"success": RECORDED_SUCCESS[number]} if number in RECORDED_SUCCESS else {}
        attributes[f"data/{name(number)}"] = {"task": TASKS[number % 2], **stated}
    arrays |= {f"data/{name(EPISODES)}/{key}": values[:0] for key, values in own.items()}
    arrays |= {"mask/train": np.array(names(*range(50)), "S"), "mask/valid": np.array(names(*range(50, 60)), "S")}
    path = hdf5.write(folder / "data.hdf5", arrays, attributes)
    with running(path, "--fps", 10, "--marks", folder / "my marks.json") as viewer:
        yield viewer, folder / "my marks.json"


@pytest.fixture
def viewer(served):
    served[1].unlink(missing_ok=True)
    return served[0]


@pytest.fixture
def mark(served):
    def write(marks):
        write_marks(served[1], {name(number): {"length": STEPS, **one} for number, one in marks.items()})

    return write


def open_list(page, viewer, query=""):
    open_page(page, viewer.at(f"/?{query}" if query else "/"))


def expect_listed(page, *numbers):
    expect(page.locator("td.episode a")).to_have_text(names(*numbers))


def expect_episode(page, number, step=0):
    expect(page.locator("h1")).to_have_text(re.compile(f"{name(number)}$"))
    expect_step(page, step)
    wait_until_whole(page)
    expect(page).to_have_url(re.compile(f"{name(number)}&step={step}"))  # which must not change while the page is left


def test_the_list_is_as_it_was_left_and_n_and_p_follow_it(page, viewer):
    open_list(page, viewer)
    page.get_by_role("searchbox").fill("cube night")
    page.get_by_label("Filter by split").select_option("train")
    page.get_by_role("button", name="Episode").click()
    page.get_by_role("button", name="Next page").first.click()
    page.locator(".found summary", has_text="non-finite-action").click()
    page.locator(".tree summary").first.click()
    for go_back in (page.locator("h1 a").click, page.go_back):
        link = page.locator("td.episode a").nth(20)
        link.scroll_into_view_if_needed()
        top = page.evaluate("scrollY")
        assert top > 0
        link.click()
        expect_episode(page, 4)
        expect(page.locator("header nav")).to_contain_text("46 of 50")
        for key, number in [("n", 3), ("p", 4)] if go_back != page.go_back else []:
            page.keyboard.press(key)
            expect_episode(page, number)
        go_back()
        wait_until_whole(page, "main.overview")
        expect_listed(page, *range(24, -1, -1))
        expect(page.get_by_role("searchbox")).to_have_value("cube night")
        expect(page.locator(".found details[open] summary")).to_have_text([re.compile("non-finite-action")])
        expect(page.locator(".tree details[open]")).to_have_count(0)
        expect(page.locator("html")).to_have_js_property("scrollTop", top)


def test_filters_count_and_a_search_finds_what_was_meant(page, viewer, mark):
    labels = {"verdict": "keep", "task": "wave", "success": False}
    mark({1: {"verdict": "keep"}, 2: {"verdict": "drop"}, 51: {"verdict": "drop"}, 4: labels})
    open_list(page, viewer)
    search, count = page.get_by_role("searchbox"), page.locator(".list").get_by_role("status")
    for typed, found in [(TASKS[0], 29), ("cube pick", 59), ('"cube pick"', 0), ('"and drop" _5', 6), ('"drop"', 31)]:
        search.fill(typed)
        expect(count).to_have_text(f"1–{min(found, 25)} of {found}" if found else "0 episodes")  # noqa: RUF001
    for typed, numbers in [("Drop", [2, 51]), ("error", [WITH_NAN]), ("success", [40]), ("failure", [4, 42])]:
        search.fill(typed)
        expect_listed(page, *numbers)
    expect(page.locator("td.mark .outcome")).to_have_text(["recorded failure"])
    search.fill("wave")
    expect(page.locator("td.task")).to_have_text(["wave"])
    expect(page.locator("td.mark .badge")).to_have_text(["keep", "failure", "relabelled"])
    page.get_by_role("button", name="Clear filters").click()
    tasks = page.get_by_label("Filter by task")
    expect(tasks.locator("option")).to_have_text(["All tasks", f"{TASKS[0]} (29)", f"{TASKS[1]} (30)", "wave (1)"])
    tasks.select_option(TASKS[1])
    page.get_by_label("Filter by split").select_option("valid")
    marks = page.get_by_label("Filter by mark")
    expect(marks.locator("option")).to_have_text(["All marks", "drop (1)", "unmarked (4)"])
    marks.select_option("unmarked")
    expect_listed(page, 53, 55, 57, 59)


def test_a_search_for_findings_says_that_the_check_is_still_running(page, viewer):
    def answer(route):
        if is_running:
            route.fulfill(json={"done": False}, headers={"Demoreel-Server": route.request.headers["demoreel-server"]})
        else:
            route.fallback()

    is_running = [True]
    page.route(re.compile("/api/(findings|ranking)"), answer)
    page.goto(viewer.at("/?q=error"))
    expect(page.locator(".list .empty")).to_have_text("None so far: still checking…")
    is_running.clear()
    expect_listed(page, WITH_NAN)
    expect(page.locator(".list").get_by_role("status")).to_have_text(re.compile("1 of 1$"))


def test_a_finding_a_badge_and_a_reason_lead_to_their_places(page, viewer):
    def follow(link, number, step):
        link.click()
        expect_episode(page, number, step)

    open_list(page, viewer, "finding=idle")
    follow(page.locator("tr", has_text=name(IDLE_AT_END)).locator("a.badge", has_text="idle"), IDLE_AT_END, 30)
    open_list(page, viewer)
    page.locator(".found summary", has_text="non-finite-value").click()
    follow(page.get_by_role("link", name="force · step 22"), WITH_BAD_FORCE, 22)
    expect(page.locator("details[open] > summary", has_text=re.compile("^force"))).to_be_in_viewport()
    open_list(page, viewer, "sort=rank")
    expect(page.locator("tbody tr").first.locator("td.rank")).to_contain_text("#1")
    row = page.locator("tr", has_text=name(IN_OTHER_UNITS))
    expect(row.locator("td.rank .badge")).to_have_text("suspect")
    reason = row.locator(".reason").first.text_content()
    row.locator("td.episode a").click()
    expect(page.locator(".ranked .reason").first).to_have_text(reason)
    open_list(page, viewer)
    page.locator(".found summary", has_text="empty-episode").click()
    expect(page.locator(".finding").first).to_have_text(f"data.hdf5: data/{name(EPISODES)} has no steps. Show")
    page.locator(".found").get_by_role("link", name="Show").click()
    expect(page.locator("h1")).to_contain_text(name(EPISODES))
    expect(page.locator("main")).to_contain_text("has no steps")


def test_the_list_shows_marks_from_another_tab_and_its_command_takes_the_kept(
    page, viewer, mark, monkeypatch, tmp_path
):
    labels = {"start": 5, "task": "wave", "success": True, "subtasks": [[0, 7, "reach"]]}
    marks = {number: {"verdict": "keep" if number < 6 else "drop"} for number in range(9)}
    mark(marks | {1: marks[1] | labels})
    open_list(page, viewer)
    expect(page.locator(".tally .counts")).to_have_text("6 kept · 3 dropped · 51 unmarked")
    with page.expect_popup() as opened:
        page.evaluate("address => void open(address)", f"/episode?id={name(9)}")
    wait_until_whole(opened.value)
    opened.value.locator("header button.drop").click()
    expect(page.locator("td.mark").nth(9)).to_have_text("drop")
    expect(page.locator(".tally .counts")).to_have_text("6 kept · 4 dropped · 50 unmarked")
    page.bring_to_front()
    page.get_by_text("Use the marks").click()
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    monkeypatch.chdir(tmp_path)
    expect(page.get_by_label("The kept and the unmarked: 56 episodes")).to_be_checked()
    page.get_by_label("Only the kept: 6 episodes").check()
    page.get_by_role("button", name="Copy the command").click()
    expect(page.get_by_text("Copied")).to_be_visible()
    command = page.evaluate("navigator.clipboard.readText()")
    words = subprocess.check_output(["/bin/sh", "-c", f"printf '%s\\n' {command}"], text=True).splitlines()
    assert words == shlex.split(command)
    assert run(*words[1:]).status == 0
    packed = dr.open(tmp_path / "data-hdf5-curated.reel")
    assert ([episode.id for episode in packed], packed.fps) == (names(*range(6)), 10)
    assert (len(packed[1]), packed[1].task, packed[1].meta["success"]) == (STEPS - 5, "wave", True)
    assert list(packed[1]["subtask"][:3]) == ["reach", "reach", ""]


def test_long_ids_leave_every_column_in_view_and_findings_are_short_and_legible(page, viewer, served, mark):
    mark({WITH_NAN: {"verdict": "drop", "start": 2}, IN_OTHER_UNITS: {"verdict": "keep", "success": True}})
    open_list(page, viewer, "sort=rank")
    for summary in page.locator(".found summary, .partial summary, .tally summary").all():
        summary.click()
    expect(page.locator(".finding", has_text="It is nan")).to_have_text(
        f"{name(WITH_NAN)} · action · step 15: It is nan in dimension 1."
    )
    for place in (".found", ".partial"):
        expect(page.locator(place)).to_contain_text("data.hdf5")
        expect(page.locator(place)).not_to_contain_text(served[1].parent.name)
    signs = [page.locator(".found").get_by_role("img", name=one).first for one in ("error", "warning", "note")]
    assert len({sign.evaluate("sign => getComputedStyle(sign).clipPath") for sign in signs}) == 3
    page.locator("tr", has=page.locator(".badge.drop")).hover()  # a darker ground
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        ratio, text = page.evaluate(LEAST_CONTRAST)
        assert ratio >= 4.5, text
    for width in (1280, 1120, 1024, 800, 360):
        resize(page, width, 720)
        edges = page.locator(".list :is(th, td, .badge, select)").evaluate_all(
            "all => all.map(one => one.getBoundingClientRect().right)"
        )
        box = page.locator(".list").bounding_box()
        assert max(edges) <= box["x"] + box["width"] <= width
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_an_episode_shows_the_findings_that_it_shares(page, viewer):
    open_page(page, viewer.at(f"/episode?id={name(0)}"))
    expect(page.locator(".ranked")).to_contain_text(f"of {EPISODES}, from the worst")
    page.locator(".found summary", has_text="constant-dimension").click()
    expect(page.locator(".found")).to_contain_text("state: It never changes in dimension 3.")
    expect(page.locator(".found")).not_to_contain_text(re.compile("Nothing found|non-finite|empty-episode"))


def test_open_play_mark_and_go_back_on_a_remote_dataset_whose_video_was_not_checked(page, web, tmp_path):
    location = web.put(lerobot.Built(tmp_path / "data", files=((10, 30), (5,))).root)
    with running(location, "--marks", tmp_path / "marks.json") as viewer:
        open_list(page, viewer, "sort=length")
        page.locator("td.episode a").nth(1).click()
        expect_step(page, 0)
        expect(page.locator(".unchecked")).to_contain_text(f"Not checked: the video of {lerobot.CAMERA}.")
        press(page, "Space")
        expect_step(page, 9)
        press(page, "k")
        expect(page.locator(".marking .status")).to_have_text("Saved")
        expect(page).to_have_url(re.compile("step=9$"))
        page.go_back()
        expect(page.locator("td.mark")).to_have_text(["", "keep", ""])
        expect(page.locator("td.episode a")).to_have_text(["2", "0", "1"])
    assert saved_marks(tmp_path / "marks.json") == {"0": {"length": 10, "verdict": "keep"}}
