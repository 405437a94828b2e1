"""Deciding and answering in the inbox, in headless Chromium against a real server."""

import re

import pytest
from playwright.sync_api import expect

from crewledger.flows.model.request import Request
from crewledger.flows.model.views import JobError
from support.browsing import (
    MARKUP,
    PHONE,
    WIDE,
    button,
    card,
    confirm,
    go,
    press,
    reached,
    refresh,
    review,
    start,
    state,
)
from support.world import script

pytestmark = pytest.mark.browser


@pytest.fixture(autouse=True)
def _leave_the_inbox_empty(server):
    yield
    for item in server.http.get("/inbox", params={"limit": 1000}).json()["items"]:
        if item["section"] in ("approvals", "questions"):
            server.cancel(item["job"]["action_id"], item["job"]["crew_id"])


def answer(server, job, text):
    body = {"request_id": job["waiting_for"][0]["request_id"], "feedback": text}
    server.http.post(f"/jobs/{job['action_id']}/feedback", json=body).raise_for_status()


def test_an_approver_sees_the_exact_payload_its_purpose_and_its_real_expiry(visit, page, server, world, tag):
    inputs = {"order": tag, "cents": 2**53 + 1, "memo": f"{MARKUP}\u202e", "private": "kept from approvers"}
    server.submit(tag, inputs, "transfer", timeout_ms=600_000, tags={"customer": "Ada"})
    start(server, f"{tag}-question", "review", until="awaiting_feedback")
    reached(server, tag, "awaiting_approval")
    visit("inbox", "approver")
    request = page.get_by_role("article").first
    expect(request).to_contain_text('"cents": 9007199254740993')
    expect(request).to_contain_text(f"{MARKUP}\\u202e")
    expect(request).to_contain_text(re.compile(r"customer=Ada.*Expires in \d min.*Stepsend", re.S))
    expect(page.get_by_role("link", name="Inbox")).to_have_text("Inbox 1")
    expect(page.get_by_text("1 for you, 1 for others")).to_be_visible()

    press(request, "Approve")
    page.get_by_label("Note").fill("checked with the bank")
    review(page, "approve")
    assert world.count[f"effect:{tag}"] == 0
    # The second click of a double click lands on whatever lies under the dialog.
    button(page.get_by_role("dialog"), "Approve").dblclick()
    verdict = f"Approved by viewer-{tag}: “checked with the bank”"
    expect(request.get_by_role("status")).to_have_text(verdict)
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert server.settled(tag)["status"] == "completed" and world.count[f"effect:{tag}"] == 1

    page.get_by_role("link", name="Past approvals").press("Enter")
    expect(page.get_by_role("row").filter(has_text=tag)).to_contain_text(verdict)
    review(page, "past-approvals")
    page.get_by_role("link", name=tag, exact=True).press("Enter")
    expect(page.get_by_role("region", name="Approvals")).to_contain_text(verdict)
    expect(page.get_by_text("the input need the operator role")).to_be_visible()
    expect(button(page, "Fork")).to_have_count(0)


def test_a_rejection_can_let_the_job_go_on_and_a_lost_race_stays_explained(visit, page, server, token, world, tag):
    start(server, tag, "gated", {"a": script(tag, pay=f"{tag}-1,{tag}-2")}, until="awaiting_approval")
    visit(f"jobs/{tag}", "approver")
    press(card(page, f"{tag}-1"), "Reject")
    page.get_by_label("Note (optional)").fill("too much")
    page.get_by_label("Let the job go on").press("Space")
    confirm(page, "Reject")

    press(card(page, f"{tag}-2"), "Approve")
    assert "too much" in world.told[tag]
    [pending] = server.http.get("/approvals", params={"action_id": tag}).json()["approvals"]
    server.http.post(
        f"/approvals/{pending['approval_id']}/reject",
        json={"payload_hash": pending["payload_hash"], "note": "a duplicate"},
        headers={"Authorization": f"Bearer {token('colleague', 'approver')}"},
    ).raise_for_status()
    press(page.get_by_role("dialog"), "Approve")
    expect(state(page)).to_have_text("Rejected")
    verdict = f"Rejected by colleague-{tag}: “a duplicate”"
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(verdict)
    page.keyboard.press("Escape")
    expect(card(page, f"{tag}-2").get_by_role("status")).to_have_text(verdict)
    assert world.count[f"effect:{tag}-1"] == world.count[f"effect:{tag}-2"] == 0


def test_a_double_click_answers_one_card_with_its_comment_and_nothing_moves(visit, page, server, tag):
    for name in ("first", "second"):
        start(server, f"{tag}-{name}", "review", until="awaiting_feedback")
    page.set_viewport_size(WIDE)
    visit("inbox")
    first, second = card(page, f"{tag}-first"), card(page, f"{tag}-second")
    first.get_by_label("Your feedback").fill("but discard the title")
    places = [button(each, "publish").bounding_box() for each in (first, second)]
    button(first, "publish").dblclick(delay=150)
    assert server.settled(f"{tag}-first")["output"]["raw"] == "published with but discard the title"

    expect(first.get_by_role("status")).to_have_text("You chose publish: “but discard the title”")

    # This one is the most urgent, and still must not come between.
    server.submit(f"{tag}-urgent", {"order": tag, "cents": 9000}, "transfer")
    reached(server, f"{tag}-urgent", "awaiting_approval")
    refresh(page)
    expect(page.get_by_role("article").last).to_contain_text(f"{tag}-urgent")
    assert [button(each, "publish").bounding_box() for each in (first, second)] == places
    expect(button(first, "publish")).to_be_focused()
    assert server.http.get(f"/jobs/{tag}-second").json()["phase"] == "awaiting_feedback"
    review(page, "inbox")
    press(page, "Update list")
    expect(page.get_by_role("article")).to_contain_text([f"{tag}-urgent", f"{tag}-second"])


def test_a_card_that_arrives_under_the_pointer_takes_no_click(visit, page, server, tag):
    visit("inbox?section=questions")
    expect(page.get_by_text("Nothing waits here")).to_be_visible()
    page.evaluate("""() => new MutationObserver((_, observer) => {
        const option = [...document.querySelectorAll("button")].find((node) => node.textContent === "discard");
        if (option) observer.disconnect(), option.click(), window.clicked = true;
    }).observe(document.body, {subtree: true, childList: true})""")
    start(server, tag, "review", until="awaiting_feedback")
    refresh(page)
    press(card(page, tag), "publish")
    assert page.evaluate("window.clicked") and server.settled(tag)["output"]["raw"] == "published with "


def test_a_draft_outlasts_back_a_reload_and_a_colleagues_answer(visit, page, server, tag):
    job = start(server, tag, "question", until="awaiting_feedback")
    visit("inbox")
    field = card(page, tag).get_by_label("Your feedback")
    field.fill("   ")
    press(card(page, tag), "Send feedback")
    expect(card(page, tag).get_by_role("status")).to_contain_text("Type your feedback first")
    field.fill(f"blue {MARKUP}")
    go(page, "overview")
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
    page.go_back()
    page.reload()
    expect(field).to_have_value(f"blue {MARKUP}")

    field.focus()
    answer(server, job, "red")
    refresh(page)
    expect(card(page, tag).get_by_role("status")).to_contain_text("Your text was not sent, and is kept")
    expect(field).to_be_focused()
    page.reload()
    expect(page.get_by_role("region", name="Your unsent drafts")).to_contain_text(f"blue {MARKUP}")
    review(page, "drafts")
    press(page, "Discard")
    confirm(page, "Discard")
    expect(page.get_by_role("region", name="Your unsent drafts")).to_have_count(0)


def test_a_draft_does_not_pass_to_another_token_even_of_the_same_name(visit, page, server, stores, tag):
    start(server, tag, "question", until="awaiting_feedback")
    visit("inbox")
    field = card(page, tag).get_by_label("Your feedback")
    field.fill("for my eyes only")
    stores.tokens.revoke(f"viewer-{tag}")
    refresh(page)
    expect(page.get_by_text("The token is no longer valid")).to_be_visible()
    visit("inbox")
    expect(field).to_have_value("")
    expect(page.get_by_text("for my eyes only")).to_have_count(0)


def test_more_than_a_hundred_items_come_oldest_first_and_page_to_the_end(visit, page, server, stores, tag):
    names = [f"{tag} 注文 {number:03}" for number in range(103)]
    error = JobError(type="Interrupted", message="it died")
    for name in names:
        stores.admit(Request("retired", name))
        stores.states.change(name, "recover", lambda job, _: [job.fail(error, "needs_review")])
    visit("inbox?section=reviews")
    expect(page.get_by_role("link", name="Stopped")).to_have_text("Stopped 103")
    for first in range(0, 100, 25):
        expect(page.get_by_role("article").first).to_contain_text(names[first])
        page.get_by_role("link", name="Next").press("Enter")
    expect(page.get_by_role("article")).to_contain_text(names[100:])
    press(card(page, names[-1]), "Archive")
    confirm(page, "Archive")
    expect(card(page, names[-1]).locator(".badge")).to_have_text("Archived")
    assert server.http.get("/audit", params={"action_id": names[-1]}).json()["entries"][0]["action"] == "archived"
    for name in names[:-1]:
        stores.states.archive(name)


def test_on_a_touch_screen_no_row_moves_until_asked(browser, server, token, tag):
    start(server, f"{tag}-1", "question", tags={"touch": tag}, until="awaiting_feedback")
    with browser.new_context(viewport=PHONE, has_touch=True, is_mobile=True) as phone:
        page = phone.new_page()
        page.goto(f"{server.url}/#/jobs?tag=touch={tag}")
        page.get_by_label("Token").fill(token("thumb", "caller"))
        button(page, "Sign in").tap()
        expect(page.locator("tbody .badge")).to_be_in_viewport()
        start(server, f"{tag}-2", "question", tags={"touch": tag})
        refresh(page)
        expect(page.get_by_text("1 new")).to_be_visible()
        button(page, "Update list").tap()
        expect(page.locator("tbody a")).to_have_text([f"{tag}-2", f"{tag}-1"])
    reached(server, f"{tag}-2", "awaiting_feedback")
