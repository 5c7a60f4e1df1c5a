"""Pages in headless Chromium, for which no test can wait for ever.

Many of Playwright's calls, such as `new_page`, `evaluate` and `close`, have no timeout, and pytest-timeout interrupts
only the first that hangs in a test. All end, with an error, when the browser dies. So a timer kills the browser
when one test has had it for too long.
"""

import os
import shlex
import shutil
import signal
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from builders.viewer import PATIENCE, until

playwright = pytest.importorskip("playwright.sync_api", reason="The browser tests need: pip install playwright")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)

# For when Playwright itself is stuck. After a signal, the tear-down would wait for it again.
LAST_RESORT = pytest.mark.timeout(300, method="thread")
_NAMES = ["chromium", "chromium-browser", "google-chrome"]
_FLAGS = [
    *("--disable-gpu", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--disable-quic", "--no-first-run"),
]


class Chromium:
    def __init__(self, program=None, seconds_to_start=PATIENCE, seconds_to_end=2 * PATIENCE):
        self._program = program or next(filter(None, map(shutil.which, _NAMES)), None)
        self._seconds_to_start, self._seconds_to_end = seconds_to_start, seconds_to_end
        self._has_worked = self._has_hung = False
        self._browser = self._launcher = None
        self._absence = None if self._program and os.name == "posix" else "The browser tests need chromium on the PATH."

    @contextmanager
    def started(self):
        """Skips the test if this browser has never shown a page. A wait in vain is not repeated by later tests."""
        if self._absence:
            pytest.skip(self._absence)
        self._require_no_hang()
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
            self._launcher = launcher = Path(folder, "launch")  # tells the process number, as Playwright does not
            launcher.write_text(f'#!/bin/sh\necho $$ > "$0.pid"\nexec {shlex.quote(str(self._program))} "$@"\n')
            launcher.chmod(0o700)
            try:
                driver = stack.enter_context(playwright.sync_playwright()).chromium
                stack.callback(_kill, launcher)  # a browser that is asked to close may not
                with self._killed_after(self._seconds_to_start):
                    environment = {**os.environ, "TMPDIR": folder}  # for what a killed browser leaves behind
                    self._browser = driver.launch(executable_path=launcher, args=_FLAGS, env=environment, timeout=0)
                    if not self._has_worked:
                        self._browser.new_page().evaluate("new Promise(requestAnimationFrame)")
            except playwright.Error as error:
                if self._has_worked:
                    raise
                cause = f"within {self._seconds_to_start} s" if self._has_hung else f"({error.message.splitlines()[0]})"
                self._absence = f"The browser tests need a Chromium that works. {self._program} showed no page {cause}."
                pytest.skip(self._absence)
            self._has_worked = True
            yield self

    @contextmanager
    def page(self):
        """Make a page that shares no storage, cookie or channel with any other."""
        self._require_no_hang()
        with self._killed_after(self._seconds_to_start):
            context = self._browser.new_context(viewport={"width": 1280, "height": 720})
            context.set_default_timeout(1000 * PATIENCE)
            page = context.new_page()
        with self._killed_after(self._seconds_to_end):
            try:
                yield page
            finally:
                if not self._has_hung:  # a call that begins as the browser dies may never return
                    for one in context.pages:  # or a route's error would be raised in the next test
                        one.unroute_all(behavior="ignoreErrors")
                    context.close()

    def _require_no_hang(self):
        if self._has_hung:
            pytest.fail("Chromium had to be killed in an earlier test.")

    @contextmanager
    def _killed_after(self, seconds):
        def watch():
            wait = seconds
            while not is_over.wait(wait):
                self._has_hung, wait = True, 1  # again and again, for it may not even have been started
                _kill(self._launcher)

        is_over = threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()


def open_page(page, address):
    page.goto(address)
    wait_until_whole(page)


def wait_until_whole(page, main="main"):
    """Wait for the check, the ranking and every panel. Each moves what is below it, perhaps in mid-click."""
    expect(page.locator(main)).to_be_visible()
    expect(page.locator("[aria-busy=true]")).to_have_count(0)
    page.evaluate("new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))")


def expect_step(page, step):
    expect(page.locator(".cameras")).to_have_attribute("data-step", str(step))


def resize(page, width, height):
    page.set_viewport_size({"width": width, "height": height})
    until(lambda: page.evaluate("innerWidth") == width)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


class HeldAnswer:
    """The server does what the next such request asks, but the page does not hear of it before `release`."""

    def __init__(self, page, address, method="GET"):
        self._page, self._method, self._held, self._is_holding = page, method, [], True
        page.route(address, self._hold)

    def _hold(self, route):
        if not self._is_holding or route.request.method != self._method:
            return route.fallback()
        self._is_holding = False
        return self._held.append((route, route.fetch(timeout=0)))

    def wait(self):
        until(lambda: self._page.wait_for_timeout(20) or self._held)

    def release(self):
        self.wait()
        route, response = self._held.pop()
        route.fulfill(response=response)


def _kill(launcher):
    """Playwright starts a browser as the leader of a process group."""
    with suppress(OSError, ValueError):
        os.killpg(int(launcher.with_suffix(".pid").read_text()), signal.SIGKILL)
