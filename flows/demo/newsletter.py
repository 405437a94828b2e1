"""A Flow that has child jobs publish its articles, and then asks a person whether to mail the issue."""

from __future__ import annotations

from typing import Any

from crewai import BaseLLM
from crewai.flow.flow import Flow, listen, start
from crewai.flow.human_feedback import human_feedback
from pydantic import BaseModel

from crewledger.flows import current_job


class CautiousReader(BaseLLM):
    """Stands in for the model that reads a route from free text."""

    def call(self, *args: Any, **kwargs: Any) -> str:
        return "hold"


class Issue(BaseModel):
    topics: str = "Timers, Signals, Retries"


class DemoNewsletter(Flow[Issue]):
    @start()
    def write(self) -> str:
        job = current_job()
        topics = [topic.strip() for topic in self.state.topics.split(",") if topic.strip()]
        inputs = [{"topic": topic, "operation_id": f"{job.action_id}:{topic}"} for topic in topics]
        return "\n".join(article["raw"] for article in job.map("publish", inputs))

    @listen(write)
    @human_feedback("Mail this issue?", emit=["mail", "hold"], llm=CautiousReader(model="demo"))
    def review(self, text: str) -> str:
        return text

    @listen("mail")
    def mail_issue(self) -> str:
        return "The issue was mailed."

    @listen("hold")
    def hold_issue(self) -> str:
        return "The issue was held back."
