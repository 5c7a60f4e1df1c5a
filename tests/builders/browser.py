"""Pages in headless Chromium, for which no test can wait for ever.

Many of Playwright's calls, such as `new_page`, `evaluate` and `close`, have no timeout, and pytest-timeout interrupts
only the first that hangs in a test. All end, with an error, when the browser dies. So each page has a browser of its
own, which a timer kills.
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

from builders.viewer import PATIENCE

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
        self._absence = None if self._program and os.name == "posix" else "The browser tests need chromium on the PATH."

    @contextmanager
    def page(self):
        """Skips the test if this browser has never shown a page. A wait in vain is not repeated by later tests."""
        if self._absence:
            pytest.skip(self._absence)
        if self._has_hung:
            pytest.fail("Chromium had to be killed in an earlier test.")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, ExitStack() as stack:
            launcher = Path(folder, "launch")  # tells the process number, which Playwright keeps to itself
            launcher.write_text(f'#!/bin/sh\necho $$ > "$0.pid"\nexec {shlex.quote(str(self._program))} "$@"\n')
            launcher.chmod(0o700)
            try:
                driver = stack.enter_context(playwright.sync_playwright())
                stack.callback(_kill, launcher)  # a browser that is asked to close may not
                with self._killed_after(self._seconds_to_start, launcher):
                    environment = {**os.environ, "TMPDIR": folder}  # for what a killed browser leaves behind
                    browser = driver.chromium.launch(executable_path=launcher, args=_FLAGS, env=environment, timeout=0)
                    page = browser.new_page(viewport={"width": 1280, "height": 720})
                    page.evaluate("new Promise(requestAnimationFrame)")
            except playwright.Error as error:
                if self._has_worked:
                    raise
                cause = f"within {self._seconds_to_start} s" if self._has_hung else f"({error.message.splitlines()[0]})"
                self._absence = f"The browser tests need a Chromium that works. {self._program} showed no page {cause}."
                pytest.skip(self._absence)
            self._has_worked = True
            page.set_default_timeout(1000 * PATIENCE)
            with self._killed_after(self._seconds_to_end, launcher):
                yield page

    @contextmanager
    def _killed_after(self, seconds, launcher):
        def watch():
            wait = seconds
            while not is_over.wait(wait):
                self._has_hung, wait = True, 1  # again and again, for it may not even have been started
                _kill(launcher)

        is_over = threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()


def _kill(launcher):
    """Playwright starts a browser as the leader of a process group."""
    with suppress(OSError, ValueError):
        os.killpg(int(launcher.with_suffix(".pid").read_text()), signal.SIGKILL)
