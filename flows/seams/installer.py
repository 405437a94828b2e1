"""Installs the seams, each whole or not at all, and deals with one that does not fit according to its tier."""

from __future__ import annotations

import gc
import importlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.model.errors import UnsupportedCrewAI
from crewledger.flows.seams import patching, releases
from crewledger.flows.seams.catalog import FEATURES, SEAMS, Use
from crewledger.flows.seams.offline import keep_crewai_offline

if TYPE_CHECKING:
    from crewledger.flows.engine.scopes.scope import Scope

log = logging.getLogger("crewledger")

_lock = threading.Lock()
_pending = list(SEAMS)
_off: dict[str, str] = {}


def install() -> None:
    """Put the seams in place, once. Raises UnsupportedCrewAI if no job could run safely on this CrewAI."""
    with _lock:
        keep_crewai_offline()
        if not _pending:
            return
        ruled_out = releases.ruled_out()
        if os.environ.get(releases.SPEED_VARIABLE) == "off":
            _off.update((name, f"{releases.SPEED_VARIABLE} is off") for name in SEAMS if name.startswith("speed."))
        with collector_paused():
            while _pending:
                if (name := _pending[0]) in ruled_out:
                    _turn_off(name, ruled_out[name])
                elif name not in _off and not _is_absent(name):
                    _install(name)
                del _pending[0]


def turned_off() -> dict[str, str]:
    """The seams that are not in place, each with the reason."""
    return dict(_off)


def require_feature(scope: Scope, seam: str) -> None:
    """Stop the job if this feature's seam is off. It can be resumed on a release that the seam fits."""
    if seam in _off:
        message = (
            f"the job uses {FEATURES[seam].label}, which crewledger does not support on CrewAI "
            f"{releases.installed()} ({_off[seam]}); {releases.ADVICE}, then resume the job"
        )
        scope.abort(needs_review(UnsupportedCrewAI.__name__, message))


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing CrewAI makes little garbage, and a tenth of its time would go on looking for it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _install(name: str) -> None:
    def on_misfit(error: Exception) -> None:
        _turn_off(name, f"{type(error).__name__}: {error}")

    with patching.all_or_nothing(on_misfit):
        importlib.import_module(f"{__package__}.{name}").install()


def _is_absent(name: str) -> bool:
    feature = FEATURES.get(name)
    if not feature or releases.number() >= feature.new_in:
        return False
    return not patching.module_exists(feature.uses[0].owner.partition(":")[0])


def _turn_off(name: str, reason: str) -> None:
    def refuse_to_start(*_: object) -> None:
        raise UnsupportedCrewAI(
            f"CrewAI {releases.installed()} does not fit the seam {name!r} ({reason}); {releases.ADVICE}"
        )

    if name.startswith("required."):
        refuse_to_start()
    # If the jobs that use a feature cannot be told from the others, none may run.
    with patching.all_or_nothing(refuse_to_start):
        for use in FEATURES[name].uses if name in FEATURES else ():
            patching.when_imported(use.owner.partition(":")[0], partial(_guard, name, use))
    _off[name] = reason
    log.warning("the seam %r is off, as it does not fit CrewAI %s (%s)", name, releases.installed(), reason)


def _guard(name: str, use: Use, module: Any) -> None:
    def guarded(scope: Scope, original: Callable[..., Any], subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if use.applies_to(subject):
            require_feature(scope, name)
        return original(subject, *args, **kwargs)

    owner = getattr(module, use.owner.partition(":")[2])
    if not (methods := [method for method in use.methods.split() if hasattr(owner, method)]):
        raise AttributeError(f"{use.owner} has none of {use.methods}")
    for method in methods:
        patching.instead(owner, method, guarded)
