"""One Chromium for this package. Its scope ends Playwright's event loop before other tests run."""

import pytest

from tests.support.browser import TIMEOUT_MILLISECONDS, Editor, launch_browser


@pytest.fixture(scope="package")
def browser():
    with launch_browser() as instance:
        yield instance


@pytest.fixture
def editor(browser):
    script_errors = []
    with browser.new_context(viewport={"width": 1100, "height": 640}, reduced_motion="reduce") as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        context.on("weberror", lambda event: script_errors.append(event.error))
        yield Editor(context)
    assert not script_errors
