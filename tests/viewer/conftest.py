from functools import partial

import pytest


@pytest.fixture(scope="session")
def chromium():
    from builders.browser import Chromium  # here, as it skips without Playwright

    return Chromium()


@pytest.fixture(scope="module")
def browser(chromium):
    """Not for the session: Playwright keeps an event loop running in this thread, which other tests cannot have."""
    with chromium.started():
        yield chromium


@pytest.fixture
def page(browser):
    """Fails the test on an uncaught error, or on anything that the content security policy had to stop."""
    faults = []
    with browser.page() as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield page
    assert faults == []


@pytest.fixture
def hold(page):
    """Makes a `HeldAnswer`. Routing starts now: a loaded page hears late that it has, and lets requests slip by."""
    from builders.browser import HeldAnswer

    page.route("**/nothing", lambda route: route.abort())
    return partial(HeldAnswer, page)
