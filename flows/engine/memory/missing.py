"""What replay leaves in place of a value that it cannot bring back. Code that never uses it goes on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_OPERATORS = "add sub mul truediv floordiv mod pow and or xor matmul lshift rshift".split()  # noqa: SIM905
_USES = [
    *"str repr format bytes bool int float index hash len iter next reversed contains call neg abs round".split(),  # noqa: SIM905
    *"getitem setitem delitem setattr delattr enter exit aenter aexit aiter anext fspath dir copy".split(),  # noqa: SIM905
    *("eq", "ne", "lt", "le", "gt", "ge", *_OPERATORS, *(f"r{name}" for name in _OPERATORS)),
]
#: These ask a value for its class only in order to pass it on.
_PASS_IT_ON = ("crewai", "crewledger", "inspect", "asyncio", "abc", "pydantic", "copy")


class Missing:
    __slots__ = ("_stop",)

    def __init__(self, stop: Callable[[], None]) -> None:
        object.__setattr__(self, "_stop", stop)

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__") and str(sys._getframe(1).f_globals.get("__name__")).startswith(_PASS_IT_ON):
            return object.__getattribute__(self, name)
        return use(self)

    def __deepcopy__(self, _: object) -> Missing:
        return self


def use(missing: Missing, *_: Any, **__: Any) -> Any:
    object.__getattribute__(missing, "_stop")()


for _name in _USES:
    setattr(Missing, f"__{_name}__", use)
