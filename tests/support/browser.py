"""Chromium under Playwright's synchronous API.

Limit `open_browser` to module scope: while it is open, this thread has a running asyncio loop,
which breaks Trio tests.
"""

import contextlib

from playwright.sync_api import expect, sync_playwright

from support.requirements import find_executable

TIMEOUT_MS = 20_000


@contextlib.contextmanager
def open_browser():
    path = find_executable("chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def open_context(browser, **options):
    """Open a new browser context. An uncaught error in any of its tabs fails the test."""
    errors = []
    with contextlib.closing(browser.new_context(**options)) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.on("weberror", lambda event: errors.append(event.error.stack))
        yield context
    assert not errors
