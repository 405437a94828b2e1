"""A FastAPI backend that hands refunds to a crewledger server, and hears by webhook that they wait or have ended.

Either side may be killed at any moment. In this folder, with fastapi and uvicorn installed:

    export AIP_CREWAI_BEARER_TOKEN=$(openssl rand -hex 32) AIP_CREWAI_WEBHOOK_SECRET=whsec_$(openssl rand -base64 32)
    crewledger serve --registry crews:registry --webhook-allowed-hosts 127.0.0.1:8000 &
    uvicorn app:app --port 8000 &

    curl -X PUT 127.0.0.1:8000/refunds/A-1 --json '{"cents": 900}'
    curl 127.0.0.1:8000/refunds/A-1
    curl 127.0.0.1:8000/refunds/A-1/answer --json '{"text": "yes"}'

Its own routes check no user, which a real backend would.
"""

from __future__ import annotations

import logging
import os
import sqlite3
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Annotated, Any

from fastapi import Body, FastAPI, HTTPException, Path, Request
from fastapi.concurrency import run_in_threadpool
from standardwebhooks import Webhook, WebhookVerificationError

from crewledger.flows import Client, Conflict, Job

CALLBACK_URL = os.environ.get("BACKEND_URL", "http://127.0.0.1:8000") + "/webhooks"
RETRY_SECONDS = 1.0
SCHEMA = """
CREATE TABLE IF NOT EXISTS refunds (
    "order" TEXT PRIMARY KEY, cents INTEGER NOT NULL, status TEXT NOT NULL DEFAULT 'new',
    question TEXT, request_id TEXT, result TEXT, event_count INTEGER NOT NULL DEFAULT 0
)
"""

client = Client(os.environ.get("CREWLEDGER_URL", "http://127.0.0.1:8090"), os.environ["AIP_CREWAI_BEARER_TOKEN"])
verifier = Webhook(os.environ["AIP_CREWAI_WEBHOOK_SECRET"])
Order = Annotated[str, Path(pattern=r"^[A-Za-z0-9-]{1,64}$")]
has_new_refunds = threading.Event()


def sql(statement: str, *values: Any) -> list[dict[str, Any]]:
    with closing(sqlite3.connect("backend.sqlite3")) as database, database:
        database.row_factory = sqlite3.Row
        return [dict(row) for row in database.execute(statement, values)]


def keep_submitting() -> None:
    """A refund is stored first and submitted afterwards. Its action id makes a second submission harmless."""
    while True:
        has_new_refunds.clear()
        for refund in sql("SELECT \"order\", cents FROM refunds WHERE status = 'new'"):
            try:
                record(
                    client.submit("refund", refund, action_id=f"refund-{refund['order']}", callback_url=CALLBACK_URL)
                )
            except Exception as error:
                logging.warning("the refund of %s will be submitted later: %s", refund["order"], error)
        has_new_refunds.wait(RETRY_SECONDS)


def record(job: Job) -> None:
    """A job's `event_count` only grows, so news that comes twice or late changes nothing."""
    question = next((wait for wait in job.waiting_for if wait["kind"] == "feedback"), {})
    sql(
        "UPDATE refunds SET status = ?, question = ?, request_id = ?, result = ?, event_count = ? "
        'WHERE "order" = ? AND event_count < ?',
        "waiting" if question else job.status,
        question.get("message"),
        question.get("request_id"),
        job.output["raw"] if job.output else job.error and job.error.message,
        job.event_count,
        job.action_id.removeprefix("refund-"),
        job.event_count,
    )


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    sql(SCHEMA)
    threading.Thread(target=keep_submitting, daemon=True).start()
    yield


app = FastAPI(lifespan=lifespan)


@app.put("/refunds/{order}", status_code=202)
def request_refund(order: Order, cents: Annotated[int, Body(embed=True, gt=0, lt=10**9)]) -> dict[str, Any]:
    sql('INSERT INTO refunds ("order", cents) VALUES (?, ?) ON CONFLICT DO NOTHING', order, cents)
    if (refund := read_refund(order))["cents"] != cents:
        raise HTTPException(409, "this order has a refund of another amount")
    has_new_refunds.set()
    return refund


@app.get("/refunds/{order}")
def read_refund(order: Order) -> dict[str, Any]:
    if not (found := sql('SELECT * FROM refunds WHERE "order" = ?', order)):
        raise HTTPException(404, "this order has no refund")
    return found[0]


@app.post("/refunds/{order}/answer", status_code=204)
def answer(order: Order, text: Annotated[str, Body(embed=True)]) -> None:
    if not (request_id := read_refund(order)["request_id"]):
        raise HTTPException(409, "this refund waits for no answer")
    try:
        record(client.feedback(f"refund-{order}", text, request_id=request_id, wait=False))
    except Conflict:
        raise HTTPException(409, "this refund has been answered or cancelled") from None


@app.post("/webhooks", status_code=204)
async def receive(request: Request) -> None:
    """Answer only once the news is stored. Until then, the server sends it again."""
    try:
        event = verifier.verify(await request.body(), dict(request.headers))
    except (WebhookVerificationError, ValueError):
        raise HTTPException(401, "the signature is wrong") from None
    # The webhook of a job that has been archived or erased has only its ids.
    if "status" in event["data"]:
        await run_in_threadpool(record, Job.model_validate(event["data"]))
