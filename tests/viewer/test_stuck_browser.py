"""What keeps the browser tests from hanging."""

import pytest

from builders.browser import LAST_RESORT, Chromium, playwright

pytestmark = LAST_RESORT


@pytest.mark.parametrize(
    ("script", "cause"), [("echo 'Install the snap.' >&2; exit 1", "showed no page"), ("sleep 600", "within 2 s")]
)
def test_a_chromium_that_shows_no_page_counts_as_none(tmp_path, script, cause):
    (program := tmp_path / "chromium").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o700)
    with pytest.raises(pytest.skip.Exception, match=cause), Chromium(program, seconds_to_start=2).started():
        pass


def test_a_call_that_never_returns_ends_with_the_browser():
    with Chromium(seconds_to_end=1).started() as browser:
        with pytest.raises(playwright.Error, match=r"closed|crashed"), browser.page() as page:
            page.evaluate("new Promise(() => {})")
        with pytest.raises(pytest.fail.Exception, match="had to be killed"), browser.page():
            pass
