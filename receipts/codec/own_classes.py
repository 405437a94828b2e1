"""crewledger's own classes are stored as `crewledger:Class`, so that moving a module changes no stored data."""

from __future__ import annotations

import importlib
import sys

PACKAGE = "crewledger"
#: Where to look in a process that has not loaded the class, such as one that only reads the ledger. Cheapest first.
_LOADED_ON_DEMAND = ("crewledger.flows.runtime", "crewledger.flows.seams.required.state_classes")


def is_own(module: str) -> bool:
    return module.startswith(f"{PACKAGE}.")


def find_own(name: str, base: type) -> type | None:
    """The subclass of `base` with this name. None if there are several, since a guess could be the wrong one."""
    found = _defined_in_loaded_modules(name, base)
    for module in _LOADED_ON_DEMAND:
        if found:
            break
        importlib.import_module(module)
        found = _defined_in_loaded_modules(name, base)
    return found.pop() if len(found) == 1 else None


def _defined_in_loaded_modules(name: str, base: type) -> set[type]:
    candidates = (getattr(module, name, None) for path, module in sys.modules.copy().items() if is_own(path))
    return {
        kind for kind in candidates if isinstance(kind, type) and issubclass(kind, base) and is_own(kind.__module__)
    }
