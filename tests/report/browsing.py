"""Opens a report in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

DRAWN = "body[aria-busy=false]"


@contextmanager
def chromium():
    """For a module's fixture. Playwright runs an event loop in this thread, which must not outlast the module."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        if os.environ.get("ROLLGRAD_REQUIRE_BROWSER"):
            pytest.fail("ROLLGRAD_REQUIRE_BROWSER is set, and there is no chromium on PATH.")
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def opened(browser, file, width=1280, loads=1, **options):
    """Fails if the page asks for anything but itself, or logs an error."""
    with browser.new_context(viewport={"width": width, "height": 900}, offline=True, **options) as context:
        page, requests, errors = context.new_page(), [], []
        page.set_default_timeout(120_000)
        page.on("request", lambda request: request.url.startswith("blob:") or requests.append(request.url))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(file.as_uri())
        page.wait_for_selector(DRAWN)
        yield page
        assert errors == [] and requests == [file.as_uri()] * loads


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
