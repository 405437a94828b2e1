"""Finding things, and the pages that list them, in headless Chromium against a real server."""

import re

import pytest
from playwright.sync_api import expect

from crewledger.flows import demo
from crewledger.flows.registry.entries import Registry
from crewledger.flows.service.queueing.scheduler import Scheduler
from support.browsing import WIDE, button, confirm, go, press, refresh, review, start, state
from support.waiting import wait_until

pytestmark = pytest.mark.browser


def heading(page):
    return page.get_by_role("heading", level=1)


def test_a_wrong_token_and_an_unknown_job_are_explained(visit, page, server):
    page.goto(server.url)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert").first).to_contain_text("does not know that token")
    review(page, "sign-in")
    visit("jobs/nobody", "caller")
    expect(heading(page)).to_have_text("No such job")
    go(page, "effects")
    expect(page.get_by_text("needs the operator role")).to_be_visible()
    press(page, "Sign out")
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_payment_is_found_by_part_of_its_payload_with_the_keyboard_alone(visit, page, server, tag):
    server.run(name := f"{tag} <b>é&+", {"order": f"ORD-20077-{tag}"}, "transfer").raise_for_status()
    visit("jobs")
    page.keyboard.press("/")
    page.keyboard.type("ord-20077\n")
    expect(page.locator("tbody a")).to_have_text([name])
    page.get_by_role("link", name="1 effect matches").press("Enter")
    expect(page.locator("tbody .badge")).to_have_text(["Happened"])
    review(page, "effects")
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.get_by_text("This happened.")).to_be_visible()
    review(page, "receipt")
    page.get_by_role("link", name=name).press("Enter")
    expect(heading(page)).to_have_text(name)
    page.keyboard.press("4")
    expect(page.get_by_role("region", name="transfer").get_by_role("img")).to_have_count(4)
    review(page, "overview")


def test_the_list_holds_still_under_the_pointer_and_acts_on_many_jobs(visit, page, server, tag):
    tags = {"batch": tag}
    start(server, f"{tag}-failed", "failing", tags=tags, until="done")
    start(server, f"{tag}-1", "sleeper", tags=tags, until="waiting")
    page.set_viewport_size(WIDE)
    visit(f"jobs?tag=batch={tag}")
    names = page.locator("tbody a")
    names.first.hover()
    start(server, f"{tag}-2", "sleeper", tags=tags, until="waiting")
    refresh(page)
    expect(page.get_by_text("1 new")).to_be_visible()
    expect(names).to_have_text([f"{tag}-1", f"{tag}-failed"])
    page.mouse.move(0, 0)
    expect(names).to_have_text([f"{tag}-2", f"{tag}-1", f"{tag}-failed"])

    page.get_by_label("Select All").press("Space")
    review(page, "jobs")
    press(page, "Cancel selected")
    start(server, f"{tag}-3", "sleeper", tags=tags, until="waiting")
    page.get_by_label("Every job that matches").press("Space")
    expect(page.get_by_role("dialog", name="Cancel 3 jobs?")).to_be_visible()
    review(page, "bulk")
    # It matches, but was not among those that the person saw.
    start(server, f"{tag}-4", "sleeper", tags=tags, until="waiting")
    confirm(page, "Cancel 3 jobs")
    expect(page.locator("tbody .badge")).to_have_text(["Sleeping", *["Cancelled"] * 3, "Failed"])

    page.get_by_label("Select All").press("Space")
    press(page, "Resume selected")
    expect(page.get_by_role("dialog")).to_contain_text("4 jobs will be left out")
    confirm(page, "Resume 1 job")
    assert server.settled(f"{tag}-failed")["attempt"] == 2


def test_the_demos_order_is_started_from_a_form_signalled_rejected_and_undone(visit, page, server, token, tag):
    visit("start?crew_id=shop-order")
    page.get_by_label("order (optional)").fill("0042")
    page.get_by_label("Action id").fill(tag)
    page.get_by_label("Tags").fill("customer = Ada")
    review(page, "start")
    button(page, "Start").dblclick()
    expect(state(page)).to_have_text("Awaits signal")
    assert server.http.get(f"/jobs/{tag}/input").json()["input"] == {"order": "0042"}
    review(page, "job-signal")
    press(page, "Send paid")
    page.get_by_label("Payload").fill('{"cents": 900}')
    confirm(page, "Send")
    expect(page.get_by_text("You started this job, so someone else must approve it")).to_be_visible()
    expect(button(page, "Approve")).to_be_disabled()
    press(page, "Reject")
    confirm(page, "Reject")
    expect(page.get_by_role("region", name="Undo").locator(".badge")).to_have_text("Undone")
    expect(page.locator("[data-kind=undo]")).to_have_count(1)
    review(page, "job-undone")


def test_a_schedule_leads_to_its_last_run_and_that_to_its_children(visit, page, stores):
    visit("schedules")
    row = page.get_by_role("row").filter(has_text="mondays")
    expect(row).to_contain_text(re.compile(r"0 8 \* \* 1 UTC.*Next in"))
    make_due = "UPDATE schedules SET next_at = next_at - 7 * 86400"
    stores.database.write(lambda transaction: transaction.execute(make_due).rowcount)
    # The server would notice the new time only after half a minute.
    Scheduler(stores, Registry(demo.registry).plans()).fire_due()
    wait_until(lambda: refresh(page) or row.locator(".badge").inner_text() == "Needs feedback")
    review(page, "schedules")
    parent = row.get_by_role("link").last.inner_text()
    row.get_by_role("link").last.press("Enter")
    children = page.get_by_role("region", name="Children")
    expect(children.locator(".badge")).to_have_text(["Completed"] * 3)
    review(page, "job-parent")
    press(page, "mail")
    expect(page.get_by_role("region", name="Output")).to_contain_text("The issue was mailed.")
    children.get_by_role("listitem").first.get_by_role("link").press("Enter")
    expect(page.get_by_role("link", name=parent, exact=True)).to_be_visible()
    page.keyboard.press("5")
    expect(row.locator(".badge")).to_have_text("Completed")


def test_a_webhook_that_its_receiver_refuses_is_listed_and_sent_again(visit, page, server, world, tag):
    start(server, tag, "failing", callback_url=f"{world.url}/no-such-hook")
    visit("webhooks")
    row = page.get_by_role("row").filter(has_text=tag)
    expect(row).to_contain_text("404")
    review(page, "webhooks")
    press(row, "Send again")
    confirm(page, "Send again")
    assert server.http.get("/audit", params={"action_id": tag}).json()["entries"][0]["action"] == "resent"
