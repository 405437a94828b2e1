"""What users say about their own code: that it is an effect, that it only reads, or that it may run again."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar, cast, overload

from pydantic import BaseModel

from crewledger.flows import seams
from crewledger.flows.engine.call_policy import MARK, CallPolicy, declared_names
from crewledger.flows.engine.calls.effects import tool_call
from crewledger.flows.engine.calls.undo_plans import require_can_undo
from crewledger.flows.engine.contact.callers import resumable_code
from crewledger.flows.engine.scopes.scope import current_scope
from crewledger.flows.engine.scopes.unwinding import skip_handlers
from crewledger.flows.model.errors import NoRunInScope
from crewledger.flows.model.policy import DEFAULT_APPROVAL_TTL, LONGEST_APPROVAL_TTL
from crewledger.receipts.support.procedure import Procedure, drive, drive_async

Target = TypeVar("Target")

#: Set only in the process in which a sweep runs its target in plain CrewAI, where an effect is just a function.
plain_run = False


@overload
def effect(
    target: Target,
    /,
    *,
    operation_id: Callable[..., str] | str | None = None,
    reconcile: Callable[..., Any] | None = None,
    idempotent: bool = False,
    compensate: Callable[..., Any] | None = None,
    approval: Callable[..., Any] | bool = False,
    approval_ttl: float | timedelta = DEFAULT_APPROVAL_TTL,
) -> Target: ...
@overload
def effect(
    *,
    operation_id: Callable[..., str] | str | None = None,
    reconcile: Callable[..., Any] | None = None,
    idempotent: bool = False,
    compensate: Callable[..., Any] | None = None,
    approval: Callable[..., Any] | bool = False,
    approval_ttl: float | timedelta = DEFAULT_APPROVAL_TTL,
) -> Callable[[Target], Target]: ...
def effect(
    target: Any = None,
    /,
    *,
    operation_id: Callable[..., str] | str | None = None,
    reconcile: Callable[..., Any] | None = None,
    idempotent: bool = False,
    compensate: Callable[..., Any] | None = None,
    approval: Callable[..., Any] | bool = False,
    approval_ttl: float | timedelta = DEFAULT_APPROVAL_TTL,
) -> Any:
    """Declare a function, a tool's `_run` or a tool object to be a side effect that happens at most once.

    `operation_id` makes a business key from the arguments; the effect then happens once across all jobs. After an
    interruption, `reconcile` takes the same arguments and returns the result or raises `NotApplied`, while
    `idempotent` says that calling again with the same `idempotency_key()` is safe.

    `compensate` undoes the effect if its job is cancelled, rejected or fails for good. It takes any of the effect's
    arguments by name, and `result`.

    `approval` is True, or a test of the arguments: the job then waits until a person approves that very call, for
    `approval_ttl` seconds at most.
    """
    if not (isinstance(approval, bool) or callable(approval)):
        raise TypeError(f"approval is True, False or a test of the arguments, not a {type(approval).__name__}")
    ttl = approval_ttl.total_seconds() if isinstance(approval_ttl, timedelta) else approval_ttl
    if not 0 < ttl <= LONGEST_APPROVAL_TTL:
        raise ValueError(f"approval_ttl must be more than 0 seconds and at most a year, not {approval_ttl!r}")
    call_policy = CallPolicy(
        "effect",
        operation_id=operation_id,
        reconcile=reconcile,
        idempotent=idempotent,
        compensate=compensate,
        approval=approval,
        approval_ttl=ttl,
    )

    def declare(target: Target) -> Target:
        if compensate is not None:
            require_can_undo(compensate, target)
        # A call knows its own function by its call_policy, so two targets of one decorator must not share that.
        return _declare(replace(call_policy), target)

    return declare if target is None else declare(target)


def read_only(target: Target, /) -> Target:
    """Declare that a function, a tool or a tool class changes nothing, so an interrupted call is made again."""
    return _declare(CallPolicy("read"), target)


def resumable(target: Target, /) -> Target:
    """Declare that what a step, a callback, a hook or a whole Flow does to the world may safely be done again.

    After a crash it is then run again without review even if it had made contact, and
    the calls inside it replay.
    """
    if inspect.isfunction(function := inspect.unwrap(cast("Any", target))):
        resumable_code.add(function.__code__)
    return _mark(CallPolicy("resumable"), target)


def idempotency_key() -> str:
    """The key of the effect in progress. It is the same on every try, so hand it to the outside system."""
    scope = current_scope.get()
    if scope is None or scope.operation_id is None:
        raise NoRunInScope("idempotency_key() is only known inside a tool or an @effect that a job is running")
    return scope.operation_id


def refuse_outside_job(name: str) -> None:
    if plain_run:
        return
    raise NoRunInScope(
        f"the effect {name!r} was called with no job in scope, so it was not performed; call it from a job, "
        "or from a thread that the job has started; a child process belongs to no job"
    )


def _mark(call_policy: CallPolicy, target: Target) -> Target:
    if isinstance(target, BaseModel):
        # Private attributes follow a tool into its copies, and stay out of its dumps.
        private = target.__pydantic_private__ or {}
        if not hasattr(target, "func"):
            call_policy = call_policy.keeping_gate_of(private.get(MARK))
        object.__setattr__(target, "__pydantic_private__", {**private, MARK: call_policy})
    elif isinstance(target, type):
        setattr(target, MARK, call_policy.keeping_gate_of(vars(target).get(MARK)))
    elif inspect.ismethod(target):
        return _mark(call_policy, cast("Target", functools.update_wrapper(functools.partial(target), target)))
    else:
        setattr(target, MARK, call_policy)
    return target


def _guard(call_policy: CallPolicy, tool: Any) -> None:
    """See to it that a gated tool cannot run unasked, even outside a job or once it is converted to another class."""
    ancestry = (tool if isinstance(tool, type) else type(tool)).__mro__
    if not isinstance(tool, type) and callable(getattr(tool, "func", None)):
        # A crew's factory may gate one shared tool for every job, and that must still be one gate.
        bare = getattr(tool.func, "crewledger_guards", None)
        function = bare if bare and bare is tool.func.__wrapped__ else tool.func
        guarded = _declare(call_policy, function)
        guarded.crewledger_guards = function
        tool.func = guarded
    elif any(kind.__module__ == "crewai.tools.base_tool" for kind in ancestry):
        seams.install()
    else:
        raise TypeError(f"{ancestry[0].__name__} is no CrewAI tool; put approval on the tool or function that calls it")


def _declare(call_policy: CallPolicy, target: Target) -> Target:
    if isinstance(target, BaseModel | type):
        if call_policy.approval:
            _guard(call_policy, target)
        return _mark(call_policy, target)
    if not callable(target):
        raise TypeError(f"expected a function or a tool, not a {type(target).__name__}")
    if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise TypeError("a generator does its work after it has returned, so no receipt could cover it")
    function: Callable[..., Any] = target
    name = getattr(function, "__name__", type(function).__name__)
    declared_names.add(name)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Procedure[Any]:
        scope = current_scope.get()
        if scope is not None and scope.call_policy is call_policy and not scope.entered:
            # The tool that wraps this function has already opened its record.
            scope.entered = True
            return (yield functools.partial(function, *args, **kwargs))
        in_force = scope.run.limits.with_gate(call_policy, name) if scope else call_policy
        if scope is not None and not scope.unrecorded:
            try:
                return (yield from tool_call(scope, name, in_force, function, args, kwargs))
            except Exception:
                skip_handlers(scope)
                raise
        if in_force.kind == "effect":
            refuse_outside_job(name)
        return (yield functools.partial(function, *args, **kwargs))

    def declared(*args: Any, **kwargs: Any) -> Any:
        return drive(call(args, kwargs))

    async def declared_async(*args: Any, **kwargs: Any) -> Any:
        return await drive_async(call(args, kwargs))

    wrapper = functools.wraps(function)(declared_async if inspect.iscoroutinefunction(function) else declared)
    return cast("Target", _mark(call_policy, wrapper))
