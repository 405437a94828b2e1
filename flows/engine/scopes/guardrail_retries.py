"""A guardrail makes an agent answer again. What its tools did in earlier rounds must not happen twice."""

from __future__ import annotations

from typing import NamedTuple


class Performed(NamedTuple):
    name: str
    identity: object
    operation_id: str


class Round:
    def __init__(self, previous: Round | None) -> None:
        self.earlier: list[Performed] = [*previous.earlier, *previous.performed.values()] if previous else []
        #: By the key of the call.
        self.performed: dict[str, Performed] = {}

    def receipt_for(self, name: str, identity: object) -> str | None:
        """The operation id of an equal call in an earlier round that this round has not used yet."""
        equal = [call.operation_id for call in self.earlier if (call.name, call.identity) == (name, identity)]
        used = {call.operation_id for call in self.performed.values()} if equal else ()
        return next((operation_id for operation_id in equal if operation_id not in used), None)

    def took_effect(self, name: str) -> bool:
        return any(call.name == name for call in self.earlier)
