"""Time the viewer in headless Chromium: its first page, sorting and searching, a jump, play, and a long plot.

It needs the `view` extra, Playwright, psutil, and `chromium` on the PATH.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import h5py
import numpy as np
import psutil
from playwright.sync_api import Browser, Page, sync_playwright

import demoreel as dr

FLAGS = [
    *("--disable-gpu", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic", "--no-first-run"),
]
WINDOW = {"width": 1440, "height": 900}
EPISODES, LONG_STEPS, DIMENSIONS, JUMPS = 10_000, 100_000, 7, 40

# What is in the document when an animation frame begins is drawn in that frame, and is out when the next one begins.
JUMP = """async step => {
    const [cameras, scrubber] = [".cameras", ".scrubber"].map(name => document.querySelector(name));
    const start = performance.now();
    scrubber.value = step;
    scrubber.dispatchEvent(new Event("input"));
    do await new Promise(requestAnimationFrame); while (cameras.dataset.step != step);
    await new Promise(requestAnimationFrame);
    return performance.now() - start;
}"""
# Steps that were put on the page in the same animation frame count once, since only the last is drawn.
PLAY = """() => new Promise(resolve => {
    const [cameras, button] = [".cameras", "button.play"].map(name => document.querySelector(name));
    const [start, drawn] = [performance.now(), new Map([[0, cameras.dataset.step]])];
    new MutationObserver(() => {
        drawn.set(document.timeline.currentTime, cameras.dataset.step);
        if (button.ariaLabel === "Play") resolve([new Set(drawn.values()).size, (performance.now() - start) / 1000]);
    }).observe(cameras, {attributeFilter: ["data-step"]});
    button.click();
})"""
ZOOM = """async () => {
    const plot = document.querySelector(".curves .plot");
    const {left, width} = plot.getBoundingClientRect();
    const times = [await new Promise(requestAnimationFrame)];
    for (let turn = 0; turn < 120; turn++) {
        const deltaY = turn % 60 < 30 ? -15 : 15;
        plot.dispatchEvent(new WheelEvent("wheel", {deltaY, ctrlKey: true, clientX: left + width / 3}));
        times.push(await new Promise(requestAnimationFrame));
    }
    return times;
}"""
# Each change is timed until the animation frame after the one that draws it.
SORT_AND_SEARCH = """async () => {
    const [search, times] = [document.querySelector("input[type=search]"), []];
    const type = text => () => Object.assign(search, {value: text}).dispatchEvent(new Event("input"));
    const sorts = [...document.querySelectorAll("th button")].map(button => () => button.click());
    for (const change of [...sorts, ...["d", "demo 1", "12", "unmarked", "warning", ""].map(type)]) {
        const start = performance.now();
        change();
        for (const _ of [0, 1]) await new Promise(requestAnimationFrame);
        times.push(performance.now() - start);
    }
    return times;
}"""


def make_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for name, episodes, steps in [("many.hdf5", EPISODES, 10), ("long.hdf5", 1, LONG_STEPS)]:
        if not (folder / name).exists():
            with h5py.File(folder / "unfinished", "w") as file:
                for number in range(episodes):
                    for key in ("action", "state"):
                        walk = rng.normal(size=(steps, DIMENSIONS)).cumsum(axis=0)
                        file[f"data/demo_{number}/{key}"] = walk.astype(np.float32)
            (folder / "unfinished").rename(folder / name)
    if not (folder / "many").exists():
        dr.convert(dr.open(folder / "many.hdf5", fps=10, task="wander"), folder / "many", to="lerobot", progress=False)


@contextmanager
def viewer(browser: Browser, path: Path, cache: str) -> Iterator[tuple[Page, str, int, float]]:
    """An empty page, the viewer's address, its process number, and when its command was given."""
    command = [sys.executable, "-m", "demoreel", "view", str(path), "--port", "0", "--marks", f"{cache}/marks.json"]
    with browser.new_page(viewport=WINDOW) as page:
        start, environment = time.perf_counter(), {**os.environ, "DEMOREEL_CACHE": cache}
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as server:
            try:
                if not (address := server.stdout.readline().decode().strip()):
                    sys.exit(f"The viewer did not start. To see why: demoreel view {path}")
                yield page, address, server.pid, start
            finally:
                server.terminate()


def first_page(browser: Browser, path: Path) -> dict[str, float]:
    figures = {}
    with tempfile.TemporaryDirectory() as cache:
        for name in ("first_open_s", "next_open_s"):
            with viewer(browser, path, cache) as (page, address, _, start):
                page.goto(address, wait_until="commit")
                page.wait_for_function("() => document.querySelector('td.episode')")
                figures[name] = time.perf_counter() - start
    return figures


def long_list(browser: Browser, path: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache, viewer(browser, path, cache) as (page, address, _, start):
        page.goto(address)
        page.locator(".place-number").first.wait_for(timeout=0)
        ranked, times = time.perf_counter() - start, page.evaluate(SORT_AND_SEARCH)
    return {"checked_and_ranked_s": ranked, "median_ms": np.median(times), "slowest_ms": max(times)}


def jump(browser: Browser, path: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache, viewer(browser, path, cache) as (page, address, *_):
        steps = np.random.default_rng(0).permutation(np.arange(1, _open_episode(page, address, path)))[:JUMPS]
        times = [page.evaluate(JUMP, step) for step in steps.tolist()]
    return {"median_ms": np.median(times), "slowest_ms": max(times)}


def play(browser: Browser, path: Path, speed: str = "1") -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache, viewer(browser, path, cache) as (page, address, server, _):
        steps = _open_episode(page, address, path)
        page.get_by_label("Speed").select_option(speed)
        before = np.array([_cpu_seconds(os.getpid()), _cpu_seconds(server)])
        shown, seconds = page.evaluate(PLAY)
        whole, of_server = (np.array([_cpu_seconds(os.getpid()), _cpu_seconds(server)]) - before) * 1000 / steps
    cpu = {"browser_cpu_ms_a_step": whole - of_server, "server_cpu_ms_a_step": of_server}
    return {"steps": steps, "shown": shown, "seconds": seconds, **cpu}


def long_plot(browser: Browser, path: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache, viewer(browser, path, cache) as (page, address, *_):
        page.goto(address.replace("/?", "/episode?id=demo_0&"))
        page.locator(".curves .lane").nth(DIMENSIONS - 1).wait_for()  # each has an action and its state
        gaps = np.diff(page.evaluate(ZOOM))
    return {"redraws_per_s": 1000 / gaps.mean(), "longest_gap_ms": gaps.max()}


def _open_episode(page: Page, address: str, path: Path) -> int:
    """Returns its length at the first frame, and so while the check in the background is still at work."""
    episode = dr.open(path)[0]
    page.goto(address.replace("/?", f"/episode?id={episode.id}&"))
    page.locator(".cameras[data-step='0']").wait_for()
    return len(episode)


def _cpu_seconds(number: int) -> float:
    """Of a process and of all below it, those that have ended included."""
    seconds, top = 0.0, psutil.Process(number)
    for process in [top, *top.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="the lerobot workload, from make_data.py")
    parser.add_argument("folder", type=Path, help="where the other datasets are made, once")
    parser.add_argument("--only", default="", help="measure only what has this in its name")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    make_data(args.folder)
    measures = {
        "first page, LeRobot": (first_page, args.folder / "many"),
        "first page, HDF5": (first_page, args.folder / "many.hdf5"),
        "sort and search": (long_list, args.folder / "many.hdf5"),
        "jump": (jump, args.workload),
        "play at 1x": (play, args.workload),
        "play at 2x": (play, args.workload, "2"),
        "long plot": (long_plot, args.folder / "long.hdf5"),
    }
    with sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        for name, (measure, *given) in measures.items():
            if args.only in name:
                figures = {key: round(value, 2) for key, value in measure(chromium, *given).items()}
                print(f"{name}: {json.dumps(figures)}", flush=True)
