"""Asking a person for feedback, and replaying the answer."""

from __future__ import annotations

import time
import uuid
from functools import partial
from typing import Any

from crewledger.flows.engine.calls import outcomes
from crewledger.flows.engine.matching.prompts import fingerprint
from crewledger.flows.engine.scopes.control import TAKEN
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.model import gateway_json
from crewledger.flows.model.views import moment
from crewledger.flows.model.waits import Wait
from crewledger.receipts import StoreError, codec
from crewledger.receipts.support.procedure import Procedure, blocking

#: Of each text in `waiting_for`, which must fit an event. The timeline has them whole.
_SHOWN_CHARACTERS = 32_000


def ask(
    scope: Scope,
    message: str,
    output: str | None = None,
    *,
    step: str | None = None,
    timeout: float | None = None,
    **details: Any,
) -> Procedure[Any]:
    """Return the stored answer, or wait until there is one. None is the answer once `timeout` has passed.

    An answer is text, except that a choice among the `options` in `details` is `{"option": ..., "feedback": ...}`.
    """
    run = scope.run
    # An answer belongs to the question that the person saw; another question in its place is asked anew.
    asked = fingerprint([message, output or ""])
    key, record = yield from scope.locate("feedback", asked.loose, "feedback", match=asked.match)
    if record and record.finished:
        return outcomes.replay(scope, record)
    request_id = f"fb_{uuid.uuid5(uuid.UUID(run.job.id), key).hex}"
    texts = {"message": gateway_json.text(message), "output": output and gateway_json.text(output)}
    expires = record.body.get("expires") if record and record.attempt else None
    if timeout is not None and not expires:
        expires = time.time() + timeout
    routes = gateway_json.coerce({name: details.get(name) for name in ("options", "default")})
    record = run.begin(
        key, "feedback", "feedback", ref=request_id, exact=asked.exact, arguments=texts, expires=expires, routes=routes
    )
    steps = (outer.record.name for outer in scope.lineage() if outer.record and outer.kind == "step")
    shown = {
        "step": step or next(steps, None),
        "task_id": scope.task.get("task_id"),
        "task_name": scope.task.get("task_name"),
        "item_index": scope.task.get("item_index"),
        **{name: text and text[:_SHOWN_CHARACTERS] for name, text in texts.items()},
        **details,
        "expires_at": moment(expires or None),
    }
    waiter = run.control.waiter
    yield from waiter.wait(scope, Wait.of("feedback", request_id, **shown))
    try:
        given = yield from blocking(partial(waiter.result_of, run.job.id, request_id))
    except StoreError as error:
        run.recorder.lose(error)
        scope.abort(TAKEN)
    run.finish(record, {"result": codec.encode(given)})
    return given
