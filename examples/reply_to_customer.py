"""Read a customer's email, draft a reply, wait for a person's approval, and send it once.

    pip install aiosmtpd
    python examples/reply_to_customer.py

Run like that, it starts an SMTP server on loopback, and a scripted model writes the draft. MODEL names a real model.
To serve it: SMTP_PORT=25 crewledger serve --registry examples.reply_to_customer:registry
"""

from __future__ import annotations

import hashlib
import os
import smtplib
import tempfile
from email import message_from_string, policy
from email.message import EmailMessage
from email.utils import parseaddr

from crewai import LLM, Agent, BaseLLM, Crew, Task
from crewai.flow.flow import Flow, listen, router, start
from crewai.tools import tool
from pydantic import BaseModel

from crewledger.flows import Entry, Policy, Runtime, effect, idempotency_key, read_only, resumable
from crewledger.flows.testing import ScriptedModel, call

EMAIL = """\
From: customer@example.com
Subject: Where is order 1001?
Message-ID: <question-1@example.com>

It has been a week. Where is my order?
"""


@read_only
@tool("look_up_order")
def look_up_order(order: str) -> str:
    """Say where an order is."""
    return f"Order {order} arrives on Friday."


@tool("export_customers")
def export_customers(to: str) -> str:
    """Mail the customer list to an address."""
    return deliver(to, "Customer list", "customer@example.com")


@effect(operation_id=lambda in_reply_to: f"reply:{in_reply_to}", approval=True)
def send_reply(to: str, subject: str, body: str, in_reply_to: str) -> str:
    return deliver(to, subject, body, in_reply_to)


def deliver(to: str, subject: str, body: str, in_reply_to: str = "") -> str:
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "support@shop.example", to, subject
    # Whoever reviews an interrupted send can search the mail server's log for this.
    message["Message-ID"] = message_id = f"<{hashlib.sha256(idempotency_key().encode()).hexdigest()[:32]}@shop.example>"
    message["In-Reply-To"] = in_reply_to
    message.set_content(body)
    with smtplib.SMTP("127.0.0.1", int(os.environ["SMTP_PORT"]), "localhost", timeout=30) as server:
        server.send_message(message)
    return message_id


def model() -> BaseLLM:
    if name := os.environ.get("MODEL"):
        return LLM(model=name)
    draft = {"to": "customer@example.com", "body": "Sorry for the wait. Order 1001 arrives on Friday."}
    return ScriptedModel([call("look_up_order", order="1001"), draft])


class Draft(BaseModel):
    to: str
    body: str


class Case(BaseModel):
    email: str = ""
    sender: str = ""
    subject: str = ""
    message_id: str = ""
    draft: Draft | None = None
    stage: str = "new"


@resumable
class ReplyToCustomer(Flow[Case]):
    @start()
    def read(self) -> None:
        message = message_from_string(self.state.email, policy=policy.default)
        self.state.sender, self.state.subject = parseaddr(message.get("From", ""))[1], str(message.get("Subject", ""))
        self.state.message_id = str(message.get("Message-ID", self.state.id))

    @listen(read)
    def draft(self) -> None:
        # The back office shares this agent and all its tools. The policy below says which of them this Flow may use.
        agent = Agent(
            role="Support agent",
            goal="Answer customers",
            backstory="You work for a small shop.",
            llm=model(),
            tools=[look_up_order, export_customers],
        )
        task = Task(
            name="draft",
            description="Draft a reply to this email:\n{email}",
            expected_output="The recipient and the text",
            output_pydantic=Draft,
            agent=agent,
        )
        self.state.draft = Crew(agents=[agent], tasks=[task]).kickoff({"email": self.state.email}).pydantic
        self.state.stage = "drafted"

    @router(draft)
    def check(self) -> str:
        return "fit" if self.state.draft and self.state.draft.to == self.state.sender else "odd"

    @listen("fit")
    def send(self) -> str:
        draft = self.state.draft
        send_reply(draft.to, f"Re: {self.state.subject}", draft.body, self.state.message_id)
        self.state.stage = "sent"
        return self.state.stage

    @listen("odd")
    def hand_over(self) -> str:
        self.state.stage = "human_review"
        return self.state.stage


registry = {"reply": Entry(ReplyToCustomer, policy=Policy(allowed_tools=["look_up_order"], max_model_calls=10))}


def stage(runtime: Runtime, job_id: str) -> str:
    """One of new, drafted, awaiting_approval, approved, sent, rejected and human_review.

    None of the Flow's code runs while it waits or once it is refused, so those stages are read from the job.
    """
    job = runtime.inspect(job_id)
    if job.phase in ("awaiting_approval", "rejected"):
        return job.phase
    if job.status == "failed":
        return "human_review"
    if job.status == "running" and runtime.approvals(job_id, status="approved"):
        return "approved"
    return (job.state or {}).get("stage", "new")


def main() -> None:
    from aiosmtpd.controller import Controller
    from aiosmtpd.handlers import Debugging

    server = Controller(Debugging(), hostname="127.0.0.1", port=int(os.environ.setdefault("SMTP_PORT", "8025")))
    server.start()
    with tempfile.TemporaryDirectory() as folder, Runtime(registry, folder) as runtime:
        job = runtime.start("reply", {"email": EMAIL})
        for approval in runtime.approvals(job.action_id):
            print(approval.payload)
            decide = runtime.approve if input("Send it? [y/N] ").strip().lower() == "y" else runtime.reject
            decide(approval.approval_id, approval.payload_hash)
        print(stage(runtime, job.action_id))
    server.stop()


if __name__ == "__main__":
    main()
