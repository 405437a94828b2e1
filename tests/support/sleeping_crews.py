"""A registry of Flows that sleep and wait for signals."""

from __future__ import annotations

import time

from crewai.flow.conversational import ConversationConfig
from crewai.flow.flow import Flow, listen, start

from crewledger.flows import current_job
from crewledger.flows.testing import ScriptedModel


class Sleeper(Flow):
    @start()
    def begin(self) -> float:
        return time.time()

    @listen(begin)
    def sleep(self, began: float) -> float:
        """Returns how long it took."""
        current_job().sleep(self.state["seconds"])
        return time.time() - began


class Listener(Flow):
    @start()
    def read(self) -> str:
        job = current_job()
        return " ".join(str(job.wait_for(name)) for name in self.state["names"])


@ConversationConfig(
    llm=ScriptedModel([lambda messages: "+".join(m["content"] for m in messages if m["role"] == "user")])
)
class Chat(Flow):
    pass


crews = {"sleeper": Sleeper, "listener": Listener, "chat": Chat}
