import shutil
from contextlib import closing

import pytest

from crewledger.flows.service.jobs import Jobs
from support.browsing import PHONE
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
def window(browser):
    """As narrow as a phone, where things are hardest to reach. Tests share its cache, but no token or draft."""
    with browser.new_context(viewport=PHONE) as context:
        yield context


@pytest.fixture
def page(window, server):
    """A tab that fails its test if a script throws, the policy is breached, or anything is asked of another host."""
    faults = []
    with window.new_page() as tab:
        tab.set_default_timeout(30_000)
        tab.on("pageerror", lambda error: faults.append(error.stack or error.message))
        tab.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        tab.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        yield tab
        assert tab.locator("main b, main img:not([src$='icon.svg'])").count() == 0, "text has become markup"
    assert faults == []


@pytest.fixture
def visit(page, server, token):
    """Signs in at a page, by default with every role."""

    def sign_in(place="", *roles):
        page.goto(f"{server.url}/#/{place}")
        page.get_by_label("Token").fill(token("viewer", *(roles or ("caller", "operator", "approver"))))
        page.keyboard.press("Enter")
        page.get_by_role("navigation", name="Pages").wait_for()

    return sign_in
