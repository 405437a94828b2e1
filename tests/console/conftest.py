import shutil
from contextlib import closing

import pytest

from crewledger.flows.service.jobs import Jobs
from support.browsing import PHONE, go
from support.sidecar import Sidecar

FLAGS = (
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


# Playwright keeps an event loop running in this thread, which tests of other packages must not meet.
@pytest.fixture(scope="package")
def browser():
    from playwright.sync_api import expect, sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.fail("these tests need chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=FLAGS) as launched:
        yield launched


@pytest.fixture(scope="package")
def server(world, tmp_path_factory):
    settings = {"REGISTRY": "support.console_crews:crews", "WEBHOOK_ALLOWED_HOSTS": "127.0.0.1"}
    secret = "whsec_" + "c2VjcmV0" * 4
    running = Sidecar(tmp_path_factory.mktemp("console"), world.url, WEBHOOK_SECRET=secret, **settings).start()
    yield running
    running.kill()


@pytest.fixture(scope="package")
def stores(server):
    with closing(Jobs.open(server.folder / "state")) as jobs:
        yield jobs


@pytest.fixture
def token(stores, tag):
    """Makes a token, whose name is the test's tag after a word of the test's choice."""
    return lambda name, *roles: stores.tokens.create(f"{name}-{tag}", roles, ())


@pytest.fixture(scope="package")
def tab(browser, server):
    """One tab for all tests, since loading the console takes as long as a short test, and the faults seen in it."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(30_000)
        page.on("pageerror", lambda error: faults.append(error.stack or error.message))
        page.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        yield page, faults


@pytest.fixture
def page(tab):
    """The tab, signed out and as narrow as a phone.

    It fails its test if a script throws, the policy is breached, or anything is asked of another host.
    """
    page, faults = tab
    faults.clear()
    page.evaluate("import('/console/core/api.js').then((api) => api.signOut())")
    page.set_viewport_size(PHONE)
    page.mouse.move(0, 0)
    yield page
    assert page.locator("main b, main img:not([src$='icon.svg'])").count() == 0, "text has become markup"
    assert faults == []


@pytest.fixture
def visit(page, token):
    """Signs in at a page, by default with every role."""

    def sign_in(place="", *roles):
        go(page, place)
        page.get_by_label("Token").fill(token("viewer", *(roles or ("caller", "operator", "approver"))))
        page.keyboard.press("Enter")
        page.get_by_role("navigation", name="Pages").wait_for()

    return sign_in
