"""Small steps that the console's browser tests share."""

from __future__ import annotations

import os
from pathlib import Path

from support.waiting import wait_until

WIDE, PHONE = {"width": 1280, "height": 860}, {"width": 390, "height": 844}
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

_FINDINGS = """async (only) => (await axe.run({resultTypes: ["violations"], ...(only && {runOnly: only})})).violations
    .filter(({impact}) => ["serious", "critical"].includes(impact))
    .flatMap(({id, nodes}) => nodes.map((node) => `${id}: ${node.html.slice(0, 200)} ${node.failureSummary}`))"""
#: The other rules read only the markup, which is the same at every width and in both schemes.
_RULES_OF_STYLE = ["color-contrast", "link-in-text-block", "scrollable-region-focusable", "target-size"]
_OFF_SCREEN = """() => [document.documentElement, ...document.querySelectorAll(".badge, button, h1, dialog")]
    .filter((node) => node.getBoundingClientRect().right > innerWidth || document.body.scrollWidth > innerWidth)
    .map((node) => node.outerHTML.slice(0, 100))"""


def start(server, action_id, crew, inputs=None, *, until=None, **options):
    """Start a job that nobody blocks on. With `until`, return its view once it has that phase."""
    body = {"crew_id": crew, "action_id": action_id, "input": inputs or {}, **options}
    headers = {"Idempotency-Key": "k", "Prefer": "respond-async"}
    server.http.post("/jobs", json=body, headers=headers).raise_for_status()
    return until and reached(server, action_id, until)


def reached(server, action_id, phase):
    return wait_until(lambda: (job := server.http.get(f"/jobs/{action_id}").json())["phase"] == phase and job)


def refresh(page):
    """Have every view read again, as it does when its tab comes back, and so spare the test the next poll."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def go(page, place):
    page.evaluate("(place) => location.hash = `#/${place}`", place)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def press(within, name):
    """By keyboard, once the button takes it."""
    ready = getattr(within, "page", within).locator("button:not([aria-disabled=true])")
    button(within, name).and_(ready).press("Enter")


def confirm(page, name):
    press(page.get_by_role("dialog"), name)
    page.get_by_role("dialog").wait_for(state="detached")


def state(page):
    return page.locator(".title .badge")


def card(page, text):
    return page.get_by_role("article").filter(has_text=text)


def review(page, name):
    """Check what is shown at both widths and in both schemes. CONSOLE_SHOTS names a folder for pictures of each."""
    from axe_playwright_python.base import AXE_SCRIPT

    page.get_by_text("Loading…").first.wait_for(state="detached")
    if not page.evaluate("'axe' in window"):
        page.evaluate(AXE_SCRIPT)
    folder = os.environ.get("CONSOLE_SHOTS")
    # Colours depend on the scheme and layout on the width, so two of the four pairs cover both.
    pairs = [("phone", "dark"), *([("phone", "light"), ("wide", "dark")] if folder else []), ("wide", "light")]
    # The width that the test works at comes last, and so stays.
    pairs.sort(key=lambda pair: (pair[0] == "wide") == (page.viewport_size == WIDE))
    for width, scheme in pairs:
        page.set_viewport_size(WIDE if width == "wide" else PHONE)
        page.emulate_media(color_scheme=scheme)
        if folder:
            whole = not page.get_by_role("dialog").count()
            page.screenshot(path=Path(folder) / f"{name}-{width}-{scheme}.png", full_page=whole)
        rules = None if folder or width == "wide" else _RULES_OF_STYLE
        faults = page.evaluate(_FINDINGS, rules) + page.evaluate(_OFF_SCREEN)
        assert not faults, f"{name}, {width} and {scheme}: {faults}"
