"""A client of the chaos run. It starts one job after another, follows its events, and does what the job waits for."""

from __future__ import annotations

import json
import random
import threading
import time
from contextlib import suppress
from typing import Any

import httpx

from support.chaos.orders import Order, plain_order, waiting_order
from support.sidecar import TERMINAL
from support.world import World

PATIENCE_SECONDS = 60
#: The clients with lower numbers start the jobs that wait.
WAITING_CLIENTS = 6
_LOOK_AGAIN = {*TERMINAL, "waiting", "awaiting_approval", "awaiting_feedback"}
View = dict[str, Any]


class Client:
    """It reviews each stop truthfully, and sends again whatever was not acknowledged."""

    def __init__(self, http: httpx.Client, world: World, approver_token: str) -> None:
        self._http, self._world = http, world
        self._approver = {"Authorization": f"Bearer {approver_token}"}

    def work(self, number: int, seed: int, enough: threading.Event) -> list[Order]:
        dice, orders = random.Random(f"{seed}-{number}"), []
        while not enough.is_set():
            tag, turn = f"c{number}-{len(orders)}", number + 7 * len(orders)
            order = waiting_order(tag, dice, turn) if number < WAITING_CLIENTS else plain_order(tag, dice)
            orders.append(order)
            deadline, is_over = None, False
            while not (order.problem or is_over):
                deadline = deadline or (enough.is_set() and time.monotonic() + PATIENCE_SECONDS)
                try:
                    is_over = self._advance(order)
                except httpx.TransportError:
                    time.sleep(0.1)
                except httpx.HTTPStatusError as error:
                    order.problem = f"{error.request.url.path} got {error.response.status_code} {error.response.text}"
                if deadline and time.monotonic() > deadline:
                    order.problem = "it never ended"
        return orders

    def _advance(self, order: Order) -> bool:
        """Returns True once the job and its children have ended for good, and all its events have been read."""
        if order.state_id is None:
            body = {"crew_id": order.crew_id, "action_id": order.action_id, "input": order.input}
            headers = {"Idempotency-Key": "k", "Prefer": "respond-async"}
            order.state_id = self._post("/jobs", body, headers)["state_id"]
        view = self._get(f"/jobs/{order.action_id}")
        if view["status"] == "running":
            self._answer(order, view)
        elif len(order.delivered) == view["event_count"]:
            children = self._get("/jobs", parent=order.action_id)["jobs"] if view["children"] else []
            return not sum(self._tend(order, job) for job in (*children, view))
        self._follow(order)
        return False

    def _follow(self, order: Order) -> None:
        cursor, accept = {"cursor": len(order.delivered)}, {"Accept": "text/event-stream"}
        with self._http.stream("GET", f"/jobs/{order.action_id}/events", params=cursor, headers=accept) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith(":"):
                    return
                # The last line of a stream that was cut may be part of an event, which no client would act on.
                with suppress(json.JSONDecodeError):
                    if line.startswith("data:"):
                        order.delivered.append(json.loads(line[5:]))
                        if order.delivered[-1]["event"] in _LOOK_AGAIN or len(order.delivered) == order.cancel_after:
                            return

    def _answer(self, order: Order, view: View) -> None:
        path, waits = f"/jobs/{order.action_id}", view["waiting_for"]
        asked_for = {wait["name"] for wait in waits if wait["kind"] == "signal"}
        if "nothing" in asked_for or len(order.delivered) >= (order.cancel_after or float("inf")):
            # 409 says that a tool is still running.
            self._post(f"{path}/cancel", {"crew_id": order.crew_id, "action_id": order.action_id}, may_conflict=True)
            return
        for name in order.rounds("signal"):
            if name not in order.signalled and (order.signals_early or name in asked_for):
                # The first is sent twice, and must count once. A job that has just stopped for review refuses them.
                sent = (
                    self._post(f"{path}/signals/{name}", text, {"Idempotency-Key": name + text}, may_conflict=True)
                    for text in (order.secret, order.secret, "!")
                )
                if all(sent):
                    order.signalled.add(name)
        for wait in waits:
            if wait["kind"] == "feedback":
                self._post(f"{path}/feedback", {"request_id": wait["request_id"], "feedback": order.secret})
            elif wait["kind"] == "approval":
                approval = self._get(f"/approvals/{wait['request_id']}", self._approver)
                name = approval["payload"]["name"]
                verdict = "reject" if name in order.rounds("rejection") else "approve"
                order.approved_at.setdefault(name, time.time())
                body = {"payload_hash": approval["payload_hash"]}
                self._post(f"/approvals/{wait['request_id']}/{verdict}", body, self._approver)

    def _tend(self, order: Order, job: View) -> bool:
        """Do what an operator would for a job that has stopped. Returns False if there is nothing left to do."""
        path, error = f"/jobs/{job['action_id']}", job["error"]
        if job["status"] == "running":
            time.sleep(0.05)
            return True
        resolved = [self._resolve(order, effect["receipt_id"]) for effect in job["uncertain_effects"]]
        if job["compensation"]:
            # A resolution lets the undoing go on by itself, unless the server died before it had answered.
            if (is_incomplete := job["compensation"]["status"] != "done") and not any(resolved):
                self._post(f"{path}/undo", {})
            return is_incomplete
        if job["status"] != "failed":
            return False
        needless = order.crew_id in ("plain", "waits") and error["type"] == "Interrupted"
        if needless or error["type"] not in ("OutcomeUncertain", "Interrupted", "CrashLoop", "ChildFailed"):
            order.problem = f"{job['action_id']} stopped for {error}"
        elif job["parent"] and self._get(f"/jobs/{job['parent']}")["compensation"]:
            # A child that awaits review is left to a person, even though its parent has been undone.
            if job["undoable"]:
                self._post(f"{path}/undo", {})
            return bool(job["undoable"])
        else:
            self._post(f"{path}/resume", {})
            order.reviews += 1
        return True

    def _resolve(self, order: Order, receipt_id: str) -> bool:
        receipt = self._get(f"/receipts/{receipt_id}")
        if receipt["status"] != "uncertain":
            return False
        # What the dead worker sent is ahead of this request in the world's queue.
        httpx.get(self._world.url, trust_env=False)
        suffix = {"release": "-released", "ship": "-shipped"}.get(receipt["name"], "")
        applied = self._world.count[f"effect:{receipt['payload']['name']}{suffix}"]
        verdict = {"outcome": "applied", "result": "found"} if applied else {"outcome": "not_applied"}
        self._post(f"/receipts/{receipt_id}/resolve", verdict)
        order.resolved += 1
        return True

    def _get(self, path: str, headers: dict[str, str] | None = None, **query: str) -> View:
        return dict(self._http.get(path, headers=headers, params=query).raise_for_status().json())

    def _post(self, path: str, body: Any, headers: dict[str, str] | None = None, *, may_conflict: bool = False) -> View:
        answer = self._http.post(path, json=body, headers=headers)
        return {} if may_conflict and answer.status_code == 409 else dict(answer.raise_for_status().json())
