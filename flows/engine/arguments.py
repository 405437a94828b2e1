"""The arguments of a call by name, for hashing them and for passing them on to `reconcile` and the like."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


class Arguments:
    """One call's arguments by name, however they were passed. The object of a method is kept apart, as `receiver`."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature = inspect.signature(function)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        self.named = dict(bound.arguments)
        self.receiver = getattr(function, "__self__", None)
        self._call = (bound.args, bound.kwargs)
        first = next(iter(self.named), None)
        # An argument may be called `cls` too, and must then be in the payload that is hashed and approved.
        if first == "self" or (first == "cls" and self.receiver is None and isinstance(self.named[first], type)):
            self.receiver = self.named.pop(first)
            self._call = (bound.args[1:], bound.kwargs)
        for parameter in signature.parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                self.named |= self.named.pop(parameter.name)
            elif parameter.kind is parameter.VAR_POSITIONAL and not self.named[parameter.name]:
                del self.named[parameter.name]

    def pass_to(self, function: Callable[..., Any]) -> Any:
        """Call a function such as `reconcile` with the arguments that it names, or else with all of them in order."""
        parameters = dict(inspect.signature(function).parameters)
        first = next(iter(parameters), None)
        receiver = (self.receiver,) if first in ("self", "cls") and first not in self.named else ()
        wanted = list(parameters.values())[len(receiver) :]
        by_name = all(
            parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            and (
                parameter.name in self.named
                or parameter.kind is parameter.VAR_KEYWORD
                or parameter.default is not parameter.empty
            )
            for parameter in wanted
        )
        if not by_name:
            args, kwargs = self._call
            spare = [value for name, value in kwargs.items() if name not in parameters]
            if any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted):
                return function(*receiver, *args, **kwargs)
            return function(*receiver, *args, *spare, **{name: kwargs[name] for name in kwargs if name in parameters})
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted)
        return function(*receiver, **{n: value for n, value in self.named.items() if takes_all or n in parameters})
