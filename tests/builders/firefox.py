"""Headless Firefox, driven by Selenium, since Playwright drives only its own build of it."""

import os
import re
import shutil
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from builders.processes import tethered
from builders.viewer import PATIENCE, until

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
    from selenium.webdriver.remote.client_config import ClientConfig

    program = shutil.which("firefox-esr") or shutil.which("firefox")
    if not (program and shutil.which("geckodriver") and os.name == "posix"):
        pytest.skip("The tests in Firefox need firefox-esr and geckodriver on the PATH.")
    options = webdriver.FirefoxOptions()
    options.binary_location = program
    options.add_argument("-headless")
    options.timeouts = {"script": 1000 * PATIENCE}
    for name, value in _PREFERENCES.items():
        options.set_preference(name, value)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        log, environment = Path(folder, "log"), {**os.environ, "HOME": folder, "TMPDIR": folder}
        command = ["geckodriver", "--port", "0", "--websocket-port", "0"]
        with log.open("w") as output, tethered(command, stdout=output, stderr=output, env=environment):
            address = "http://" + until(lambda: re.search(r"Listening on (\S+)\n", log.read_text()))[1]
            direct = webdriver.Proxy({"proxyType": "direct"})  # whatever the environment names
            client = ClientConfig(address, proxy=direct, timeout=2 * PATIENCE)
            browser = webdriver.Remote(address, options=options, client_config=client)
            try:
                browser.set_window_size(1280, 720)
                yield browser
            finally:
                browser.command_executor.close()


def expect_result(browser, wanted, script, *arguments):
    """Wait until the script returns that, even across a reload of the page."""
    from selenium.common import WebDriverException

    def is_so():
        with suppress(WebDriverException):  # the page has gone from under it
            return browser.execute_script(script, *arguments) == wanted

    until(is_so)


def press(browser, *keys):
    webdriver.ActionChains(browser).send_keys(*keys).perform()
