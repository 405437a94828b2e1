"""A Flow that publishes an article once for each operation id, however it is interrupted."""

from __future__ import annotations

from typing import Literal

from crewai.flow.flow import Flow, listen, start
from pydantic import BaseModel

from crewledger.flows import InvalidRequest, effect, idempotency_key, resumable
from crewledger.flows.demo.outside import happen, happened
from crewledger.receipts import NotApplied


def find_article() -> str:
    for fact in happened():
        if fact.get("key") == idempotency_key():
            return str(fact["article"])
    raise NotApplied


@effect(operation_id=lambda operation_id: operation_id, reconcile=find_article)
def publish_article(operation_id: str, topic: str) -> str:
    article = f"Published: {topic}"
    happen(effect="publish", key=idempotency_key(), article=article)
    return article


class Article(BaseModel):
    topic: str = ""
    operation_id: str = ""
    stage: Literal["new", "prepared", "done"] = "new"


@resumable
class DemoPublishing(Flow[Article]):
    @start()
    def prepare(self) -> None:
        self.state.topic = " ".join(self.state.topic.split())
        self.state.operation_id = " ".join(self.state.operation_id.split())
        if not (self.state.topic and self.state.operation_id):
            raise InvalidRequest("the inputs topic and operation_id are both required")
        self.state.stage = "prepared"

    @listen(prepare)
    def publish(self) -> str:
        article = publish_article(self.state.operation_id, self.state.topic)
        self.state.stage = "done"
        return article
