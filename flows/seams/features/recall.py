"""Memory and knowledge change between attempts, so what they gave is journaled. Their own model calls are not."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.matching.prompts import fingerprint
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.receipts.support.procedure import Procedure


def record_result(
    scope: Scope, original: Callable[..., Any], store: Any, /, *args: Any, **kwargs: Any
) -> Procedure[Any]:
    name = f"{type(store).__name__.lower()} {original.__name__}"
    asked = fingerprint([repr(args[:1] or kwargs.get("query") or kwargs.get("content"))])
    return recorded.call(scope, "memo", name, partial(original, store, *args, **kwargs), asked=asked)
