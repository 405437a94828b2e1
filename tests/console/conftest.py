import shutil

import pytest

FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


# Playwright keeps an event loop running in this thread, which tests of other modules must not meet.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.fail("these tests need chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=FLAGS) as launched:
        yield launched


@pytest.fixture
def page(browser, operated):
    """A tab that fails its test if a script throws, the policy is breached, or anything is asked of another host."""
    faults = []
    with browser.new_context() as context:
        tab = context.new_page()
        tab.set_default_timeout(60_000)
        tab.on("pageerror", lambda error: faults.append(error.message))
        tab.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        tab.on("request", lambda request: request.url.startswith(operated.url) or faults.append(request.url))
        yield tab
    assert faults == []
