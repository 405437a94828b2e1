"""The console in headless Chromium, against a real server."""

import uuid
from contextlib import closing

import pytest
from playwright.sync_api import expect

from crewledger.flows.model.request import Request
from crewledger.flows.model.views import JobError
from crewledger.flows.service.jobs import Jobs
from support.sidecar import TOKEN
from support.world import script

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture
def visit(page, operated):
    def sign_in(place="", token=TOKEN):
        page.goto(f"{operated.url}/console#/{place}")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    return sign_in


@pytest.fixture
def approver(operated):
    return operated.cli("token", "create", f"approver-{uuid.uuid4().hex}", "--role", "approver").strip()


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def confirm(page, name):
    press(page.get_by_role("dialog"), name)
    expect(page.get_by_role("dialog")).to_have_count(0)


def state(page):
    return page.locator(".title .badge")


def test_approve_shows_the_exact_payload_as_text(visit, page, operated, approver, world, tag):
    visit("inbox", approver)
    operated.submit(tag, {"order": tag, "cents": 2**53 + 1, "memo": f"{MARKUP}\u202e"}, "transfer")
    card = page.get_by_role("article").filter(has_text=tag)
    expect(card.locator("pre")).to_contain_text('"cents": 9007199254740993')
    expect(card.locator("pre")).to_contain_text(f"{MARKUP}\\u202e")
    expect(page.locator("main img, main b")).to_have_count(0)
    press(card, "Approve")
    assert world.count[f"effect:{tag}"] == 0
    confirm(page, "Approve")
    expect(card).to_have_count(0)
    assert operated.settled(tag)["status"] == "completed" and world.count[f"effect:{tag}"] == 1


def test_reject_from_the_job_page(visit, page, operated, approver, world, tag):
    operated.submit(tag, {"a": script(tag, pay=tag)}, "gated")
    visit(f"jobs/{tag}", approver)
    press(page, "Reject")
    page.get_by_label("Note").fill("too much")
    confirm(page, "Reject")
    expect(state(page)).to_have_text("Rejected")
    expect(page.get_by_role("button", name="Fork")).to_have_count(0)
    [approval] = operated.http.get("/approvals", params={"action_id": tag, "status": "all"}).json()["approvals"]
    assert (approval["note"], world.count[f"effect:{tag}"]) == ("too much", 0)


def test_an_operator_may_cancel_but_not_approve(visit, page, operated, tag):
    operated.submit(tag, {"order": tag, "cents": 9000}, "transfer")
    visit(f"jobs/{tag}")
    expect(page.get_by_role("article")).to_contain_text("needs a token with the approver role")
    press(page, "Cancel job")
    confirm(page, "Cancel job")
    expect(state(page)).to_have_text("Cancelled")


def test_resolve_resume_and_fork_after_a_crash(visit, page, operated, world, tag):
    world.hold(f"effect:{tag}")
    operated.submit(tag, {"a": script(tag, pay=tag)})
    world.reached(f"effect:{tag}")
    visit(f"jobs/{tag}")
    expect(state(page)).to_have_text("Running")
    operated.kill()
    expect(page.get_by_role("alert").first).to_contain_text("cannot be reached")
    world.release(f"effect:{tag}")
    operated.start()
    expect(state(page)).to_have_text("Needs review")

    press(page, "Resume")
    press(page.get_by_role("dialog"), "Resume")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("may or may not have happened")
    page.keyboard.press("Escape")
    press(page, "It happened")
    page.get_by_label("What it returned").fill("RF-1")
    confirm(page, "Resolve")
    press(page, "Resume")
    confirm(page, "Resume")
    expect(state(page)).to_have_text("Completed")
    expect(page.locator("[data-kind=model]").first).to_contain_text("replayed")
    page.locator("[data-kind=effect] summary").last.click()
    expect(page.locator("[data-kind=effect]").last).to_contain_text('"RF-1"')

    press(page, "Fork")
    page.get_by_label("New action id").fill(f"{tag}-fork")
    confirm(page, "Fork")
    expect(page.get_by_role("heading", level=1)).to_have_text(f"{tag}-fork")
    expect(state(page)).to_have_text("Completed")
    assert world.count[f"effect:{tag}"] == 1


def test_a_job_that_nobody_will_resume_can_leave_the_inbox(visit, page, operated, tag):
    with closing(Jobs.open(operated.folder / "state")) as jobs:
        job = jobs.admit(Request("retired", name := f"{tag} 注文 é"))
        error = JobError(type="Interrupted", message="it died")
        jobs.states.change(job.action_id, "recover", lambda job, _: [job.fail(error, "needs_review")])
    visit("inbox")
    card = page.get_by_role("article").filter(has_text=name)
    press(card, "Archive")
    confirm(page, "Archive")
    expect(card).to_have_count(0)
    assert operated.http.get("/audit", params={"action_id": name}).json()["entries"][0]["action"] == "archived"


def test_text_shows_while_the_model_is_still_speaking(visit, page, operated, world, tag):
    world.hold(f"effect:{tag}")
    operated.submit(tag, {"tag": tag}, "speech")
    visit(f"jobs/{tag}")
    text = page.get_by_role("log").locator("p")
    expect(text).to_have_text("<b>First</b> words")
    expect(state(page)).to_have_text("Running")
    world.release(f"effect:{tag}")
    expect(text).to_have_text("<b>First</b> words, and the rest.")
    expect(state(page)).to_have_text("Completed")


def test_typed_feedback_outlasts_a_refresh_of_the_inbox(visit, page, operated, tag):
    operated.submit(f"{tag}-first", {}, "question")
    visit("inbox")
    card = page.get_by_role("article").filter(has_text=f"{tag}-first")
    card.get_by_label("Your feedback").fill("bl")
    operated.submit(f"{tag}-second", {}, "question")
    expect(page.get_by_role("article").filter(has_text=f"{tag}-second")).to_be_visible()
    page.keyboard.type("ue")
    press(card, "Send feedback")
    expect(card).to_have_count(0)
    assert operated.settled(f"{tag}-first")["output"]["raw"] == "You said blue"


def test_the_list_is_live_and_works_by_keyboard(visit, page, operated, tag):
    visit("jobs?crew_id=rounds")
    expect(page.get_by_text("Nothing matches")).to_be_visible()
    page.get_by_label("Crew").select_option(label="transfer")
    # The page is drawn anew after its address changes, and until then its links keep the old filter.
    page.locator("a[href*=transfer]", has_text="Completed").first.click()
    expect(page.locator(".tabs [aria-current]")).to_have_text("Completed")
    operated.run(name := f"{tag} <i>é&+", {"order": tag}, "transfer").raise_for_status()
    expect(page.locator("a.row").first).to_have_text(name)
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    page.keyboard.press("3")
    expect(page.get_by_role("heading", level=1)).to_have_text("Effects")
    page.keyboard.press("/")
    page.keyboard.type(f"transfer:{tag}\n")
    expect(page.get_by_role("article").locator(".badge")).to_have_text("Happened")


def test_a_wrong_token_and_an_unknown_job_are_explained(visit, page):
    visit("jobs/nobody", "wrong")
    expect(page.get_by_role("alert")).to_contain_text("does not know that token")
    visit("jobs/nobody")
    expect(page.get_by_text("No such job")).to_be_visible()
    press(page, "Sign out")
    page.reload()
    expect(page.get_by_label("Token")).to_be_visible()
