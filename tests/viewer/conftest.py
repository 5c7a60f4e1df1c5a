import pytest


@pytest.fixture(scope="session")
def chromium():
    from builders.browser import Chromium  # here, as it skips without Playwright

    return Chromium()


@pytest.fixture
def page(chromium):
    """Fails the test on an uncaught error, or on anything that the content security policy had to stop."""
    faults = []
    with chromium.page() as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message.text))
        yield page
    assert faults == []
