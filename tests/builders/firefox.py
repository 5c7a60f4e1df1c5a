"""Headless Firefox, driven by Selenium, since Playwright drives only its own build of it."""

import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from builders.processes import tethered
from builders.viewer import until

webdriver = pytest.importorskip("selenium.webdriver", reason="The tests in Firefox need: pip install selenium")

_PREFERENCES = {
    # It finds no host by name, and so reaches only the loopback addresses that the tests give it.
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    # Processes that nothing here needs.
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
}


@contextmanager
def firefox():
    """The driver is started here and not by Selenium, which might download one. Both are killed at the end."""
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if not (program and shutil.which("geckodriver") and os.name == "posix"):
        pytest.skip("The tests in Firefox need firefox-esr and geckodriver on the PATH.")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("-headless")
    for name, value in _PREFERENCES.items():
        options.set_preference(name, value)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log, environment = Path(folder, "log"), {**os.environ, "HOME": folder, "TMPDIR": folder}
        with (
            log.open("w") as output,
            tethered(["geckodriver", "--port", "0"], stdout=output, stderr=output, env=environment),
        ):
            address = until(lambda: re.search(r"Listening on (\S+)\n", log.read_text()))[1]
            browser = webdriver.Remote(f"http://{address}", options=options)
            try:
                browser.set_window_size(1280, 720)
                yield browser
            finally:
                browser.command_executor.close()
