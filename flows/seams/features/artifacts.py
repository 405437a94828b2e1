"""CrewAI's artifacts. Each is saved once, and all attempts of a job keep theirs under one execution id."""

from __future__ import annotations

import hashlib
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from crewai import Task, execution
from crewai.artifacts import ArtifactStore

from crewledger.flows.engine.calls import recorded
from crewledger.flows.engine.scopes.scope import Scope
from crewledger.flows.seams.patching import around, around_overrides
from crewledger.flows.seams.required.tasks import save_once
from crewledger.receipts.support.procedure import Procedure


def install() -> None:
    around(execution, "uuid4", _execution_id)
    around(Task, "_save_artifact", _save_task_output)
    around_overrides(ArtifactStore, ("save",), _save)
    around_overrides(ArtifactStore, ("load",), _load)


def _execution_id(scope: Scope, original: Callable[[], uuid.UUID]) -> Procedure[Any]:
    return recorded.call(scope, "memo", "execution id", original)


def _save_task_output(scope: Scope, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    """Saving it again would add a version, so the record is synced at once."""
    saved = yield from save_once(scope, original, *args, **kwargs)
    scope.run.save(scope)
    return saved


def _save(scope: Scope | None, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    body = partial(original, *args, **kwargs)
    if scope is None or _has_own_record(scope):
        return (yield body)
    given = dict(zip(("store", "artifact_id", "execution_id", "artifact", "data"), args, strict=False)) | kwargs
    stem = _stem(given["artifact"].identifier, hashlib.sha256(given["data"]).hexdigest())
    saved = yield from recorded.call(scope, "memo", "save artifact", body, stem=stem)
    scope.run.save(scope)
    return saved


def _load(scope: Scope | None, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Procedure[Any]:
    """Loading the latest version is recorded, since on replay the latest may be one that the job saved later."""
    body = partial(original, *args, **kwargs)
    given = dict(zip(("store", "execution_id", "identifier", "version"), args, strict=False)) | kwargs
    if scope is None or _has_own_record(scope) or given.get("version") is not None:
        return (yield body)
    return (yield from recorded.call(scope, "memo", "load artifact", body, stem=_stem(given["identifier"])))


def _has_own_record(scope: Scope) -> bool:
    return scope.unrecorded or scope.kind == "effect"


def _stem(*parts: str) -> str:
    return "." + hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
