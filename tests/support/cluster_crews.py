"""The stock registry, with effects that can be asked about or repeated, and Flows that keep state between jobs."""

from __future__ import annotations

import ctypes
import os

from crewai.flow.flow import Flow, start
from crewai.flow.persistence import persist
from pydantic import BaseModel

from crewledger.flows import Entry, effect, resumable
from crewledger.flows.postgres_persistence import PostgresFlowPersistence
from crewledger.receipts import NotApplied
from support import operation_crews, stock_crews


class Payment(BaseModel):
    id: str = ""
    name: str = ""
    visits: int = 0


def _not_found(name: str) -> str:
    raise NotApplied


def _hog(name: str) -> str:
    """Hold the interpreter's lock, as a long call into C can, for longer than every timeout of the cluster."""
    ctypes.PyDLL(None).sleep(12)
    return stock_crews.effect(name)


def paying(body=stock_crews.effect, **conduct):
    pay = effect(**conduct)(body)

    @resumable
    class Paying(Flow[Payment]):
        @start()
        def settle(self) -> str:
            return pay(self.state.name)

    return Paying


def visiting(persistence):
    @persist(persistence)
    class Visiting(Flow[Payment]):
        @start()
        def visit(self) -> int:
            self.state.visits += 1
            return self.state.visits

    return Visiting


class Environment(Flow):
    @start()
    def read(self) -> str:
        return repr(dict(os.environ))


class Remembering(Flow[Payment]):
    @start()
    def count(self) -> int:
        return len(self.memory.list_records())


def crews() -> dict[str, object]:
    return operation_crews.crews() | {
        "gated": paying(approval=True),
        "remembers": Remembering,
        "says-no": paying(reconcile=_not_found),
        "says-yes": paying(reconcile=lambda name: "found on the statement"),
        "idempotent": paying(idempotent=True),
        "hog": paying(_hog),
        "visits": visiting(PostgresFlowPersistence()),
        "visits-locally": visiting(None),
        "environment": Environment,
    }


def guided() -> dict[str, object]:
    return {"one": Entry(stock_crews.crews()["one"], artifact="clerk.json")}
