"""What is stored with an effect, so that any process can undo it later: names and values, and never code."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from pydantic import BaseModel

from crewledger.flows.engine.call_policy import call_policy_of
from crewledger.flows.engine.calls.invocation import Call
from crewledger.flows.engine.matching import contents
from crewledger.flows.engine.matching.identity import is_known_by_its_scope, own_fields
from crewledger.flows.engine.memory import credentials
from crewledger.flows.engine.scopes.control import needs_review
from crewledger.flows.engine.scopes.scope import Scope, current_scope
from crewledger.flows.engine.users_code import module_name, names_in
from crewledger.receipts import UnstorableValue, codec

_RECEIVERS = ("self", "cls")


class ReceiverPlan(BaseModel):
    """The object of a method, for an undo that takes `self`."""

    class_name: str
    is_class: bool
    #: Its fields if all of them can be stored, to make it again where the job no longer holds it.
    fields: dict[str, Any] | None


class UndoPlan(BaseModel):
    #: The undo's own name, and what `name_of` gives for it and for the effect's function.
    name: str
    function: str
    effect: str
    #: A module to import, in case the job did that only in a step.
    module: str | None
    #: The fence of the attempt that began the effect, and the tick at which it did.
    order: tuple[int, int]
    receiver: ReceiverPlan | None


def require_can_undo(undo: Any, target: Any) -> None:
    """Refuse at declaration an undo that could not be called, or could not be found when it is needed."""
    if isinstance(undo, BaseModel | type) or not callable(undo):
        raise TypeError(f"compensate is a function, not a {type(undo).__name__}")
    name = _plain_name(undo)
    if inspect.isgeneratorfunction(undo) or inspect.isasyncgenfunction(undo):
        raise TypeError(f"compensate={name} is a generator, which does nothing when it is called")
    if (declared := call_policy_of(undo)) and declared.approval:
        raise TypeError(f"compensate={name} needs approval, and a job that is being undone cannot wait for one")
    if (scope := current_scope.get()) and scope.record and "<locals>" in name_of(undo):
        raise TypeError(
            f"compensate={name} is made while {scope.place()} runs, so no later process could find it; "
            "define it at the top of a module, or in the crew's factory"
        )
    is_tool = isinstance(target, BaseModel | type)
    body = getattr(target, "func", None) or getattr(target, "_run", target) if is_tool else target
    if not callable(body):
        return
    offered = dict(inspect.signature(body).parameters)
    has_receiver = is_tool or inspect.ismethod(target) or next(iter(offered), None) in _RECEIVERS
    names = [each.name for each in offered.values() if each.kind is not each.VAR_KEYWORD and each.name != "self"]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in offered.values())
    if takes_any and (fields := getattr(getattr(target, "args_schema", None), "model_fields", None)):
        names, takes_any = [*names, *fields], False
    wanted = list(inspect.signature(undo).parameters.values())
    for each in wanted[1:] if has_receiver and takes_receiver(undo, ()) else wanted:
        if each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL):
            raise TypeError(f"compensate={name} is given its arguments by name, so it cannot take {each}")
        if each.name == "result" and "result" in names:
            raise TypeError(f"compensate={name} takes `result`, which is also an argument of the effect; rename that")
        is_offered = each.name in (*names, "result") or (takes_any and each.name != "self")
        if not is_offered and each.kind is not each.VAR_KEYWORD and each.default is each.empty:
            raise TypeError(f"compensate={name} takes {each.name!r}, but can take only {', '.join([*names, 'result'])}")


def prepare(scope: Scope, call: Call) -> str | None:
    """The plan for an effect that is about to begin. Whoever ends the job from now on sees that it may need undoing."""
    run, undo = scope.run, call.call_policy.compensate
    if undo is None or scope.record is None or run.job.compensation:
        return None
    try:
        for name in taken_by(undo, call.arguments.named):
            codec.encode(call.arguments.named[name], f"its argument {name!r}")
    except UnstorableValue as refusal:
        message = f"{call.name!r} was not called, since it could not be undone: {refusal}"
        scope.abort(needs_review("UnstorableValue", message))
    receiver = call.tool if call.arguments.receiver is None else call.arguments.receiver
    module = getattr(_bare(undo), "__module__", None)
    plan = UndoPlan(
        name=_plain_name(undo),
        function=name_of(undo),
        effect=name_of(call.code.function),
        module=None if module in ("__main__", "__mp_main__") else module,
        order=(run.job.fence, scope.record.began),
        receiver=_receiver_plan(receiver) if takes_receiver(undo, call.arguments.named) else None,
    )
    with run.lock:
        run.job.undoable = True
    run.save(scope)
    return json.dumps(plan.model_dump())


def takes_receiver(undo: Callable[..., Any], arguments: Collection[str]) -> bool:
    first = next(iter(inspect.signature(undo).parameters), None)
    return first in _RECEIVERS and first not in arguments


def taken_by(function: Callable[..., Any], names: Collection[str]) -> list[str]:
    """Those of the names that the function takes as arguments."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [name for name in names if takes_all or name in parameters]


def name_of(function: Any) -> str:
    """The same in every process. Functions from one definition differ by the texts and numbers that they hold."""
    bare = _bare(function)
    if type(bare) is not FunctionType:
        return codec.class_name(type(bare))
    code = bare.__code__
    held: list[Any] = [*function.args, *function.keywords.values()] if type(function) is partial else []
    for variable, cell in zip(code.co_freevars, bare.__closure__ or (), strict=True):
        # A cell is empty until its variable has a value.
        with suppress(ValueError):
            held += [] if variable in names_in(code).assigned else [cell.cell_contents]
    if code.co_name == "<lambda>":
        held += [*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_consts]
    plain = [value for value in held if type(value) in (str, int)]
    suffix = f"#{credentials.short_digest(repr(plain))}" if plain else ""
    return f"{module_name(bare.__globals__)}:{bare.__qualname__}{'()' * (type(function) is partial)}{suffix}"


def _bare(function: Any) -> Any:
    function = function.func if type(function) is partial else function
    function = function.__func__ if type(function) in (MethodType, staticmethod) else function
    return inspect.unwrap(function) if type(function) is FunctionType else function


def _plain_name(function: Any) -> str:
    bare = _bare(function)
    return str(getattr(bare, "__name__", type(bare).__name__))


def _receiver_plan(receiver: Any) -> ReceiverPlan:
    is_class, fields = isinstance(receiver, type), None
    if not is_class and not is_known_by_its_scope(receiver):
        own = own_fields(receiver)
        if "" not in own and not any(map(contents.is_credential, own)):
            with suppress(UnstorableValue):
                fields = {name: codec.encode(value) for name, value in own.items()}
    return ReceiverPlan(
        class_name=class_name(receiver if is_class else type(receiver)), is_class=is_class, fields=fields
    )


def class_name(kind: type) -> str:
    """Without the module, which for a script depends on how it was started."""
    return kind.__qualname__
