"""Opens reports in a real browser, offline."""

import os
import shutil
from contextlib import contextmanager

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import sync_playwright

DESKTOP_WIDTH, PHONE_WIDTH = 1200, 390
_WINDOW_HEIGHT, _TIMEOUT_MILLISECONDS = 850, 30_000
# A chart that is hidden from screen readers has its text alternative on its container, and thousands of elements.
_RUN_AXE = """axe.run({ exclude: ".chart > [aria-hidden=true]" }, { resultTypes: ["violations"] })
  .then((results) => results.violations)"""


@contextmanager
def launch_browser():
    """Yield one tab. While it is open, Playwright's event loop runs in this thread, so `asyncio.run` would fail."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-quic", "--disable-gpu"])
        yield Tab(browser.new_page(offline=True))


class Tab:
    def __init__(self, page):
        self.page = page
        #: Script errors, dialogs, and requests for anything but a page.
        self.errors = []
        page.set_default_timeout(_TIMEOUT_MILLISECONDS)
        page.on("pageerror", lambda error: self.errors.append(error))
        page.on("dialog", lambda dialog: (self.errors.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or self.errors.append(request.url))

    def open_file(self, path):
        """Return the page at desktop width, with every visible chart drawn."""
        self.page.evaluate("document.body.replaceChildren()")  # the last page need not follow the resize
        self.page.set_viewport_size({"width": DESKTOP_WIDTH, "height": _WINDOW_HEIGHT})
        self.page.goto(path.as_uri())
        wait_for_charts(self.page)
        return self.page


def resize_window(page, width):
    page.set_viewport_size({"width": width, "height": _WINDOW_HEIGHT})
    wait_for_charts(page)


def wait_for_charts(page):
    # A ResizeObserver reports after the next frame's callbacks, and so before those of the frame after it.
    page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
    page.wait_for_function("() => !document.querySelector('[aria-busy=true]')", polling=100)


def list_serious_violations(page):
    """Return axe-core's serious and critical violations, as (rule, the first element's HTML)."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    violations = page.evaluate(_RUN_AXE)
    return [(item["id"], item["nodes"][0]["html"]) for item in violations if item["impact"] in ("serious", "critical")]


def press_tab_until_focused(page, locator, max_presses=80):
    element = locator.element_handle()
    for _ in range(max_presses):
        page.keyboard.press("Tab")
        if element.evaluate("(element) => element === document.activeElement"):
            return
    pytest.fail(f"{max_presses} presses of Tab did not reach {locator}")


def download_by_keyboard(page, locator):
    """Return the name and the content of the file that Enter on `locator` saves."""
    with page.expect_download() as download:
        locator.press("Enter")
    return download.value.suggested_filename, download.value.path().read_bytes()
