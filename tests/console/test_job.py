"""A job's page, in headless Chromium against a real server."""

import re
import signal

import pytest
from playwright.sync_api import expect

from support.browsing import button, card, confirm, go, press, refresh, review, start, state
from support.world import script

pytestmark = pytest.mark.browser


def rows(page, text):
    return page.locator(".entry").filter(has=page.locator(".name", has_text=text))


def test_a_frozen_server_shows_and_a_lost_reply_is_resolved_as_text_and_corrected(visit, page, server, world, tag):
    world.hold(f"effect:{tag}")
    start(server, tag, "lost-reply", {"order": tag})
    world.reached(f"effect:{tag}")
    visit(f"jobs/{tag}")
    expect(state(page)).to_have_text("Running")
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.get_by_text("Out of date. The server is not answering.")).to_be_visible()
        review(page, "stale")
    finally:
        server.process.send_signal(signal.SIGCONT)
        world.release(f"effect:{tag}")
    expect(state(page)).to_have_text("Needs review")
    expect(page.get_by_text("Out of date")).to_have_count(0)
    expect(card(page, tag)).to_contain_text("may or may not have happened")
    review(page, "job-uncertain")

    press(page, "It happened")
    page.get_by_label("What it returned").fill("448812")
    page.get_by_label("Kind of result").select_option("json")
    press(page.get_by_role("dialog"), "Resolve")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("string")
    review(page, "resolve")
    page.get_by_label("Kind of result").select_option("text")
    confirm(page, "Resolve")
    expect(page.get_by_text("may or may not")).to_have_count(0)
    expect(page.get_by_text("has been resolved by viewer")).to_be_visible()
    press(page, "Correct")
    page.get_by_label("What it returned").fill("12.50")
    confirm(page, "Correct")
    press(page, "Resume")
    confirm(page, "Resume")
    expect(page.get_by_role("region", name="Output")).to_contain_text("12.50")
    assert (server.settled(tag)["output"]["raw"], world.count[f"effect:{tag}"]) == ("12.50", 1)


def test_a_stopping_job_shows_its_running_tool_and_then_its_uncertain_outcome(visit, page, server, world, tag):
    world.hold(f"effect:{tag}")
    start(server, tag, "speech", {"tag": f"{tag}-words"})
    start(server, f"{tag}-pay", "one", {"a": script(tag, pay=tag)})
    world.reached(f"effect:{tag}")
    visit(f"jobs/{tag}")
    expect(page.get_by_role("log")).to_contain_text("<b>First</b> words, and the rest.")
    go(page, f"jobs/{tag}-pay")
    press(page, "Cancel job")
    press(page.get_by_role("dialog"), "Cancel job")
    expect(state(page)).to_have_text("Stopping")
    expect(rows(page, "pay").locator(".tag")).to_have_text("running")
    expect(state(page)).to_have_text("Cancelled, uncertain")
    world.release(f"effect:{tag}")
    press(page, "It did not happen")
    confirm(page, "Resolve")
    expect(rows(page, "pay").locator(".tag")).to_have_text("did not happen")
    expect(state(page)).to_have_text("Cancelled")


def test_a_fork_from_the_second_of_two_like_rows_lists_and_repeats_only_its_payment(visit, page, server, world, tag):
    start(server, tag, "instalments", {"name": tag}, until="done")
    visit(f"jobs/{tag}")
    rows(page, "charge").last.locator(".row").press("Enter")
    expect(rows(page, "charge").last).to_contain_text("Result")
    review(page, "job-completed")
    press(page, "Fork from here")
    expect(page.get_by_role("dialog").get_by_role("listitem")).to_have_text([re.compile(f"pay.*{tag}-2")])
    review(page, "fork")
    page.get_by_label("New action id").fill(f"{tag}-fork")
    confirm(page, "Fork")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{tag}-fork")
    expect(state(page)).to_have_text("Completed")
    expect(rows(page, "pay").first).to_contain_text("replayed")
    assert [world.count[f"effect:{tag}-{number}"] for number in (1, 2)] == [1, 2]
    root = server.http.get(f"/jobs/{tag}-fork/outline").json()["pages"][0]["rows"][0]
    assert root["started_at"] >= server.settled(tag)["finished_at"], "the fork is timed from its own start"


def test_a_long_job_is_folded_is_downloaded_once_and_holds_still_under_the_pointer(visit, page, server, tag):
    job = start(server, tag, "long", until="awaiting_feedback")
    visit(f"jobs/{tag}")
    press(page, "Calls in scan")
    press(page, "Show last 25")
    last = rows(page, "look_up").last
    last.locator(".row").click()
    expect(last).to_contain_text('"row": 1999')
    assert page.locator(".entry").count() < 60
    with page.expect_response(re.compile("/outline")) as again:
        refresh(page)
    assert len(again.value.body()) < 1000

    place = last.locator(".row").bounding_box()
    body = {"request_id": job["waiting_for"][0]["request_id"], "feedback": "yes"}
    server.http.post(f"/jobs/{tag}/feedback", json=body).raise_for_status()
    output = page.get_by_role("region", name="Output")
    expect(output).to_contain_text("2000 rows, and you said yes")
    expect(last).to_contain_text("replayed")
    expect(last).to_contain_text('"row": 1999')
    assert last.locator(".row").bounding_box()["y"] == pytest.approx(place["y"], abs=1)
    page.reload()
    expect(output).to_be_in_viewport()
    review(page, "job-long")


def test_the_cause_of_a_failure_a_retry_and_a_timer_lead_the_page(visit, page, server, tag):
    start(server, f"{tag}-retry", "retrying", {"transient": True})
    start(server, f"{tag}-sleep", "sleeper")
    start(server, tag, "failing", {"shelf": 12.0}, until="done")
    visit(f"jobs/{tag}")
    expect(page.locator(".notice pre").first).to_have_text("KeyError: '<b>no such shelf</b>'")
    expect(page.get_by_role("region", name="Input")).to_contain_text('"shelf": 12.0')
    review(page, "job-failed")
    go(page, f"jobs/{tag}-retry")
    expect(state(page)).to_have_text("Will retry")
    expect(page.locator(".notice")).to_contain_text(re.compile(r"Try 1 of \d+ failed.*The next try is in.*shelf"))
    expect(page.get_by_role("link", name="7", exact=True)).to_be_visible()
    review(page, "job-retry")
    press(page, "Try now")
    confirm(page, "Try now")
    expect(page.locator(".facts").first).to_contain_text("Attempts2")
    go(page, f"jobs/{tag}-sleep")
    expect(page.locator(".notice")).to_contain_text("It wakes in 2 d")


def test_a_job_that_has_drifted_goes_on_only_once_the_changes_are_accepted(visit, page, server, world, tag):
    start(server, tag, "drifting", {"name": tag}, until="done")
    (server.folder / tag).touch()
    server.http.post(f"/jobs/{tag}/resume", json={}).raise_for_status()
    visit(f"jobs/{tag}")
    expect(page.get_by_text("no longer does what it recorded")).to_be_visible()
    press(page, "Resume")
    page.get_by_label("accept the changes").press("Space")
    confirm(page, "Resume")
    expect(state(page)).to_have_text("Completed")
    assert [world.count[f"effect:{tag}-{price}"] for price in ("old", "new")] == [1, 0]


def test_a_job_says_why_it_waits_in_place(visit, page, server, tag):
    start(server, tag, "held", {"name": tag})
    visit(f"jobs/{tag}", "caller")
    expect(page.locator(".notice")).to_contain_text(re.compile("Waits in place.*POST 127.0.0.1"))
    page.get_by_label("Your feedback").fill("yes")
    expect(button(page, "Send feedback")).to_be_enabled()
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("region", name="Output")).to_contain_text("yes")


def test_an_undo_that_failed_is_shown_and_tried_again(visit, page, server, tag):
    start(server, tag, "booking", {"name": tag})
    visit(f"jobs/{tag}")
    undo = page.get_by_role("region", name="Undo").locator(".badge")
    expect(undo).to_have_text("Undo failed")
    expect(button(page, "Resume")).to_be_disabled()
    expect(page.locator(".notice pre").first).to_contain_text("no such hotel")
    (server.folder / tag).touch()
    go(page, "inbox?section=undos")
    expect(card(page, tag)).to_contain_text("These still stand: book.")
    press(card(page, tag), "Undo")
    confirm(page, "Undo")
    expect(card(page, tag).locator(".badge")).to_have_text("Undone")
    assert server.http.get("/inbox", params={"section": "undos"}).json()["items"] == []
