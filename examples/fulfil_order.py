"""Reserve stock, wait for the customer to pay, collect the money and ship. If that cannot be done, take it all back.

    python examples/fulfil_order.py

A SQLite file in the working directory stands in for the warehouse, the bank and the carrier.
To serve it: crewledger serve --registry examples.fulfil_order:registry
"""

from __future__ import annotations

import os
import sqlite3
import tempfile
from contextlib import closing

from crewai.flow.flow import Flow, listen, start
from pydantic import BaseModel

from crewledger.flows import Runtime, current_job, effect, idempotency_key
from crewledger.receipts import NotApplied

THREE_DAYS = 3 * 24 * 3600


def shop() -> sqlite3.Connection:
    connection = sqlite3.connect("shop.sqlite3", isolation_level=None)
    connection.execute("CREATE TABLE IF NOT EXISTS requests (key TEXT UNIQUE, what TEXT)")
    return connection


def request(what: str) -> str:
    """Like a good API, the shop acts once on each idempotency key, and gives the same reference each time."""
    key = idempotency_key()
    with closing(shop()) as connection:
        connection.execute("INSERT OR IGNORE INTO requests VALUES (?, ?)", (key, what))
        return f"#{connection.execute('SELECT rowid FROM requests WHERE key = ?', [key]).fetchone()[0]}"


def history() -> list[str]:
    with closing(shop()) as connection:
        return [what for (what,) in connection.execute("SELECT what FROM requests ORDER BY rowid")]


@effect(idempotent=True)
def release(result: str) -> None:
    request(f"release hold {result}")


@effect(idempotent=True, compensate=release)
def reserve(item: str) -> str:
    return request(f"reserve {item}")


@effect(idempotent=True)
def refund(cents: int, result: str) -> None:
    request(f"refund {cents} of payment {result}")


@effect(idempotent=True, compensate=refund)
def collect(cents: int) -> str:
    return request(f"collect {cents}")


def find_parcel() -> str:
    """After a crash, ask the carrier whether the parcel has left."""
    with closing(shop()) as connection:
        found = connection.execute("SELECT rowid FROM requests WHERE key = ?", [idempotency_key()]).fetchone()
    if not found:
        raise NotApplied
    return f"#{found[0]}"


@effect(reconcile=find_parcel)
def ship(address: str) -> str:
    if not address:
        raise NotApplied("the carrier needs an address")
    return request(f"ship to {address}")


class Order(BaseModel):
    item: str = "teapot"
    address: str = ""


class FulfilOrder(Flow[Order]):
    @start()
    def hold_stock(self) -> None:
        reserve(self.state.item)

    @listen(hold_stock)
    def take_payment(self) -> None:
        # The job leaves memory here. If nobody pays in time, TimeoutError fails it, and the stock is released.
        payment = current_job().wait_for("paid", timeout=THREE_DAYS)
        collect(payment["cents"])

    @listen(take_payment)
    def send_parcel(self) -> str:
        return f"parcel {ship(self.state.address)} is on its way"


registry = {"order": FulfilOrder}


def main() -> None:
    with Runtime(registry, "state") as runtime:
        for order, address in (("shipped", "1 Quay Street"), ("unpaid", "2 Quay Street"), ("no-address", "")):
            before = len(history())
            runtime.start("order", {"address": address}, action_id=order)
            if order == "unpaid":
                runtime.cancel(order, "the customer changed their mind")
            else:
                runtime.signal(order, "paid", {"cents": 900})
            print(f"{order}: {runtime.wait(order).status} after {', '.join(history()[before:])}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
